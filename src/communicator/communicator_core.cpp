#include "communicator/communicator_core.hpp"

#include <algorithm>
#include <array>
#include <cstddef>
#include <thread>
#include <utility>
#include <vector>

#include "base/fail.hpp"
#include "base/identity.hpp"
#include "base/names.hpp"
#include "base/profiler_range.hpp"
#include "base/quantities.hpp"
#include "bootstrap/job_heading.hpp"
#include "collectives/internode_plan.hpp"
#include "config.hpp"
#include "memory/directory.hpp"
#include "protocol/wait_hook.hpp"

namespace ub::detail {
namespace {

struct Proposal {
  std::uint64_t id = 0;
  Algorithm algorithm{};
  int max_blocks = 0;
};

std::unique_ptr<Launcher> make_launcher([[maybe_unused]] const ManagerCore& manager,
                                        const Sizing& sizing) {
#if UB_WITH_CUDA
  if (manager.placement().backend == Backend::cuda) {
    return cuda_launcher(manager.placement().ordinal, manager.nodes());
  }
#endif
  return host_launcher(sizing.host_threads);
}

}  // namespace

CommunicatorCore::CommunicatorCore(std::shared_ptr<ManagerCore> manager,
                                   const CommunicatorOptions& options, const Sizing& sizing)
    : manager_(std::move(manager)),
      planner_{sizing, manager_->world_size()},
      order_(*manager_->driver().streams) {
  const auto setup = manager_->begin_setup();
  agree_on_options(options);
  if (!manager_->tuning_table().sections.empty()) consult_tuning_table();
  if (manager_->placement().backend == Backend::host) while_waiting_ = options.while_waiting;

  map_workspaces();
  if (manager_->nodes().are_several()) links_.emplace(*manager_, planner_);

  // No rank sends anything, an abort included, before every rank has cleared and is listening.
  manager_->group().agree("clearing its flags", [&] {
    clear_workspace();
    health_ = std::make_shared<Health>(*manager_, id_, workspaces_[team_.rank], options);
    health_->set_timeout(settings_.timeout);
    team_.mailbox = health_->mailbox();
    manager_->links().add_listener(health_);
    manager_->failure()->add_source(health_);
  });
  manager_->add_overhead(overhead());
  manager_->log().info(fmt::format("communicator: algorithm {}, at most {} blocks, time-out {}",
                                   name_of(settings_.algorithm), planner_.max_blocks,
                                   format_duration(settings_.timeout)));
}

CommunicatorCore::~CommunicatorCore() {
  health_->failure();  // The manager learns the cause, if nobody has asked yet.
  announce_end();
  budget_.reset();  // So that whoever sees the memory return can have the blocks too.
  manager_->remove_overhead(overhead());
}

void CommunicatorCore::announce_end() const {
  // A manager that ends too closes its links, which says the same.
  if (manager_.use_count() == 1 || manager_->world_size() == 1 || health_->failure()) return;
  WordAccess counter{&team_.own->entry[entry::counter]};
  try {
    manager_->driver().memory->load_words({&counter, 1});
  } catch (const Error&) {
    return health_->abort("its GPU has failed");
  }
  health_->announce_end(counter.value >> sequence_shift);
}

std::size_t CommunicatorCore::overhead() const {
  return workspaces_[team_.rank]->size() + (links_ ? links_->overhead() : 0);
}

void CommunicatorCore::agree_on_options(const CommunicatorOptions& options) {
  const auto proposals = manager_->group().gather("making a communicator", [&] {
    manager_->failure()->check();
    settings_ = override_settings(manager_->settings(), {.timeout = options.timeout,
                                                         .algorithm = options.algorithm,
                                                         .max_blocks = options.max_blocks});
    launcher_ = make_launcher(*manager_, planner_.sizing);
    const int blocks =
        manager_->placement().backend == Backend::cuda
            ? budget_.emplace(manager_->placement(), settings_.max_blocks).blocks()
            : std::min(planner_.sizing.host_blocks, settings_.max_blocks.value_or(max_grid));
    return Proposal{random_word(), settings_.algorithm, blocks};
  });
  check_alike("algorithm", proposals, &Proposal::algorithm);
  id_ = proposals.front().id;
  planner_.preference = settings_.algorithm;
  planner_.max_blocks = std::ranges::min(proposals, {}, &Proposal::max_blocks).max_blocks;
  if (planner_.max_blocks < 1)
    fail(ErrorCode::system, "a rank offers {} blocks", planner_.max_blocks);
  if (manager_->nodes().are_several()) {
    planner_.max_blocks = std::min(planner_.max_blocks, most_channels(manager_->nodes()));
  }
  if (!budget_) return;
  const int wanted = settings_.max_blocks.value_or(0);
  if (budget_->blocks() < wanted) {
    manager_->log().warn(fmt::format(
        "max_blocks is {}, but the GPU has room for {} beside its other ranks and communicators",
        wanted, budget_->blocks()));
  }
  budget_->shrink_to(planner_.max_blocks);
}

void CommunicatorCore::consult_tuning_table() {
  if (manager_->nodes().are_several()) {
    return manager_->log().info("the tuning table does not apply to a job of several nodes");
  }
  const Gpu& gpu = manager_->placement().gpu;
  const std::string heading =
      job_heading(manager_->group(), {gpu.name, gpu.uuid, settings_.max_blocks});
  if (const TuningTable::Section* section = manager_->tuning_table().find(heading)) {
    tuned_limits_ = section->limits;
    manager_->log().info(fmt::format("communicator: tuned for [{}]", heading));
  } else if (manager_->rank() == 0) {
    manager_->log().warn(
        fmt::format("the tuning table \"{}\" has no section [{}], and is ignored; `ub-bench tune` "
                    "in such a job adds one",
                    settings_.tuning_table, heading));
  }
}

void CommunicatorCore::map_workspaces() {
  const Nodes& nodes = manager_->nodes();
  const Sizing& sizing = planner_.sizing;
  // Calls across nodes send no packets. Room for a few keeps the staging area aligned.
  const std::size_t packet_bytes = nodes.are_several() ? 32 : sizing.packet_capacity;
  team_.section_bytes = planner_.section_bytes();
  const std::size_t staging_bytes = nodes.are_several() ? internode_staging_bytes(planner_, nodes)
                                                        : nodes.world_size() * team_.section_bytes;
  team_.rank = nodes.local_index_of(nodes.rank());
  team_.size = static_cast<int>(nodes.near().size());
  team_.stamp_mask = ~0U >> (32 - sizing.stamp_bits);
  team_.packets_per_sender = static_cast<std::uint32_t>(packet_bytes / sizeof(Word));
  team_.segments = manager_->segment_table();
  team_.manager_failed = manager_->failure()->word();
  workspaces_ = manager_->map_memory(team_.staging_offset() + staging_bytes);
  std::ranges::transform(workspaces_, team_.controls, [](const MemoryPointer& memory) {
    return reinterpret_cast<Control*>(memory->data());
  });
  team_.own = team_.controls[team_.rank];
  const auto packets = [&](int receiver, int sender) {
    return Team::packets(team_.controls[receiver]) + std::size_t{team_.packets_per_sender} * sender;
  };
  for (int i = 0; i < max_node_ranks && team_.size > 1; ++i) {
    if (i < team_.size - 1) team_.outboxes[i] = packets(team_.peer_of_step(i), team_.rank);
    team_.inboxes[i] = packets(team_.rank, team_.nth_peer(std::min(i, team_.size - 2)));
  }
}

void CommunicatorCore::clear_workspace() {
  // Every packet looks as if the call before the first had written it.
  const auto stamp = static_cast<std::uint32_t>(planner_.sizing.first_call - 1) & team_.stamp_mask;
  const auto control = std::make_unique<Control>();
  control->entry[entry::counter] = control->ended = planner_.sizing.first_call << sequence_shift;
  control->timeout_nanoseconds = std::chrono::nanoseconds(settings_.timeout).count();
  std::ranges::fill(control->barriers, planner_.sizing.first_barrier);
  for (auto& block : control->arrivals) std::ranges::fill(block, planner_.sizing.first_barrier);
  for (auto& parity : control->headers) {
    for (auto& header : parity)
      std::ranges::fill(header, Packet{Word{stamp} << 32, Word{stamp} << 32});
  }
  MemoryDriver& memory = *manager_->driver().memory;
  memory.write(team_.own, std::as_bytes(std::span(control.get(), 1)));
  memory.fill(Team::packets(team_.own), stamp, team_.staging_offset() - Team::packets_offset);
}

// NOLINTNEXTLINE(bugprone-exception-escape): the handle that calls it shares this object
void CommunicatorCore::close() noexcept {
  if (birth().is_inherited()) return;
  health_->forget_on_error();
  if (order_.is_idle()) budget_.reset();  // Else it goes with this object.
  manager_->driver().streams->keep_until({order_.last_event()}, shared_from_this());
}

void CommunicatorCore::mark_buffers(const Launch& launch, const Timeline& timeline,
                                    const EventPointer& event) const {
  const auto& pointers = launch.buffers;
  for (const auto* pointer = pointers.begin(); pointer != pointers.end(); ++pointer) {
    if (*pointer == nullptr || std::find(pointers.begin(), pointer, *pointer) != pointer) continue;
    if (manager_->heap()->mark_work(*pointer, timeline, event)) continue;
    const auto other = heap_holding(*pointer);
    if (other && other->device() == manager_->heap()->device())
      other->mark_work(*pointer, timeline, event);
  }
}

Word CommunicatorCore::locate(const Buffer& buffer, Stream stream) const {
  if (const auto location = manager_->locate(buffer.data, buffer.bytes, stream, buffer.name)) {
    return location_word(location->segment, location->offset);
  }
  return team_.size == 1 ? 0 : staged;  // A rank reaches its own buffers wherever they are.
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
  const auto found = tuned_limits_.find(traits.tuning_key);
  return found == tuned_limits_.end() ? std::nullopt : std::optional(found->second);
}

void CommunicatorCore::set_timeout(std::chrono::milliseconds timeout) {
  health_->set_timeout(override_settings(settings_, {.timeout = timeout}).timeout);
  manager_->log().info("communicator: time-out " + format_duration(timeout));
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
  check();
  if (is_stuck_behind_peers(stream)) {
    fail(ErrorCode::invalid_argument,
         "ranks of one process that share a GPU need a stream each: on the default stream, one "
         "would wait for a peer that is queued behind it");
  }
  const Timeline timeline{stream, usable_state(*manager_->driver().streams, stream)};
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

void CommunicatorCore::launch_kernels(const Call& call, const Launch& launch, Stream stream) {
  const auto& sum = launch.leading_sum;
  if (sum)
    launcher_->launch(sum->call, {.kernel = sum->kernel, .key = launch.key}, nullptr, stream);
  try {
    launcher_->launch(call, launch, links_ ? links_->port_to_serve() : nullptr, stream);
  } catch (const std::exception& error) {
    // The peers get half of the call, so it cannot count as refused.
    if (sum) abort(fmt::format("it could not launch a call's second kernel: {}", error.what()));
    throw;
  }
}

bool CommunicatorCore::is_stuck_behind_peers(Stream stream) const {
  return manager_->placement().shares_within_process && stream.handle() == nullptr;
}

void CommunicatorCore::refuse(std::string_view reason, Stream stream) {
  if (health_->failure()) return;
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
  if (manager_->placement().backend == Backend::host) return add();

  const std::scoped_lock lock(call_mutex_);
  const StreamState state = manager_->driver().streams->inspect(stream);
  // Its graph never runs, so no call goes missing.
  if (state.mode == StreamState::Mode::failed_capture) return;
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
