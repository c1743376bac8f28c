#pragma once

// Where a call to one of NCCL's names goes.

#include <cstddef>

#include "adapters/nccl/abi.hpp"

namespace ub::detail::stand_in {

/// The functions that are taken over. ncclGetLastError alone gives no Result.
enum class Function {
#define UB_ENUMERATE(name, parameters, arguments) name,
  UB_NCCL_FUNCTIONS(UB_ENUMERATE) GetLastError,
#undef UB_ENUMERATE
};

inline constexpr const char* function_names[] = {
#define UB_NAME(name, parameters, arguments) "nccl" #name,
    UB_NCCL_FUNCTIONS(UB_NAME) "ncclGetLastError",
#undef UB_NAME
};
inline constexpr std::size_t function_count = sizeof function_names / sizeof *function_names;

/// The function that serves a call from the code at `caller`: the stand-in's, or the one that the
/// caller would have had without `ub-run`. Null where there is neither.
void* route(Function function, const void* caller);

/// What dlsym gives the code at `caller` for one of these functions.
void* look_up(void* handle, Function function, const void* caller);

using Dlsym = void*(void* handle, const char* name) noexcept;
/// The C library's dlsym.
Dlsym* system_dlsym();

}  // namespace ub::detail::stand_in
