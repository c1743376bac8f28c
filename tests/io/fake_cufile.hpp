#pragma once

#include <fcntl.h>

#include <algorithm>

#include "base/file_descriptor.hpp"
#include "base/format.hpp"
#include "io/cufile/api.hpp"

namespace ub::test {

/// cuFile over plain reads, all of them short. One at a time.
struct FakeCuFile {
  CUfileOpError on_start = CU_FILE_SUCCESS;
  CUfileOpError on_register = CU_FILE_SUCCESS;
  unsigned storage = 0;
  bool allows_compatibility = true;
  bool forces_compatibility = false;
  /// Reads from here on give `failure`, with errno set to EIO.
  off_t fails_from = std::numeric_limits<off_t>::max();
  ssize_t failure = -1;
  int handles = 0;

  /// A fresh one.
  static FakeCuFile& reset() { return state() = {}; }

  static const detail::CuFileApi* api() {
    static const detail::CuFileApi calls{"a fake",        [] { return result(state().on_start); },
                                         get_properties,  register_file,
                                         deregister_file, read,
                                         get_flag};
    return &calls;
  }

 private:
  static FakeCuFile& state() {
    static FakeCuFile current;
    return current;
  }
  static CUfileError_t result(CUfileOpError error = CU_FILE_SUCCESS) {
    return {error, CUDA_SUCCESS};
  }

  static CUfileError_t get_properties(CUfileDrvProps_t* properties) {
    properties->nvfs.dstatusflags = state().storage;
    properties->nvfs.dcontrolflags =
        state().allows_compatibility ? 1U << CU_FILE_ALLOW_COMPAT_MODE : 0;
    return result();
  }
  static CUfileError_t get_flag(int /*parameter*/, bool* value) {
    *value = state().forces_compatibility;
    return result();
  }
  static CUfileError_t register_file(CUfileHandle_t* handle, CUfileDescr_t* description) {
    const int number = description->handle.fd;
    if ((::fcntl(number, F_GETFL) & (O_ACCMODE | O_APPEND | O_NONBLOCK | O_NOATIME)) != 0) {
      return result(CU_FILE_INVALID_FILE_OPEN_FLAG);
    }
    if (state().on_register != CU_FILE_SUCCESS) return result(state().on_register);
    const std::string buffered = fmt::format("/proc/self/fd/{}", number);
    *handle = new detail::FileDescriptor(::open(buffered.c_str(), O_RDONLY));
    ++state().handles;
    return result();
  }
  static void deregister_file(CUfileHandle_t handle) {
    delete static_cast<detail::FileDescriptor*>(handle);
    --state().handles;
  }
  static ssize_t read(CUfileHandle_t handle, void* to, std::size_t bytes, off_t at, off_t skip) {
    errno = EIO;
    if (at >= state().fails_from) return state().failure;
    return ::pread(static_cast<detail::FileDescriptor*>(handle)->get(),
                   static_cast<std::byte*>(to) + skip, std::min<std::size_t>(bytes, 5000), at);
  }
};

}  // namespace ub::test
