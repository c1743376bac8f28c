#include "communicator/communicator_core.hpp"

#include <algorithm>
#include <array>
#include <cstddef>
#include <thread>
#include <utility>
#include <vector>

#include "base/fail.hpp"
#include "base/names.hpp"
#include "base/profiler_range.hpp"
#include "base/quantities.hpp"
#include "memory/directory.hpp"
#include "protocol/wait_hook.hpp"

namespace ub::detail {

CommunicatorCore::~CommunicatorCore() {
  health_->failure();  // The manager learns the cause, if nobody has asked yet.
  announce_end();
  budget_.reset();  // So that whoever sees the memory return can have the blocks too.
  manager_->remove_overhead(overhead_);
}

void CommunicatorCore::announce_end() const {
  // A manager that ends too closes its links, which says the same.
  if (manager_.use_count() == 1 || nodes().world_size() == 1 || health_->failure()) return;
  if (!has_scratch_) return health_->announce_end(progress_.next_call);
  WordAccess counter{&team_.own->entry[entry::counter]};
  try {
    manager_->driver().memory->load_words({&counter, 1});
  } catch (const Error&) {
    return health_->abort("its GPU has failed");
  }
  health_->announce_end(counter.value >> sequence_shift);
}

void CommunicatorCore::count_overhead(bool with_scratch) {
  std::size_t bytes = (own_control_ ? own_control_->size() : 0) + fifos_.memory->size() +
                      (links_ ? links_->overhead(with_scratch) : 0);
  if (with_scratch || manager_->is_pinned()) bytes += workspaces_[team_.rank]->size();
  manager_->add_overhead(bytes);
  manager_->remove_overhead(std::exchange(overhead_, bytes));
}

// NOLINTNEXTLINE(bugprone-exception-escape): the handle that calls it shares this object
void CommunicatorCore::close() noexcept {
  if (birth().is_inherited()) return;
  health_->forget_on_error();
  is_closed_ = true;
  // A newcomer's next communicator may take this one's place in the blueprint.
  if (manager_->is_alone()) manager_->remove_scratch_owner(*this);
  if (order_.is_idle()) budget_.reset();  // Else it goes with this object.
  manager_->driver().streams->keep_until({order_.last_event()}, shared_from_this());
}

void CommunicatorCore::mark_buffers(const Launch& launch, const Timeline& timeline,
                                    const EventPointer& event) const {
  const auto& pointers = launch.buffers;
  for (const auto* pointer = pointers.begin(); pointer != pointers.end(); ++pointer) {
    if (*pointer == nullptr || std::find(pointers.begin(), pointer, *pointer) != pointer) continue;
    mark_buffer(*pointer, timeline, event);
  }
  for (const void* pointer : launch.further_buffers) mark_buffer(pointer, timeline, event);
  for (const Message& message : launch.messages) {
    if (message.data != nullptr) mark_buffer(message.data, timeline, event);
  }
}

void CommunicatorCore::mark_buffer(const void* pointer, const Timeline& timeline,
                                   const EventPointer& event) const {
  if (manager_->heap()->mark_work(pointer, timeline, event)) return;
  const auto other = heap_holding(pointer);
  if (other && other->device() == manager_->heap()->device())
    other->mark_work(pointer, timeline, event);
}

Word CommunicatorCore::locate(const Buffer& buffer, Stream stream) const {
  const auto location = manager_->locate(buffer.data, buffer.bytes, stream, buffer.name);
  if (location && !manager_->is_pinned()) return location_word(location->segment, location->offset);
  return team_.size == 1 ? 0 : staged;  // A rank reaches its own buffers wherever they are.
}

const std::byte* CommunicatorCore::keep_for_graph(std::span<const std::byte> list,
                                                  Stream stream) const {
  const Driver& driver = manager_->driver();
  if (usable_state(*driver.streams, stream).mode != StreamState::Mode::capturing) return nullptr;
  const MemoryPointer copy = driver.memory->create_table(list.size());
  driver.memory->write(copy->data(), list);
  driver.streams->keep_for_graph(stream, copy);
  return copy->data();
}

KnownAllocationPointer CommunicatorCore::offer_registered_input(Call& call, Stream stream) const {
  const auto& registry = manager_->registry();
  if (!registry || call.plan.algorithm != Algorithm::two_shot || !call.stages(slot::input))
    return nullptr;
  auto known = registry->for_input(call.input(), call.extents[slot::input], stream);
  if (known) {
    call.header[field::signature + slot::input] =
        location_word(known->row, known->allocation.offset_of(call.input()));
  }
  return known;
}

std::optional<std::size_t> CommunicatorCore::tuned_limit(const Traits& traits) const {
  if (tuning_section_ < 0) return std::nullopt;
  const PacketLimits& limits = manager_->tuning_table().sections[tuning_section_].limits;
  const auto found = limits.find(traits.tuning_key);
  return found == limits.end() ? std::nullopt : std::optional(found->second);
}

void CommunicatorCore::set_timeout(std::chrono::milliseconds timeout) {
  health_->set_timeout(override_settings(settings_, {.timeout = timeout}).timeout);
  manager_->log().info("communicator: time-out " + format_duration(timeout));
}

void CommunicatorCore::order_replays() {
  const auto lock = hold_calls();
  order_.order_replays();
}

Backlog CommunicatorCore::backlog() {
  // On the host, a call holds the lock for as long as it runs.
  const std::unique_lock lock(call_mutex_, std::try_to_lock);
  if (!lock) return {.has_calls = true};
  return {order_.has_calls(), order_.has_graphs()};
}

void CommunicatorCore::launch(const Call& call, const Launch& launch, Stream stream) {
  const ProfilerRange range(traits_of(launch.operation).name);
  WaitHook::check_not_inside();
  if (!while_waiting_) return run(call, launch, stream);
  WaitHook hook(while_waiting_, [this](std::string_view reason) { abort(reason); });
  try {
    run(call, launch, stream);
  } catch (const Error&) {
    hook.rethrow();
    throw;
  }
  hook.rethrow();
}

void CommunicatorCore::run(const Call& call, const Launch& launch, Stream stream) {
  const std::scoped_lock lock(call_mutex_);
  check_awake();
  if (is_stuck_behind_peers(stream)) {
    fail(ErrorCode::invalid_argument,
         "ranks of one process that share a GPU need a stream each: on the default stream, one "
         "would wait for a peer that is queued behind it");
  }
  const Timeline timeline{stream, usable_state(*manager_->driver().streams, stream)};
  if (budget_) {
    if (const auto green = manager_->driver().streams->green_multiprocessors(stream))
      budget_->check_fits((launch.leading_sum ? launch.leading_sum->call : call).plan.grid, *green);
  }
  if (const Log log = manager_->log(); log.tells(LogLevel::calls)) {
    log.call(describe_call(call, launch) + (timeline.is_captured() ? ", captured" : ""));
  }
  // A graph's holds can fail, so they come before the launch. The marks need the call's event.
  if (timeline.is_captured()) {
    mark_buffers(launch, timeline, nullptr);
    if (launch.registered_input) launch.registered_input->keep_for_graph(stream);
  }
  const EventPointer event = order_.enqueue(
      stream, timeline.state, [&] { launch_kernels(call, launch, stream); },
      [this] { return shared_from_this(); });
  if (event) mark_buffers(launch, timeline, event);
  if (launch.registered_input && !timeline.is_captured())
    launch.registered_input->keep_for_call(this, event);

  if (stages(call, launch)) manager_->count_staged_call();
  if (manager_->placement().backend == Backend::host) health_->check_report();
}

void CommunicatorCore::follow_calls(Stream stream) {
  const std::scoped_lock lock(call_mutex_);
  check_awake();
  order_.enqueue(
      stream, usable_state(*manager_->driver().streams, stream), [] {},
      [this] { return shared_from_this(); });
}

void CommunicatorCore::add_in_order(Word* word, Word value, Stream stream) {
  const std::scoped_lock lock(call_mutex_);
  order_.enqueue(
      stream, usable_state(*manager_->driver().streams, stream),
      [&] { launcher_->add(word, value, stream); }, [this] { return shared_from_this(); });
}

void CommunicatorCore::launch_kernels(const Call& call, const Launch& launch, Stream stream) {
  if (!launch.lists.bytes().empty())
    launcher_->store(launch.lists.place(), launch.lists.bytes(), stream);
  const auto launch_local = [&](const std::optional<LocalLaunch>& local) {
    if (local)
      launcher_->launch(*local->call, {.kernel = local->kernel, .key = local->key}, nullptr,
                        stream);
  };
  launch_local(launch.before);
  const auto& sum = launch.leading_sum;
  if (sum)
    launcher_->launch(sum->call, {.kernel = sum->kernel, .key = launch.key}, nullptr, stream);
  bool has_begun = sum.has_value();
  try {
    launcher_->launch(call, launch, links_ ? links_->port_to_serve() : nullptr, stream);
    has_begun = true;
    launch_local(launch.after);
  } catch (const std::exception& error) {
    // The peers get half of the call, so it cannot count as refused.
    if (has_begun)
      abort(fmt::format("it could not launch a call's second kernel: {}", error.what()));
    throw;
  }
}

bool CommunicatorCore::is_stuck_behind_peers(Stream stream) const {
  return manager_->placement().shares_within_process && stream.handle() == nullptr;
}

void CommunicatorCore::refuse(std::string_view reason, Stream stream) {
  if (health_->failure() || !has_scratch_) return;  // No peer's call is left without its partner.
  health_->announce_refusal(reason);
  try {
    count_refusal(stream);
  } catch (const Error& error) {
    abort(fmt::format("it refused a call ({}), and cannot go on: {}", reason, error.what()));
  }
}

void CommunicatorCore::count_refusal(Stream stream) {
  constexpr Word one = Word{1} << refusals_shift;
  const auto add = [&] { launcher_->add(&team_.own->entry[entry::refusals], one, stream); };
  // With no lock, since the refused call may come from the hook of one that holds it.
  if (manager_->placement().backend == Backend::host) {
    transfers_.count_refusal(0);
    return add();
  }

  const std::scoped_lock lock(call_mutex_);
  if (!has_scratch_) return;
  const StreamState state = manager_->driver().streams->inspect(stream);
  // Its graph never runs, so no call goes missing.
  if (state.mode == StreamState::Mode::failed_capture) return;
  transfers_.count_refusal(Timeline{stream, state}.capture());
  if (state.mode != StreamState::Mode::unusable && !is_stuck_behind_peers(stream)) {
    order_.enqueue(stream, state, add, [this] { return shared_from_this(); });
    return;
  }
  // There is no stream to keep the order, so this thread does.
  for (const EventPointer last = order_.last_event(); last && !last->done();) {
    std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
  WordAccess count{&team_.own->entry[entry::refusals]};
  manager_->driver().memory->load_words({&count, 1});
  count.value += one;
  manager_->driver().memory->store_words({&count, 1});
}

bool CommunicatorCore::stages(const Call& call, const Launch& launch) const {
  if (launch.registered_input && !launch.registered_input->is_registered()) return true;
  return (links_ || call.plan.algorithm == Algorithm::two_shot) &&
         std::ranges::count(std::span(call.header).subspan(field::signature), staged) != 0;
}

std::string CommunicatorCore::describe_call(const Call& call, const Launch& launch) const {
  const auto signature = Signature::decode(std::span(call.header).first<field::signature>());
  return fmt::format("{}: {}, grid {}{}", signature.describe(), name_of(call.plan.algorithm),
                     signature.grid, stages(call, launch) ? ", staged" : "");
}

void CommunicatorCore::synchronize(Stream stream) {
  wait_for(*manager_->driver().streams, stream);
  if (links_) links_->drain();  // The process may end next, and a kernel only posts its messages.
  check();
}

}  // namespace ub::detail
