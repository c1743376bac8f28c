#pragma once

#include <cufile.h>

#include <string>

namespace ub::detail {

/// The calls of cuFile that the library makes. It never closes the driver, which is the process's.
struct CuFileApi {
  std::string name;  ///< Its file and version.
  decltype(cuFileDriverOpen)* open_driver = nullptr;
  decltype(cuFileDriverGetProperties)* get_properties = nullptr;
  decltype(cuFileHandleRegister)* register_file = nullptr;
  decltype(cuFileHandleDeregister)* deregister_file = nullptr;
  decltype(cuFileRead)* read = nullptr;
  /// cuFileGetParameterBool, which came in 1.14. Null before that.
  CUfileError_t (*get_flag)(int parameter, bool* value) = nullptr;
  static constexpr int force_compat_mode = 2;
};

/// Throws where there is no cuFile.
const CuFileApi& cufile_api();

}  // namespace ub::detail
