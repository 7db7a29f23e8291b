/* Just enough of libcuda for Triton's launcher. It runs nothing, and shows each launch to `on_launch`.
   Like the real driver, it refuses to load or launch from a thread that has no context. */
#include <stdint.h>

enum { SUCCESS = 0, INVALID_CONTEXT = 201 };
enum { FUNCTION_MAX_THREADS = 0, DEVICE_WARP_SIZE = 10, DEVICE_PROCESSORS = 16 };
enum { SHARED_BYTES = 232448 }; /* An H100's. It also serves for the attributes that do not matter here. */

void (*on_launch)(const void *configuration, void *function, void **parameters);

static _Thread_local void *context;
static uintptr_t handles_made;

static int new_handle(void **handle) {
    *handle = (void *)(4096 + ++handles_made);
    return SUCCESS;
}

int cuCtxGetCurrent(void **current) { *current = context; return SUCCESS; }
int cuCtxSetCurrent(void *current) { context = current; return SUCCESS; }
int cuDevicePrimaryCtxRetain(void **primary, int device) { return new_handle(primary); }
int cuDeviceGet(int *device, int index) { *device = index; return SUCCESS; }
int cuCtxGetDevice(int *device) { *device = 0; return SUCCESS; }
int cuGetErrorString(int code, const char **text) { *text = "the mock driver has no context here"; return SUCCESS; }
int cuModuleLoadData(void **module, const void *image) { return context ? new_handle(module) : INVALID_CONTEXT; }
int cuModuleGetFunction(void **function, void *module, const char *name) { return new_handle(function); }
int cuPointerGetAttribute(uint64_t *on_device, int attribute, uint64_t address) { *on_device = address; return SUCCESS; }

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    *value = attribute == DEVICE_WARP_SIZE ? 32 : attribute == DEVICE_PROCESSORS ? 132 : SHARED_BYTES;
    return SUCCESS;
}

int cuFuncGetAttribute(int *value, int attribute, void *function) {
    *value = attribute == FUNCTION_MAX_THREADS ? 1024 : 0;
    return SUCCESS;
}

int cuLaunchKernelEx(const void *configuration, void *function, void **parameters, void **extra) {
    if (!context) return INVALID_CONTEXT;
    on_launch(configuration, function, parameters);
    return SUCCESS;
}

#define DOES_NOTHING(name) int name() { return SUCCESS; }
DOES_NOTHING(cuInit)
DOES_NOTHING(cuCtxGetLimit)
DOES_NOTHING(cuCtxSetLimit)
DOES_NOTHING(cuDeviceGetCount)
DOES_NOTHING(cuDriverGetVersion)
DOES_NOTHING(cuFuncSetAttribute)
DOES_NOTHING(cuFuncSetCacheConfig)
DOES_NOTHING(cuLaunchKernel)
DOES_NOTHING(cuModuleUnload)
DOES_NOTHING(cuOccupancyMaxActiveClusters)
DOES_NOTHING(cuStreamIsCapturing)
DOES_NOTHING(cuTensorMapEncodeTiled)
