// userbuffers._native: what the Python package needs of a group. Loading it registers the
// operators.

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <chrono>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "adapters/torch/cuda.hpp"
#include "adapters/torch/expert_layout.hpp"
#include "adapters/torch/front.hpp"
#include "adapters/torch/handle.hpp"
#include "adapters/torch/operators.hpp"
#include "adapters/torch/reader.hpp"
#include "adapters/torch/segments.hpp"
#include "base/file_descriptor.hpp"
#include "base/quantities.hpp"
#include "base/settings.hpp"
#include "config.hpp"

namespace py = pybind11;

namespace ub::pytorch {
namespace {

const void* pointer_at(std::uintptr_t address) { return reinterpret_cast<const void*>(address); }

void translate(std::exception_ptr thrown) {
  try {
    std::rethrow_exception(std::move(thrown));
  } catch (const Error& error) {
    const py::object type = py::module_::import("userbuffers._error").attr("Error");
    // A reason or a name may have been cut in the middle of a letter.
    const py::object message = py::bytes(error.what()).attr("decode")("utf-8", "replace");
    py::set_error(type,
                  type(message, static_cast<int>(error.code()), error.rank(), error.group_rank()));
  }
}

std::chrono::milliseconds parse_timeout(const std::string& time) {
  if (const auto timeout = detail::parse_duration(time)) return *timeout;
  detail::fail(ErrorCode::invalid_argument,
               "timeout is '{}', but takes: seconds, or a time such as '500ms'", time);
}

void bind_calls(py::class_<Handle>& handle) {
  handle.def("check", [](const Handle& self) { self.get()->communicator().check(); });
  handle.def("set_timeout", [](const Handle& self, const std::string& time) {
    self.get()->communicator().set_timeout(parse_timeout(time));
  });
  handle.def(
      "order_replays", [](const Handle& self) { self.get()->communicator().order_replays(); },
      py::call_guard<py::gil_scoped_release>());
  handle.def("abort", &Handle::abort);
  handle.def("routing_size", [](const Handle& self, std::int64_t experts, std::int64_t capacity,
                                std::int64_t top_k) {
    return routing_size(self.get()->communicator(), expert_layout(experts, capacity, top_k));
  });
}

void bind_groups(py::class_<Handle>& handle) {
  handle.def("split", &Handle::split);
  handle.def("of_ranks", &Handle::of_ranks);
  handle.def("rank", [](const Handle& self) { return self.get()->communicator().rank(); });
  handle.def("world_ranks",
             [](const Handle& self) { return self.get()->communicator().world_ranks(); });
}

void bind_requests(py::class_<Handle>& handle) {
  handle.def("wait", [](const Handle& self, const std::vector<OpenRequests::Ticket>& tickets) {
    const auto group = self.get();
    const py::gil_scoped_release release;
    group->enqueue(
        [&](Communicator& comm, Stream stream) { group->requests().wait(tickets, comm, stream); });
  });
  handle.def("poll", [](const Handle& self) {
    const auto group = self.get();
    const py::gil_scoped_release release;
    return group->requests().poll(group->communicator());
  });
  handle.def("clear_requests", [](const Handle& self) {
    const auto group = self.get();
    const py::gil_scoped_release release;
    group->requests().clear();
  });
  handle.def("probe", [](const Handle& self, int peer) -> py::object {
    const auto envelope = self.get()->communicator().probe(peer);
    return envelope ? py::make_tuple(envelope->count, envelope->options.tag)
                    : py::object(py::none());
  });
  handle.def("has_left", [](const Handle& self, int peer) {
    return self.get()->communicator().has_left(peer);
  });
}

/// Runs a set-up call of the manager, without the GIL.
template <class Call>
auto set_up(const Handle& handle, Call call) {
  const auto group = handle.get();
  const py::gil_scoped_release release;
  return call(group->manager());
}

void bind_memory(py::class_<Handle>& handle) {
  handle.def("reserve", [](const Handle& self, const std::string& size) {
    const auto bytes = detail::parse_size(size);
    set_up(self, [&](auto& manager) {
      if (bytes) return manager.reserve(*bytes);
      manager.refuse_setup(
          ErrorCode::invalid_argument,
          fmt::format("size is '{}', but takes: bytes, or a size such as '64M'", size));
    });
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
}

void bind_registration(py::module_& module, py::class_<Handle>& handle) {
  py::class_<Registration> registration(module, "Registration", py::module_local());
  registration.def("mapped_bytes", &Registration::mapped_bytes);
  registration.def("close", [](Registration& self) {
    Registration ending = std::move(self);  // The GIL guards `self`.
    const py::gil_scoped_release release;
    ending.reset();
  });

  using AddressesAndSizes = std::vector<std::pair<std::uintptr_t, std::size_t>>;
  handle.def("register_memory", [](const Handle& self, const AddressesAndSizes& given) {
    std::vector<std::span<const std::byte>> ranges;
    ranges.reserve(given.size());
    for (const auto& [address, size] : given) {
      ranges.emplace_back(static_cast<const std::byte*>(pointer_at(address)), size);
    }
    return set_up(self, [&](auto& manager) { return manager.register_memory(ranges); });
  });
  handle.def("register_graph_inputs", [](const Handle& self) {
    return set_up(self, [](auto& manager) { return manager.register_graph_inputs(); });
  });
  handle.def("refuse_setup", [](const Handle& self, int code, const std::string& reason) {
    set_up(self, [&](auto& manager) { manager.refuse_setup(ErrorCode{code}, reason); });
  });
}

void bind_sleep_and_recovery(py::class_<Handle>& handle) {
  handle.def("suspend", [](const Handle& self, bool keeps_contents) {
    const Contents contents = keeps_contents ? Contents::keep : Contents::discard;
    set_up(self, [&](auto& manager) { manager.suspend(contents); });
  });
  handle.def("resume",
             [](const Handle& self) { set_up(self, [](auto& manager) { manager.resume(); }); });
  handle.def("is_asleep", [](const Handle& self) { return self.get()->manager().is_asleep(); });
  handle.def("recover",
             [](Handle& self, const py::object& bootstrap, const std::optional<std::string>& time) {
               self.recover(bootstrap, time ? std::optional(parse_timeout(*time)) : std::nullopt);
             });
  handle.def("blueprint", [](const Handle& self) {
    const auto bytes = set_up(self, [](auto& manager) { return manager.blueprint(); });
    return py::bytes(reinterpret_cast<const char*>(bytes.data()), bytes.size());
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
    self.get()->heap()->set_graph_pool(std::move(pool));
  });
  handle.def("join_graph_pool", [](const Handle& self) {
    const auto group = self.get();
    group->heap()->join_graph_pool(group->stream());
  });
}

void bind(py::module_& module) {
  static CollectiveOperators operators;
  add_plain_collectives(operators);
  add_uneven_collectives(operators);
  add_fused_collectives(operators);
  add_point_to_point(operators);
  add_expert_exchange(operators);

  py::register_local_exception_translator(translate);
  module.attr("version") = UB_VERSION;
  module.def("check_options", [](const OptionTexts& texts) { detail::parse_options(texts); });
  module.def("current_capture", [](int device) {
    const Capture capture = capture_of(current_stream(device));
    return std::pair(static_cast<int>(capture.status), capture.id);
  });
  module.def("exchange_capture_mode", exchange_capture_mode);
  module.def("mark_used", [](std::uintptr_t address, std::uintptr_t stream) {
    mark_used(pointer_at(address), reinterpret_cast<CUstream_st*>(stream));
  });
  module.def("is_asleep_at",
             [](std::uintptr_t address) { return is_asleep_at(pointer_at(address)); });
  module.def("plug_standard_descriptors", detail::plug_standard_descriptors);
  module.def("keep_forever", [](const py::object& object) { object.inc_ref(); });
  const py::class_<GraphPool> pool(module, "GraphPool", py::module_local());

  py::class_<Handle> handle(module, "Handle", py::module_local());
  // The overload for a blueprint comes first, since the other takes any object.
  handle.def(py::init<GroupName, py::bytes, OptionTexts, int, bool>());
  handle.def(py::init<GroupName, py::object, OptionTexts, int, bool>());
  handle.def("close", &Handle::close);
  handle.def("check_process", &Handle::check_process);
  handle.def("check_usable", [](const Handle& self) { (void)self.get(); });
  handle.def("device", [](const Handle& self) { return self.get()->device(); });
  handle.def("describe", [](const Handle& self) { return self.get()->manager().describe(); });
  bind_calls(handle);
  bind_groups(handle);
  bind_requests(handle);
  bind_memory(handle);
  bind_registration(module, handle);
  bind_sleep_and_recovery(handle);
  bind_pools(handle);
  bind_reader(module);
  bind_front(module);
}

}  // namespace
}  // namespace ub::pytorch

PYBIND11_MODULE(_native, module) { ub::pytorch::bind(module); }
