#include "adapters/torch/handle.hpp"

#include <fcntl.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <chrono>
#include <span>
#include <string_view>
#include <thread>
#include <utility>

#include "base/fail.hpp"
#include "base/file_descriptor.hpp"
#include "base/quantities.hpp"
#include "base/settings.hpp"
#include "bootstrap/group.hpp"

namespace py = pybind11;

namespace ub::pytorch {
namespace {

/// Python logs the cause and ends the process sooner, if it gets the GIL. But the thread that holds
/// the GIL may be inside CUDA, some of whose waits never end after a trap.
[[noreturn]] void end_process_soon(const Error& error) {
  std::this_thread::sleep_for(std::chrono::seconds(1));
  const std::string line =
      fmt::format("An all-reduce has failed, so this worker ends: {}\n", error.what());
  [[maybe_unused]] const auto written = ::write(STDERR_FILENO, line.data(), line.size());
  ::_exit(1);
}

/// Collective, so that one rank's bad value is an error on all.
ManagerOptions parse_options(const OptionTexts& texts, const Bootstrap& bootstrap) {
  ManagerOptions options;
  if (texts.contains("timeout")) options.timeout = detail::parse_duration(texts.at("timeout"));
  detail::Group(bootstrap, detail::setup_timeout(options)).agree("reading its options", [&] {
    options = detail::parse_options(texts);
  });
  return options;
}

/// The options of a manager's own communicator.
CommunicatorOptions hooks_for(int alarm, bool is_fatal) {
  CommunicatorOptions hooks{.while_waiting = signal_check(), .trap_on_failure = is_fatal};
  if (alarm >= 0) {
    const auto own = std::make_shared<detail::FileDescriptor>(
        ::fcntl(alarm, F_DUPFD_CLOEXEC, STDERR_FILENO + 1), "dup");
    hooks.on_error = [own, is_fatal](const Error& error) {
      ::eventfd_write(own->get(), 1);
      if (is_fatal) end_process_soon(error);
    };
  }
  return hooks;
}

}  // namespace

Handle::Handle(GroupName name, const py::object& bootstrap, const OptionTexts& options, int alarm,
               bool is_fatal)
    : name_(std::move(name)), is_fatal_(is_fatal), bootstrap_(std::in_place, bootstrap) {
  const CommunicatorOptions hooks = hooks_for(alarm, is_fatal);
  const py::gil_scoped_release release;
  const Bootstrap& ranks = bootstrap_->get();
  const auto heap = std::make_shared<Heap>(!name_, ranks, parse_options(options, ranks));
  group_ = Group::open(name_, heap, Communicator(heap->manager(), hooks));
}

Handle::Handle(GroupName name, const py::bytes& blueprint, const OptionTexts& options, int alarm,
               bool is_fatal)
    : name_(std::move(name)), is_fatal_(is_fatal) {
  const CommunicatorOptions hooks = hooks_for(alarm, is_fatal);
  const std::string_view bytes = blueprint;
  const py::gil_scoped_release release;
  const auto heap = std::make_shared<Heap>(UserBuffersManager::newcomer(
      std::as_bytes(std::span(bytes)), detail::parse_options(options)));
  group_ = Group::open(name_, heap, Communicator(heap->manager(), hooks));
}

Handle::Handle(const Handle& parent, const std::string& name, Communicator communicator)
    : name_(name),
      is_fatal_(parent.is_fatal_),
      is_sub_group_(true),
      group_(Group::open(name_, parent.get()->heap(), std::move(communicator))) {}

CommunicatorOptions Handle::options_of_sub_group(const OptionTexts& texts) const {
  const ManagerOptions given = detail::parse_options(texts);
  return {.timeout = given.timeout,
          .algorithm = given.algorithm,
          .max_blocks = given.max_blocks,
          .while_waiting = signal_check(),
          .trap_on_failure = is_fatal_};
}

std::unique_ptr<Handle> Handle::split(const std::string& name, int color, int key,
                                      const OptionTexts& options) const {
  const auto group = get();
  const CommunicatorOptions own = options_of_sub_group(options);
  std::optional<Communicator> made;
  {
    const py::gil_scoped_release release;
    made = group->communicator().split(color, key, own);
  }
  return std::unique_ptr<Handle>(made ? new Handle(*this, name, std::move(*made)) : nullptr);
}

std::unique_ptr<Handle> Handle::of_ranks(const std::string& name, const std::vector<int>& ranks,
                                         const OptionTexts& options, bool buffer_sends) const {
  const auto group = get();
  CommunicatorOptions own = options_of_sub_group(options);
  own.buffer_sends = buffer_sends;
  Communicator made = [&] {
    const py::gil_scoped_release release;
    return Communicator::of_ranks(group->manager(), ranks, own);
  }();
  return std::unique_ptr<Handle>(new Handle(*this, name, std::move(made)));
}

void Handle::recover(const py::object& bootstrap,
                     std::optional<std::chrono::milliseconds> timeout) {
  const auto group = get();
  PythonBootstrap next(bootstrap);
  {
    const py::gil_scoped_release release;
    group->manager().recover(next.get(), timeout);
  }
  // After a failure, the manager either has its old bootstrap or uses none until it recovers.
  if (is_open_) bootstrap_ = std::move(next);
}

std::shared_ptr<Group> Handle::get() const {
  check_process();
  auto group = is_open_ ? group_.lock() : nullptr;
  if (group) return group;
  detail::fail(ErrorCode::invalid_state, "this {} has been finalized",
               is_sub_group_ ? "sub-group" : "manager");
}

void Handle::abort(const std::string& reason) const {
  check_process();
  auto group = group_.lock();
  if (!group) group = get();
  const py::gil_scoped_release release;
  group->communicator().abort(reason);
}

void Handle::close() {
  if (std::exchange(is_open_, false)) Group::close(name_);
  bootstrap_.reset();
}

}  // namespace ub::pytorch
