#include "adapters/torch/interpreter.hpp"

#include <cstring>
#include <string>
#include <string_view>
#include <utility>

#include "adapters/torch/group.hpp"
#include "base/fail.hpp"

namespace py = pybind11;

namespace ub::pytorch {
namespace {

using detail::fail;

/// With no traceback.
std::string summary_of(const py::error_already_set& error) {
  const std::string type = py::str(error.type().attr("__name__"));
  const std::string text = py::str(error.value());
  return text.empty() ? type : type + ": " + text;
}

AllGather over(std::weak_ptr<py::function> weak) {
  return [weak = std::move(weak)](std::span<const std::byte> mine, std::span<std::byte> all,
                                  std::chrono::milliseconds timeout) {
    const py::gil_scoped_acquire gil;
    const auto function = weak.lock();
    if (!function) fail(ErrorCode::invalid_state, "its Python side has been finalized");
    try {
      const py::bytes result =
          (*function)(py::bytes(reinterpret_cast<const char*>(mine.data()), mine.size()),
                      std::chrono::duration<double>(timeout).count());
      const std::string_view bytes = result;
      if (bytes.size() != all.size()) {
        fail(ErrorCode::system, "it gave {} bytes in place of {}", bytes.size(), all.size());
      }
      std::memcpy(all.data(), bytes.data(), bytes.size());
    } catch (const py::error_already_set& error) {
      throw Error(error.matches(PyExc_TimeoutError) ? ErrorCode::timeout : ErrorCode::system,
                  summary_of(error));
    }
  };
}

int raise_again(void* saved) {
  const std::unique_ptr<py::error_already_set> error(static_cast<py::error_already_set*>(saved));
  error->restore();
  return -1;
}

}  // namespace

PythonBootstrap::PythonBootstrap(int rank, int world_size, py::function all_gather)
    : all_gather_(std::make_shared<py::function>(std::move(all_gather))),
      bootstrap_(callback_bootstrap(rank, world_size, over(all_gather_))) {}

std::function<void()> signal_check() {
  const py::object main = py::module_::import("threading").attr("main_thread")();
  return [main_thread = main.attr("ident").cast<unsigned long>()] {
    if (PyThread_get_thread_ident() != main_thread) return;
    const py::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() == 0) return;
    // PyTorch's dispatcher would turn the exception into a RuntimeError, which engines catch. So
    // the operator returns, and the interpreter raises it before its next instruction.
    auto* error = new py::error_already_set;
    const std::string summary = summary_of(*error);
    if (Py_AddPendingCall(raise_again, error) == 0) throw Interrupted(summary);
    delete error;
    throw Error(ErrorCode::aborted, summary);
  };
}

}  // namespace ub::pytorch
