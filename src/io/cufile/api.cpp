#include "io/cufile/api.hpp"

#include "base/dynamic_library.hpp"
#include "io/direct.hpp"

namespace ub::detail {
namespace {

CuFileApi load_cufile() {
  const DynamicLibrary library("libcufile.so.0");
  CuFileApi api{library.path(),
                UB_REQUIRE(library, cuFileDriverOpen),
                UB_REQUIRE(library, cuFileDriverGetProperties),
                UB_REQUIRE(library, cuFileHandleRegister),
                UB_REQUIRE(library, cuFileHandleDeregister),
                UB_REQUIRE(library, cuFileRead),
                library.find<CUfileError_t(int, bool*)>("cuFileGetParameterBool")};
  auto* get_version = library.find<CUfileError_t(int*)>("cuFileGetVersion");
  if (int version = 0; get_version != nullptr && get_version(&version).err == CU_FILE_SUCCESS) {
    api.name += fmt::format(" ({}.{})", version / 1000, version % 1000 / 10);
  }
  return api;
}

}  // namespace

const CuFileApi& cufile_api() {
  static const auto& api = *new CuFileApi(load_cufile());
  return api;
}

std::string describe_cufile() {
  return text_or_error([] { return cufile_api().name; });
}

}  // namespace ub::detail
