// The library that `ub-run` preloads into a program and its children.
//
// It does not pose as libnccl.so.2. The loader therefore finds NCCL by the program's own rules,
// DT_RPATH included, and every symbol that is not defined here binds to that NCCL, however new it
// is. A preloaded definition wins over NCCL's in every kind of relocation, which LD_AUDIT cannot
// offer. It loses only in a dlsym on NCCL's handle, so dlsym is taken over too.
//
// It needs only the C library, and runs no code at start-up. Preloading the C++ library would
// replace the newer one that a Python environment may bring. The real work is in a second library,
// which is loaded at the first call to NCCL.

#include <dlfcn.h>

#include <cstdio>

#include "adapters/nccl/preload/routes.hpp"

namespace ub::detail::stand_in {
namespace {

/// Only a weak reference can get here, since the program would not have started without us.
Result lacks(const char* name) {
  std::fprintf(stderr, "ub-run: the program has called %s, but has no NCCL with that function\n",
               name);
  return Result::invalid_usage;
}

/// Not strcmp: a sanitizer calls dlsym before its own strcmp works.
bool is_same(const char* one, const char* other) {
  for (; *one != '\0' && *one == *other; ++one) ++other;
  return *one == *other;
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

// NOLINTBEGIN(bugprone-macro-parentheses): `arguments` has its own
#define UB_EXPORT(name, parameters, arguments)                         \
  Result nccl##name parameters {                                       \
    void* target = route(Function::name, __builtin_return_address(0)); \
    if (target == nullptr) return lacks("nccl" #name);                 \
    return reinterpret_cast<decltype(&nccl##name)>(target) arguments;  \
  }
// NOLINTEND(bugprone-macro-parentheses)
UB_NCCL_FUNCTIONS(UB_EXPORT)
#undef UB_EXPORT

// NOLINTNEXTLINE(readability-identifier-naming)
const char* ncclGetLastError(ncclComm* comm) {
  void* target = route(Function::GetLastError, __builtin_return_address(0));
  return target == nullptr ? "" : reinterpret_cast<decltype(&ncclGetLastError)>(target)(comm);
}

// RTLD_NEXT and RTLD_DEFAULT depend on who calls, which the C library reads from the return
// address. So the last line has to be a tail call, and this file is always optimised.
void* dlsym(void* handle, const char* name) noexcept {
  for (std::size_t index = 0; index < function_count && handle != RTLD_NEXT; ++index) {
    if (is_same(name, function_names[index]))
      return look_up(handle, static_cast<Function>(index), __builtin_return_address(0));
  }
  return system_dlsym()(handle, name);
}

}  // extern "C"
#pragma GCC visibility pop

}  // namespace ub::detail::stand_in
