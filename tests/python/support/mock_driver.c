// A libcuda that sees no GPU, and yet accepts launches, of which it runs none.
#include <stdlib.h>
#include <string.h>

enum { kNoDevice = 100, kNoBinary = 209 };

int cuDriverGetVersion(int* version) { return *version = 13000, 0; }
int cuInit(unsigned flags) { return kNoDevice; }
int cuGetErrorString(int error, const char** text) { return *text = "mock", 0; }
int cuGetErrorName(int error, const char** name) {
  return *name = error == kNoBinary ? "CUDA_ERROR_NO_BINARY_FOR_GPU" : "CUDA_ERROR_NO_DEVICE", 0;
}
int cuDeviceGetName(void) { return kNoDevice; }
int cuFuncSetAttribute(void) { return 0; }
int cuModuleLoadData(void) { return getenv("MOCK_REFUSES") ? kNoBinary : 0; }
int cuModuleGetFunction(void** function) { return *function = function, 0; }
int cuModuleUnload(void) { return 0; }
int cuTensorMapEncodeTiled(void* map) { return memset(map, 0xff, 128), 0; }

// The first argument of the last launch, taken for a tensor map.
unsigned char launched[128];
int cuLaunchKernelEx(void* config, void* function, void** args) {
  return memcpy(launched, args[0], 128), 0;
}

// These stand before the CUDA runtime's own, which needs more of a driver.
int cudaSetDevice(int device) { return 0; }
int cudaGetDevice(int* device) { return *device = 0, 0; }
