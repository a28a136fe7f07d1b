// The CUDA driver, loaded and started on first use. Until then a process may fork freely.
#pragma once

#include <cuda.h>

#include <string_view>

#include "compile/shared_library.hpp"

namespace hocket {

#define HOCKET_DRIVER_FUNCTIONS(F)               \
  F(cuDriverGetVersion)                          \
  F(cuInit)                                      \
  F(cuGetErrorName)                              \
  F(cuGetErrorString)                            \
  F(cuDeviceGetCount)                            \
  F(cuDeviceGet)                                 \
  F(cuDeviceGetName)                             \
  F(cuDeviceGetAttribute)                        \
  F(cuDevicePrimaryCtxRetain)                    \
  F(cuCtxGetCurrent)                             \
  F(cuCtxGetDevice)                              \
  F(cuCtxPushCurrent)                            \
  F(cuCtxPopCurrent)                             \
  F(cuCtxSynchronize)                            \
  F(cuPointerGetAttribute)                       \
  F(cuModuleLoadData)                            \
  F(cuModuleGetFunction)                         \
  F(cuFuncSetAttribute)                          \
  F(cuOccupancyMaxActiveBlocksPerMultiprocessor) \
  F(cuOccupancyMaxActiveClusters)                \
  F(cuTensorMapEncodeTiled)                      \
  F(cuLaunchKernelEx)                            \
  F(cuMemAlloc)                                  \
  F(cuMemFree)                                   \
  F(cuMemPoolCreate)                             \
  F(cuMemPoolSetAttribute)                       \
  F(cuMemAllocFromPoolAsync)                     \
  F(cuMemFreeAsync)                              \
  F(cuMemcpyHtoDAsync)                           \
  F(cuMemcpyDtoH)                                \
  F(cuMemsetD8Async)                             \
  F(cuStreamCreate)                              \
  F(cuStreamSynchronize)                         \
  F(cuStreamWaitEvent)                           \
  F(cuStreamGetCaptureInfo)                      \
  F(cuThreadExchangeStreamCaptureMode)           \
  F(cuUserObjectCreate)                          \
  F(cuGraphRetainUserObject)                     \
  F(cuStreamGetCtx_v2)                           \
  F(cuDeviceGetDevResource)                      \
  F(cuDevSmResourceSplitByCount)                 \
  F(cuDevResourceGenerateDesc)                   \
  F(cuGreenCtxCreate)                            \
  F(cuGreenCtxDestroy)                           \
  F(cuGreenCtxGetDevResource)                    \
  F(cuGreenCtxStreamCreate)                      \
  F(cuEventCreate)                               \
  F(cuEventDestroy)                              \
  F(cuEventRecord)                               \
  F(cuEventSynchronize)                          \
  F(cuEventElapsedTime)

struct Driver {
  SharedLibrary library;
#define HOCKET_DRIVER_MEMBER(name) decltype(::name)* name = HOCKET_FIND(library, name);
  HOCKET_DRIVER_FUNCTIONS(HOCKET_DRIVER_MEMBER)
#undef HOCKET_DRIVER_MEMBER
};

// Throws a Runtime error if the driver is missing, too old, or does not start.
const Driver& driver();

// Throws a Runtime error that says "cannot <action>", unless the call succeeded.
void check(CUresult result, std::string_view action);

}  // namespace hocket
