#include "adapters/torch/interpreter.hpp"

#include <cstring>
#include <optional>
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

/// Runs `work(bootstrap)` with the GIL, and turns what Python raises into an Error.
template <class Work>
void with_bootstrap(const std::weak_ptr<py::object>& weak, Work work) {
  const py::gil_scoped_acquire gil;
  const auto bootstrap = weak.lock();
  if (!bootstrap) fail(ErrorCode::invalid_state, "its Python side has been finalized");
  try {
    work(*bootstrap);
  } catch (const py::error_already_set& error) {
    bootstrap->attr("raised") = error.value();
    if (py::hasattr(error.value(), "lost_rank")) {
      throw Error(ErrorCode::peer_lost, summary_of(error),
                  error.value().attr("lost_rank").cast<int>());
    }
    const py::object rank = py::getattr(error.value(), "late_rank", py::none());
    throw Error(error.matches(PyExc_TimeoutError) ? ErrorCode::timeout : ErrorCode::system,
                summary_of(error), rank.is_none() ? std::nullopt : std::optional(rank.cast<int>()));
  }
}

AllGather all_gather_of(std::weak_ptr<py::object> weak) {
  return [weak = std::move(weak)](std::span<const std::byte> mine, std::span<std::byte> all,
                                  std::chrono::milliseconds timeout) {
    with_bootstrap(weak, [&](const py::object& bootstrap) {
      const py::bytes result = bootstrap.attr("all_gather")(
          py::bytes(reinterpret_cast<const char*>(mine.data()), mine.size()),
          std::chrono::duration<double>(timeout).count());
      const std::string_view bytes = result;
      if (bytes.size() != all.size()) {
        fail(ErrorCode::system, "it gave {} bytes in place of {}", bytes.size(), all.size());
      }
      std::memcpy(all.data(), bytes.data(), bytes.size());
    });
  };
}

std::function<void()> while_waiting_of(std::weak_ptr<py::object> weak) {
  return [weak = std::move(weak)] {
    with_bootstrap(weak, [](const py::object& bootstrap) { bootstrap.attr("while_waiting")(); });
  };
}

int raise_again(void* saved) {
  const std::unique_ptr<py::error_already_set> error(static_cast<py::error_already_set*>(saved));
  error->restore();
  return -1;
}

}  // namespace

PythonBootstrap::PythonBootstrap(const py::object& bootstrap)
    : python_(std::make_shared<py::object>(bootstrap)),
      bootstrap_(callback_bootstrap(bootstrap.attr("rank").cast<int>(),
                                    bootstrap.attr("world_size").cast<int>(),
                                    all_gather_of(python_), while_waiting_of(python_))) {}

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
