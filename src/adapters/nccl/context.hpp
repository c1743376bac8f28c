#pragma once

// CUDA's current context. NCCL's calls end with cudaSetDevice, which replaces a green context with
// the GPU's primary one. Without CUDA, nothing here has an effect.

#include <vector>

struct CUctx_st;  // NOLINT(readability-identifier-naming): what a CUcontext points to

namespace ub::detail::stand_in {

using Context = CUctx_st*;

/// Null if this thread has none.
Context current_context();

/// Makes `wanted` current, unless it is null. In the end the thread has its earlier context again.
/// A thread that had none keeps what it has by then, as it would under NCCL.
class ContextScope {
 public:
  explicit ContextScope(Context wanted = nullptr);
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;
  ~ContextScope();

 private:
  Context before_;
};

/// While this lives, the thread has no context. The library refuses the default stream while a
/// green context is current, and memory that belongs to no stream has to name that one.
class NoContext {
 public:
  NoContext();
  NoContext(const NoContext&) = delete;
  NoContext& operator=(const NoContext&) = delete;
  ~NoContext();

 private:
  std::vector<Context> stack_;  ///< From its top down.
};

/// Runs one of NCCL's calls, and undoes its change of the context.
template <class Work>
auto keeping_context(const Work& work) {
  const ContextScope kept;
  return work();
}

/// Keeps what this thread frees from invalidating a capture that the program has begun meanwhile.
void ignore_captures();

}  // namespace ub::detail::stand_in
