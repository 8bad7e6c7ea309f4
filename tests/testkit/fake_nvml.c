/* A libnvidia-ml.so.1 with two GPUs and no driver. Tests steer it through the variables. */
#include <glob.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { OK = 0, NOT_SUPPORTED = 3, NOT_FOUND = 6, TOO_SMALL = 7, TIMEOUT = 10, NO_FUNCTION = 13 };
enum { GPU_IS_LOST = 15 };
struct pci { char legacy[16]; unsigned domain, bus, device, id, subsystem; char bus_id[32]; };
struct event { long gpu; unsigned long long type, data; unsigned instance, compute_instance; };

struct process { unsigned pid; unsigned long long bytes; unsigned instance, compute_instance; };
struct sample { unsigned pid; unsigned long long time; unsigned compute, memory, encoder, decoder; };
struct memory { unsigned version; unsigned long long total, reserved, free, used; };
struct limits { const char *cgroup; unsigned long long soft, hard, used; };

volatile int mig_gpu, has_limits, forgets_limits, list_error, hung_gpu;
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
int nvmlDeviceGetMemoryInfo_v2(long gpu, struct memory *memory) {
    *memory = (struct memory){.total = 80ULL << 30, .reserved = 512 << 20};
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

/* A process uses a GPU while its descriptor 9 is a file named uses-GPU-MEBIBYTES-PERCENT. */
static int users(long gpu, unsigned *count, struct process *processes, struct sample *samples) {
    glob_t links;
    unsigned found = 0, room = *count;
    while (gpu == hung_gpu) usleep(5000);
    if (list_error) return list_error;
    glob("/proc/[0-9]*/fd/9", 0, NULL, &links);
    for (size_t i = 0; i < links.gl_pathc; i++) {
        char target[4096] = "", *name;
        unsigned pid, percent;
        unsigned long long mebibytes;
        long its_gpu;
        if (readlink(links.gl_pathv[i], target, sizeof target - 1) < 0) continue;
        if (!(name = strstr(target, "/uses-"))) continue;
        if (sscanf(name, "/uses-%ld-%llu-%u", &its_gpu, &mebibytes, &percent) != 3) continue;
        if (its_gpu != gpu || sscanf(links.gl_pathv[i], "/proc/%u", &pid) != 1) continue;
        if (found < room && processes) processes[found] = (struct process){pid, mebibytes << 20};
        if (found < room && samples) samples[found] = (struct sample){pid, 0, percent};
        found++;
    }
    globfree(&links);
    *count = found;
    return found > room ? TOO_SMALL : OK;
}
int nvmlDeviceGetComputeRunningProcesses_v3(long gpu, unsigned *count, struct process *out) {
    return users(gpu, count, out, NULL);
}
/* Every process draws too, so that one which is counted twice shows. */
int nvmlDeviceGetGraphicsRunningProcesses_v3(long gpu, unsigned *count, struct process *out) {
    return users(gpu, count, out, NULL);
}
int nvmlDeviceGetProcessUtilization(long gpu, struct sample *out, unsigned *count, long since) {
    int result = users(gpu, count, NULL, out);
    return result == OK && !*count ? NOT_FOUND : result;
}

/* A limit is kept in a file in the cgroup's folder, which must therefore be made up too. */
static FILE *limit_file(long gpu, struct limits *limits, const char *mode) {
    char path[4096];
    snprintf(path, sizeof path, "%s/limit-of-GPU-%ld", limits->cgroup, gpu);
    return fopen(path, mode);
}
int nvmlDeviceSetMemoryLimits_v1(long gpu, struct limits *limits) {
    if (!has_limits) return NO_FUNCTION;
    FILE *file = limit_file(gpu, limits, "w");
    if (!file) return NOT_FOUND;
    fprintf(file, "%llu %llu", limits->soft, forgets_limits ? ~0ULL : limits->hard);
    return fclose(file);
}
int nvmlDeviceGetMemoryLimits_v1(long gpu, struct limits *limits) {
    if (!has_limits) return NO_FUNCTION;
    FILE *file = limit_file(gpu, limits, "r");
    if (!file) return NOT_SUPPORTED;
    int fields = fscanf(file, "%llu %llu", &limits->soft, &limits->hard);
    fclose(file);
    return fields == 2 ? OK : NOT_FOUND;
}
