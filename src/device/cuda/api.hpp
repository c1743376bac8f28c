#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <optional>
#include <string_view>

#include "base/dynamic_library.hpp"

namespace ub::detail {

const DynamicLibrary& cuda_library();

#define UB_DRIVER_FUNCTION(member, function) \
  decltype(function)* const member = UB_REQUIRE(cuda_library(), function)

/// The functions of the CUDA driver that the statically linked runtime has no equal for, and those
/// of an allocation, where its wrappers would add a third to the time.
struct CudaApi {
  UB_DRIVER_FUNCTION(error_name, cuGetErrorName);
  UB_DRIVER_FUNCTION(error_string, cuGetErrorString);
  UB_DRIVER_FUNCTION(get_device, cuDeviceGet);
  UB_DRIVER_FUNCTION(get_attribute, cuDeviceGetAttribute);
  UB_DRIVER_FUNCTION(retain_context, cuDevicePrimaryCtxRetain);
  UB_DRIVER_FUNCTION(current_context, cuCtxGetCurrent);
  UB_DRIVER_FUNCTION(context_id, cuCtxGetId);
  UB_DRIVER_FUNCTION(push_context, cuCtxPushCurrent);
  UB_DRIVER_FUNCTION(pop_context, cuCtxPopCurrent);
  UB_DRIVER_FUNCTION(stream_context, cuStreamGetCtx);
  UB_DRIVER_FUNCTION(current_device, cuCtxGetDevice);
  UB_DRIVER_FUNCTION(is_capturing, cuStreamIsCapturing);
  UB_DRIVER_FUNCTION(stream_id, cuStreamGetId);
  UB_DRIVER_FUNCTION(record_event, cuEventRecord);
  UB_DRIVER_FUNCTION(pointer_attributes, cuPointerGetAttributes);
  UB_DRIVER_FUNCTION(granularity, cuMemGetAllocationGranularity);
  UB_DRIVER_FUNCTION(create, cuMemCreate);
  UB_DRIVER_FUNCTION(release, cuMemRelease);
  UB_DRIVER_FUNCTION(retain_handle, cuMemRetainAllocationHandle);
  UB_DRIVER_FUNCTION(export_handle, cuMemExportToShareableHandle);
  UB_DRIVER_FUNCTION(import_handle, cuMemImportFromShareableHandle);
  UB_DRIVER_FUNCTION(reserve_addresses, cuMemAddressReserve);
  UB_DRIVER_FUNCTION(free_addresses, cuMemAddressFree);
  UB_DRIVER_FUNCTION(map, cuMemMap);
  UB_DRIVER_FUNCTION(unmap, cuMemUnmap);
  UB_DRIVER_FUNCTION(set_access, cuMemSetAccess);
  UB_DRIVER_FUNCTION(fill, cuMemsetD32Async);
};

#undef UB_DRIVER_FUNCTION

/// Throws where there is no driver.
const CudaApi& cuda_api();

inline CUdeviceptr device_address(const void* pointer) {
  return reinterpret_cast<CUdeviceptr>(pointer);
}

/// Whether the handle names a default stream of the current context, whichever that is.
inline bool is_default_stream(cudaStream_t stream) noexcept {
  return stream == nullptr || stream == cudaStreamLegacy || stream == cudaStreamPerThread;
}

/// See StreamDriver::green_multiprocessors.
std::optional<int> green_multiprocessors_of(cudaStream_t stream);

/// Throw an Error that names `what` unless the call succeeded.
void check_cuda(cudaError_t result, std::string_view what);
void check_cuda(CUresult result, std::string_view what);

}  // namespace ub::detail
