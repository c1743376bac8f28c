#pragma once

#include <exception>

namespace ub::detail {

/// Carries an exception, as it is, past code that would turn it into another.
class KeptError {
 public:
  /// On the inside. What `work` throws goes on, and is kept.
  template <class Work>
  void keeping(const Work& work) {
    try {
      work();
    } catch (...) {
      kept_ = std::current_exception();
      throw;
    }
  }

  /// On the outside. If `work` throws, what was kept takes the place of that.
  template <class Work>
  auto rethrowing(const Work& work) {
    try {
      return work();
    } catch (...) {
      if (kept_) std::rethrow_exception(kept_);
      throw;
    }
  }

 private:
  std::exception_ptr kept_;
};

}  // namespace ub::detail
