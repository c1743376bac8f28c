#pragma once

// The program's own NCCL, and the stand-in's functions that take its place.

#include "adapters/nccl/abi.hpp"

namespace ub::detail::stand_in {

/// Its functions, under NCCL's names. One that it is too old for is null, and the preloaded library
/// then does not call the stand-in's.
struct Nccl {
// NOLINTNEXTLINE(bugprone-macro-parentheses): they are parts of a declaration
#define UB_MEMBER(name, parameters, arguments) Result(*name) parameters;
  UB_NCCL_FUNCTIONS(UB_MEMBER)
#undef UB_MEMBER
  const char* (*GetLastError)(ncclComm* comm);
  const char* (*GetErrorString)(Result result);
  Result (*CommCount)(ncclComm* comm, int* size);
  Result (*CommUserRank)(ncclComm* comm, int* rank);
  Result (*CommCuDevice)(ncclComm* comm, int* device);
};

const Nccl& nccl();

#pragma GCC visibility push(default)
extern "C" {
#define UB_DECLARE(name, parameters, arguments) Result ub_nccl##name parameters;
UB_NCCL_FUNCTIONS(UB_DECLARE)
#undef UB_DECLARE
const char* ub_ncclGetLastError(ncclComm* comm);  // NOLINT(readability-identifier-naming)
}
#pragma GCC visibility pop

}  // namespace ub::detail::stand_in
