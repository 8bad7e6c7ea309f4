// hold MEBIBYTES [busy]: takes that much of the GPU's memory, proves it with a kernel, and keeps it.
#include <cstdio>
#include <cstdlib>
#include <unistd.h>

__global__ void count_up(unsigned *words, size_t length) {
    size_t stride = (size_t)gridDim.x * blockDim.x;
    for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < length; i += stride) words[i] = i;
}

static void check(cudaError_t error) {
    if (error == cudaSuccess) return;
    printf("failed: %s\n", cudaGetErrorString(error));
    exit(3);
}

int main(int count, char **arguments) {
    size_t bytes = strtoull(arguments[1], nullptr, 10) << 20, length = bytes / sizeof(unsigned);
    unsigned *words, last;
    check(cudaMalloc(&words, bytes));
    count_up<<<1024, 256>>>(words, length);
    check(cudaMemcpy(&last, words + length - 1, sizeof last, cudaMemcpyDeviceToHost));
    if (last != (unsigned)(length - 1)) return printf("failed: the kernel wrote %u\n", last), 4;
    printf("holding %s MiB\n", arguments[1]);
    fflush(stdout);
    while (count > 2) {
        count_up<<<1024, 256>>>(words, length);
        check(cudaDeviceSynchronize());
    }
    pause();
}
