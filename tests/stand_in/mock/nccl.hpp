#pragma once

// What nccl.h is to a program, for the mock NCCL. Its memory is the host's, and it ignores streams.
// As in a real release, some functions are missing, and one is newer than the stand-in.

#include "adapters/nccl/abi.hpp"

namespace ub::test {

using detail::stand_in::CallConfig;
using detail::stand_in::Result;
using detail::stand_in::UniqueId;

enum Type : int { i8, u8, i32, u32, i64, u64, f16, f32, f64, bf16, e4m3, e5m2, type_count };
enum Op : int { sum, prod, max, min, avg, op_count };

/// In place of ncclConfig_t, which the stand-in only passes on.
struct Config {
  int blocking = 1;
};

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {
#define UB_DECLARE(name, parameters, arguments) \
  Result nccl##name parameters;                 \
  Result pnccl##name parameters;
UB_NCCL_FUNCTIONS(UB_DECLARE)
UB_DECLARE(GetVersion, (int* version), )
UB_DECLARE(GetUniqueId, (UniqueId * id), )
UB_DECLARE(CommCount, (ncclComm * comm, int* size), )
UB_DECLARE(CommUserRank, (ncclComm * comm, int* rank), )
UB_DECLARE(CommCuDevice, (ncclComm * comm, int* device), )
/// Joins the open group as a collective does, and sets `*done` when that runs.
UB_DECLARE(OfALaterRelease, (bool* done, ncclComm* comm), )
#undef UB_DECLARE
const char* ncclGetLastError(ncclComm* comm);
const char* ncclGetErrorString(Result result);

/// How often this process has entered the mock's `function`, such as "AllReduce".
int calls_of(const char* function);
/// Adds to the kernels that this process has on the GPU. Ending a communicator waits until there
/// are none, as NCCL's cudaFreeHost does.
void count_kernels(int change);
/// With the mock of CUDA: this thread's context, and the one that was current when the mock last
/// entered `function`.
void* current_context();
void* context_in(const char* function);
}
// NOLINTEND(readability-identifier-naming)

}  // namespace ub::test
