/* A libnvidia-ml.so.1 with two GPUs and no driver. Tests steer it through the variables. */
#include <stdio.h>
#include <unistd.h>

enum { OK = 0, NOT_SUPPORTED = 3, TIMEOUT = 10, GPU_IS_LOST = 15 };
struct pci { char legacy[16]; unsigned domain, bus, device, id, subsystem; char bus_id[32]; };
struct event { long gpu; unsigned long long type, data; unsigned instance, compute_instance; };

volatile int mig_gpu;
volatile int init_error, lost, remap_failed, xid, xid_gpu, sessions, event_sets, listening, wait_error;

/* A handle is the GPU's index plus one, so that 0 stands for none. */
int nvmlInitWithFlags(unsigned flags) {
    if (!init_error) __sync_fetch_and_add(&sessions, 1);
    return init_error;
}
int nvmlShutdown(void) { __sync_fetch_and_sub(&sessions, 1); return OK; }
const char *nvmlErrorString(int error) { return "an error"; }
int nvmlSystemGetDriverVersion(char *out, unsigned size) { snprintf(out, size, "570.86"); return OK; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 2; return OK; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *gpu) {
    *gpu = index + 1;
    return *gpu == lost ? GPU_IS_LOST : OK;
}
int nvmlDeviceGetHandleByUUID(const char *uuid, long *gpu) {
    return sscanf(uuid, "GPU-%ld", gpu) == 1 ? OK : NOT_SUPPORTED;
}
int nvmlDeviceGetMigMode(long gpu, unsigned *current, unsigned *pending) {
    *current = *pending = gpu == mig_gpu;
    return OK;
}
int nvmlDeviceGetUUID(long gpu, char *out, unsigned size) {
    snprintf(out, size, "GPU-%ld", gpu);
    return OK;
}
int nvmlDeviceGetName(long gpu, char *out, unsigned size) { snprintf(out, size, "Fake 80G"); return OK; }
/* The minors run against the indices, as they may on real machines. */
int nvmlDeviceGetMinorNumber(long gpu, unsigned *minor) { *minor = 2 - gpu; return OK; }
int nvmlDeviceGetPciInfo_v3(long gpu, struct pci *pci) {
    snprintf(pci->bus_id, sizeof pci->bus_id, "00000000:%ldB:00.0", gpu);
    return OK;
}
int nvmlDeviceGetMemoryInfo(long gpu, unsigned long long *total) {
    *total = 80ULL << 30;
    return gpu == 1 ? OK : NOT_SUPPORTED;
}
int nvmlDeviceGetRemappedRows(long gpu, unsigned *a, unsigned *b, unsigned *pending, unsigned *failed) {
    *failed = gpu == remap_failed;
    return OK;
}
int nvmlEventSetCreate(long *set) { *set = 1; event_sets++; return OK; }
int nvmlEventSetFree(long set) { event_sets--; listening = 0; return OK; }
int nvmlDeviceRegisterEvents(long gpu, unsigned long long types, long set) {
    if (types == 8) listening |= 1 << gpu; /* Critical Xids. */
    return OK;
}
int nvmlEventSetWait_v2(long set, struct event *event, unsigned milliseconds) {
    usleep(5000);
    if (wait_error) return wait_error;
    if (!xid || (xid_gpu && !(listening & 1 << xid_gpu))) return TIMEOUT;
    *event = (struct event){.gpu = xid_gpu, .type = 8, .data = xid};
    xid = 0;
    return OK;
}
