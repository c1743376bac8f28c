// A mock of libcuda.so.1 that has only each thread's stack of contexts. A test loads it by its
// path.

#include <vector>

namespace {
thread_local std::vector<void*> stack;
constexpr int invalid_context = 201;
}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

int cuCtxGetCurrent(void** context) {
  *context = stack.empty() ? nullptr : stack.back();
  return 0;
}

int cuCtxSetCurrent(void* context) {
  if (!stack.empty()) stack.pop_back();
  if (context != nullptr) stack.push_back(context);
  return 0;
}

int cuCtxPushCurrent_v2(void* context) {
  stack.push_back(context);
  return 0;
}

int cuCtxPopCurrent_v2(void** context) {
  if (stack.empty()) return invalid_context;
  *context = stack.back();
  stack.pop_back();
  return 0;
}
}
// NOLINTEND(readability-identifier-naming)
