#include "adapters/nccl/nccl.hpp"

#include "base/dynamic_library.hpp"

namespace ub::detail::stand_in {
namespace {

/// NCCL exports each function a second time, with a "p" in front, and nothing takes those over.
Nccl find_functions() {
  const DynamicLibrary library(nccl_library);
  Nccl found{};
  const auto find = [&]<class Function>(Function*& member, const char* name) {
    member = library.find<Function>(name);
  };
#define UB_FIND(name, ...) find(found.name, "pnccl" #name);
  UB_NCCL_FUNCTIONS(UB_FIND)
  UB_FIND(GetLastError, )
  UB_FIND(GetErrorString, )
  UB_FIND(CommCount, )
  UB_FIND(CommUserRank, )
  UB_FIND(CommCuDevice, )
#undef UB_FIND
  return found;
}

}  // namespace

const Nccl& nccl() {
  static const Nccl functions = find_functions();
  return functions;
}

}  // namespace ub::detail::stand_in
