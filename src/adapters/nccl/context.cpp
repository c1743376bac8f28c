#include "adapters/nccl/context.hpp"

#include "base/dynamic_library.hpp"

namespace ub::detail::stand_in {
namespace {

template <class Function>
Function* find_in_cuda(const char* name) {
  return DynamicLibrary("libcuda.so.1").find<Function>(name);
}

void make_current(Context context) {
  static auto* const set = find_in_cuda<int(Context)>("cuCtxSetCurrent");
  if (context != nullptr && context != current_context()) set(context);
}

}  // namespace

Context current_context() {
  static auto* const get = find_in_cuda<int(Context*)>("cuCtxGetCurrent");
  Context context = nullptr;
  return get != nullptr && get(&context) == 0 ? context : nullptr;
}

ContextScope::ContextScope(Context wanted) : before_(current_context()) { make_current(wanted); }

ContextScope::~ContextScope() { make_current(before_); }

NoContext::NoContext() {
  static auto* const pop = find_in_cuda<int(Context*)>("cuCtxPopCurrent_v2");
  for (Context top = nullptr; current_context() != nullptr && pop(&top) == 0;)
    stack_.push_back(top);
}

NoContext::~NoContext() {
  static auto* const push = find_in_cuda<int(Context)>("cuCtxPushCurrent_v2");
  for (; !stack_.empty(); stack_.pop_back()) push(stack_.back());
}

void ignore_captures() {
  static auto* const exchange = find_in_cuda<int(int*)>("cuThreadExchangeStreamCaptureMode");
  int relaxed = 2;
  if (exchange != nullptr) exchange(&relaxed);
}

}  // namespace ub::detail::stand_in
