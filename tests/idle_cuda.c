/* A libcuda that runs nothing. It answers as an H100, and counts launches. */
#include <stdint.h>

#define SUCCEEDS(name) int name() { return 0; }
SUCCEEDS(cuCtxGetDevice) SUCCEEDS(cuCtxGetLimit) SUCCEEDS(cuCtxSetCurrent) SUCCEEDS(cuCtxSetLimit)
SUCCEEDS(cuDeviceGet) SUCCEEDS(cuDeviceGetCount) SUCCEEDS(cuDevicePrimaryCtxRetain) SUCCEEDS(cuDriverGetVersion)
SUCCEEDS(cuFuncSetAttribute) SUCCEEDS(cuFuncSetCacheConfig) SUCCEEDS(cuGetErrorString) SUCCEEDS(cuModuleGetFunction)
SUCCEEDS(cuModuleLoadData) SUCCEEDS(cuModuleUnload) SUCCEEDS(cuOccupancyMaxActiveClusters)
SUCCEEDS(cuPointerGetAttributes) SUCCEEDS(cuStreamIsCapturing) SUCCEEDS(cuTensorMapEncodeIm2col)
SUCCEEDS(cuTensorMapEncodeTiled)

enum { MAX_THREADS = 0, PROCESSORS = 16, SHARED_MEMORY = 97, NO_DEVICE = 100 };

int launches;

int cuInit() { return NO_DEVICE; } /* torch then finds no GPU */
int cuCtxGetCurrent(void **context) { *context = context; return 0; }
int cuFuncGetAttribute(int *value, int which) { *value = which == MAX_THREADS ? 1024 : 0; return 0; }
int cuPointerGetAttribute(uint64_t *value, int which, uint64_t pointer) { *value = pointer; return 0; }
int cuLaunchKernelEx() { launches++; return 0; }

int cuDeviceGetAttribute(int *value, int which) {
    *value = which == SHARED_MEMORY ? 232448 : which == PROCESSORS ? 132 : 32;
    return 0;
}
