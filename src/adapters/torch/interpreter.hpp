#pragma once

// The two ways in which the library calls back into Python. It may drop a callback on any thread
// and at any time, so neither owns a Python object.

#include <pybind11/pybind11.h>

#include <functional>
#include <memory>

#include <userbuffers/bootstrap.hpp>

namespace ub::pytorch {

/// A bootstrap over a Python function `(mine: bytes, seconds: float) -> bytes`. It works for as
/// long as this object lives. Making and destroying that needs the GIL.
class PythonBootstrap {
 public:
  PythonBootstrap(int rank, int world_size, pybind11::function all_gather);

  [[nodiscard]] const Bootstrap& get() const { return bootstrap_; }

 private:
  std::shared_ptr<pybind11::function> all_gather_;
  Bootstrap bootstrap_;
};

/// For `CommunicatorOptions::while_waiting`. On the main thread it runs Python's signal handlers,
/// and throws Interrupted if one raises. Making it needs the GIL.
std::function<void()> signal_check();

}  // namespace ub::pytorch
