// userbuffers._native: what the Python package needs of a group. Loading it registers the
// operators.

#include <fcntl.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <sys/eventfd.h>

#include <cstdint>
#include <tuple>
#include <utility>

#include "adapters/torch/cuda.hpp"
#include "adapters/torch/group.hpp"
#include "adapters/torch/interpreter.hpp"
#include "adapters/torch/options.hpp"
#include "adapters/torch/reader.hpp"
#include "adapters/torch/segments.hpp"
#include "base/file_descriptor.hpp"
#include "base/quantities.hpp"
#include "config.hpp"

namespace py = pybind11;

namespace ub::pytorch {
namespace {

/// Python's hold on a group. The registry owns that, so it ends with `close` whoever holds this.
class Handle {
 public:
  /// `alarm` is an eventfd that is signalled when the group fails, or -1.
  Handle(GroupName name, int rank, int world_size, py::function all_gather,
         const OptionTexts& options, int alarm)
      : name_(std::move(name)), bootstrap_(std::in_place, rank, world_size, std::move(all_gather)) {
    CommunicatorOptions hooks{.while_waiting = signal_check()};
    if (alarm >= 0) {
      const auto own =
          std::make_shared<detail::FileDescriptor>(::fcntl(alarm, F_DUPFD_CLOEXEC, 0), "dup");
      hooks.on_error = [own](const Error& /*error*/) { ::eventfd_write(own->get(), 1); };
    }
    const py::gil_scoped_release release;
    group_ =
        Group::open(name_, bootstrap_->get(), parse_options(options, bootstrap_->get()), hooks);
  }

  [[nodiscard]] std::shared_ptr<Group> get() const {
    auto group = bootstrap_ ? group_.lock() : nullptr;
    if (!group) detail::fail(ErrorCode::invalid_state, "this manager has been finalized");
    return group;
  }

  /// It reaches a call that is still waiting after `close`.
  void abort(const std::string& reason) const {
    auto group = group_.lock();
    if (!group) group = get();
    const py::gil_scoped_release release;
    group->communicator().abort(reason);
  }

  void close() {
    if (bootstrap_) Group::close(name_);
    bootstrap_.reset();
  }

 private:
  GroupName name_;
  std::optional<PythonBootstrap> bootstrap_;  ///< Nothing once it is closed. The GIL guards it.
  std::weak_ptr<Group> group_;
};

const void* pointer_at(std::uintptr_t address) { return reinterpret_cast<const void*>(address); }

void translate(std::exception_ptr thrown) {
  try {
    std::rethrow_exception(std::move(thrown));
  } catch (const Error& error) {
    const py::object type = py::module_::import("userbuffers._error").attr("Error");
    // A reason or a name may have been cut in the middle of a letter.
    const py::object message = py::bytes(error.what()).attr("decode")("utf-8", "replace");
    py::set_error(type, type(message, static_cast<int>(error.code()), error.rank()));
  }
}

void bind_calls(py::class_<Handle>& handle) {
  handle.def("check", [](const Handle& self) { self.get()->communicator().check(); });
  handle.def("set_timeout", [](const Handle& self, const std::string& time) {
    const auto timeout = detail::parse_duration(time);
    if (!timeout) {
      detail::fail(ErrorCode::invalid_argument,
                   "timeout is '{}', but takes: seconds, or a time such as '500ms'", time);
    }
    self.get()->communicator().set_timeout(*timeout);
  });
  handle.def("abort", &Handle::abort);
  handle.def("owned_rows", [](const Handle& self, std::size_t rows, int rank) {
    const RowRange range = self.get()->communicator().owned_rows(rows, rank);
    return std::pair(range.first, range.count);
  });
}

void bind_memory(py::class_<Handle>& handle) {
  handle.def("reserve", [](const Handle& self, const std::string& size) {
    const auto bytes = detail::parse_size(size);
    if (!bytes) {
      detail::fail(ErrorCode::invalid_argument,
                   "size is '{}', but takes: bytes, or a size such as '64M'", size);
    }
    const auto group = self.get();
    const py::gil_scoped_release release;
    group->manager().reserve(*bytes);
  });
  handle.def("usage", [](const Handle& self) {
    const Usage usage = self.get()->manager().usage();
    return std::tuple(usage.capacity, usage.in_use, usage.peak, usage.graph_held, usage.overhead,
                      usage.staged_calls);
  });
  handle.def("find", [](const Handle& self, std::uintptr_t address) -> py::object {
    const auto found = self.get()->manager().find(pointer_at(address));
    if (!found) return py::none();
    return py::make_tuple(reinterpret_cast<std::uintptr_t>(found->address), found->segment,
                          found->offset, found->size);
  });
  handle.def("mark_used", [](const Handle& self, std::uintptr_t address, std::uintptr_t stream) {
    self.get()->manager().mark_used(pointer_at(address), reinterpret_cast<CUstream_st*>(stream));
  });
}

void bind_pools(py::class_<Handle>& handle) {
  handle.def("segment_functions", [](const Handle& self) {
    const SegmentFunctions functions = segment_functions(self.get());
    return std::pair(reinterpret_cast<std::uintptr_t>(functions.allocate),
                     reinterpret_cast<std::uintptr_t>(functions.free));
  });
  handle.def("new_graph_pool", [](const Handle& self) { return GraphPool(self.get()->manager()); });
  handle.def("set_graph_pool", [](const Handle& self, std::optional<GraphPool> pool) {
    self.get()->set_graph_pool(std::move(pool));
  });
  handle.def("join_graph_pool", [](const Handle& self) {
    const auto group = self.get();
    group->join_graph_pool(group->stream());
  });
}

void bind(py::module_& module) {
  py::register_local_exception_translator(translate);
  module.attr("version") = UB_VERSION;
  module.def("current_capture", [](int device) {
    const Capture capture = capture_of(current_stream(device));
    return std::pair(static_cast<int>(capture.status), capture.id);
  });
  module.def("keep_forever", [](const py::object& object) { object.inc_ref(); });
  const py::class_<GraphPool> pool(module, "GraphPool", py::module_local());

  py::class_<Handle> handle(module, "Handle", py::module_local());
  handle.def(py::init<GroupName, int, int, py::function, OptionTexts, int>());
  handle.def("close", &Handle::close);
  handle.def("device", [](const Handle& self) { return self.get()->device(); });
  handle.def("describe", [](const Handle& self) { return self.get()->manager().describe(); });
  bind_calls(handle);
  bind_memory(handle);
  bind_pools(handle);
  bind_reader(module);
}

}  // namespace
}  // namespace ub::pytorch

PYBIND11_MODULE(_native, module) { ub::pytorch::bind(module); }
