// The steps that the ranks of a communicator take together to make it.

#include <algorithm>
#include <utility>

#include "base/fail.hpp"
#include "base/identity.hpp"
#include "base/names.hpp"
#include "base/quantities.hpp"
#include "bootstrap/job_heading.hpp"
#include "collectives/internode_plan.hpp"
#include "communicator/communicator_core.hpp"
#include "config.hpp"

namespace ub::detail {
namespace {

struct Proposal {
  std::uint64_t id = 0;
  Algorithm algorithm{};
  int max_blocks = 0;
  bool is_asked_for = false;
};

std::unique_ptr<Launcher> make_launcher([[maybe_unused]] const ManagerCore& manager,
                                        [[maybe_unused]] const Nodes& nodes, const Sizing& sizing) {
#if UB_WITH_CUDA
  if (manager.placement().backend == Backend::cuda) {
    return cuda_launcher(manager.placement().ordinal, nodes);
  }
#endif
  return host_launcher(sizing.host_threads);
}

}  // namespace

CommunicatorCore::CommunicatorCore(std::shared_ptr<ManagerCore> manager, Roster roster,
                                   Group& group, const CommunicatorOptions& options,
                                   const Sizing& sizing)
    : manager_(std::move(manager)),
      roster_(std::move(roster)),
      planner_{sizing, nodes().world_size()},
      buffers_sends_(options.buffer_sends),
      order_(*manager_->driver().streams) {
  agree_on_options(group, options);
  const bool is_alone = manager_->is_alone();
  if (!manager_->tuning_table().sections.empty() && !is_alone) consult_tuning_table(group);
  if (manager_->placement().backend == Backend::host) while_waiting_ = options.while_waiting;

  fifo_layout_ = std::make_unique<FifoLayout>(planner_, nodes());
  const FifoLayout& fifos = *fifo_layout_;
  map_workspaces(group, fifos.bytes());
  group.agree("making room for its tables", [&] {
    MemoryDriver& memory = *manager_->driver().memory;
    fifos_ = fifos.allocate(memory);
    if (nodes().are_several()) links_.emplace(*manager_, nodes(), planner_, fifos);
    if (manager_->is_pinned()) {
      own_control_ = memory.create_table(sizeof(Control));
      team_.own = reinterpret_cast<Control*>(own_control_->data());
    }
    health_ = std::make_shared<Health>(*manager_, roster_, id_, options);
    health_->set_timeout(settings_.timeout);
    team_.mailbox = health_->mailbox();
  });
  if (links_ && !is_alone) links_->connect(group);

  // No rank sends anything, an abort included, before every rank has cleared and is listening.
  group.agree("clearing its flags", [&] {
    progress_.next_call = planner_.sizing.first_call;
    is_alone ? mark_scratch_as_gone() : clear_workspace();
    manager_->links().add_listener(health_);
    manager_->failure()->add_source(health_);
  });
  has_scratch_ = !is_alone;
  count_overhead(has_scratch_);
  manager_->log().info(fmt::format("communicator: algorithm {}, at most {} blocks, time-out {}",
                                   name_of(settings_.algorithm), planner_.max_blocks,
                                   format_duration(settings_.timeout)));
}

void CommunicatorCore::agree_on_options(Group& group, const CommunicatorOptions& options) {
  const auto proposals = group.gather("making a communicator", [&] {
    manager_->check_usable();
    settings_ = override_settings(manager_->settings(), {.timeout = options.timeout,
                                                         .algorithm = options.algorithm,
                                                         .max_blocks = options.max_blocks});
    const std::uint64_t id = manager_->is_alone() ? follow_blueprint() : random_word();
    launcher_ = make_launcher(*manager_, nodes(), planner_.sizing);
    const int blocks =
        manager_->placement().backend == Backend::cuda
            ? budget_
                  .emplace(manager_->placement(), settings_.max_blocks, roster_.is_sub_group(),
                           manager_->driver().streams->green_multiprocessors({}))
                  .blocks()
            : std::min(planner_.sizing.host_blocks, settings_.max_blocks.value_or(max_grid));
    if (manager_->is_alone() && blocks != settings_.max_blocks) {
      fail(ErrorCode::unsupported, "the GPU has room for {} blocks, and the blueprint has {}",
           blocks, settings_.max_blocks.value_or(0));
    }
    return Proposal{id, settings_.algorithm, blocks, settings_.max_blocks.has_value()};
  });
  check_alike("algorithm", proposals, &Proposal::algorithm);
  id_ = proposals.front().id;
  planner_.preference = settings_.algorithm;
  planner_.max_blocks = std::ranges::min(proposals, {}, &Proposal::max_blocks).max_blocks;
  if (planner_.max_blocks < 1)
    fail(ErrorCode::system, "a rank offers {} blocks", planner_.max_blocks);
  if (nodes().are_several()) {
    planner_.max_blocks = std::min(planner_.max_blocks, most_channels(nodes()));
  }
  if (!budget_) return;
  // Every block polls across PCIe, and a few can fill that link.
  constexpr int most_pinned_by_default = max_boards;
  if (manager_->is_pinned() && !std::ranges::all_of(proposals, &Proposal::is_asked_for))
    planner_.max_blocks = std::min(planner_.max_blocks, most_pinned_by_default);
  const int wanted = settings_.max_blocks.value_or(0);
  if (budget_->blocks() < wanted) {
    manager_->log().warn(fmt::format(
        "max_blocks is {}, but the GPU has room for {} beside its other ranks and communicators",
        wanted, budget_->blocks()));
  }
  budget_->shrink_to(planner_.max_blocks);
}

std::uint64_t CommunicatorCore::follow_blueprint() {
  const auto old = manager_->next_in_blueprint([&](const Blueprint::Communicator& one) {
    return one.world_ranks() == roster_.members() &&
           (one.is_sub_group != 0) == roster_.is_sub_group();
  });
  if (old.tuning_section >= std::ssize(manager_->tuning_table().sections))
    fail(ErrorCode::invalid_argument, "it needs the tuning table of the rank that it replaces");
  settings_.max_blocks = old.max_blocks;
  tuning_section_ = old.tuning_section;
  return old.id;
}

void CommunicatorCore::consult_tuning_table(Group& group) {
  if (nodes().are_several()) {
    return manager_->log().info("the tuning table does not apply to a job of several nodes");
  }
  if (manager_->is_pinned())
    return manager_->log().info("the tuning table does not apply under the mapping pinned");
  const Gpu& gpu = manager_->placement().gpu;
  const std::string heading = job_heading(group, {gpu.name, gpu.uuid, settings_.max_blocks});
  if (const TuningTable::Section* section = manager_->tuning_table().find(heading)) {
    tuning_section_ = static_cast<int>(section - manager_->tuning_table().sections.data());
    manager_->log().info(fmt::format("communicator: tuned for [{}]", heading));
  } else if (manager_->rank() == 0 && !roster_.is_sub_group()) {
    manager_->log().warn(
        fmt::format("the tuning table \"{}\" has no section [{}], and is ignored; `ub-bench tune` "
                    "in such a job adds one",
                    settings_.tuning_table, heading));
  }
}

std::size_t CommunicatorCore::fifo_offset() const {
  const std::size_t staging_bytes = nodes().are_several()
                                        ? internode_staging_bytes(planner_, nodes())
                                        : team_.size * team_.section_bytes;
  return round_up(team_.staging_offset() + staging_bytes, cut_bytes);
}

void CommunicatorCore::map_workspaces(Group& group, std::size_t fifo_bytes) {
  const Nodes& nodes = roster_.nodes();
  const Sizing& sizing = planner_.sizing;
  // Calls across nodes send no packets. Room for a few keeps the staging area aligned.
  const std::size_t packet_bytes = nodes.are_several() ? 32 : sizing.packet_capacity;
  team_.section_bytes = planner_.section_bytes();
  team_.rank = nodes.local_index_of(nodes.rank());
  team_.size = static_cast<int>(nodes.near().size());
  team_.last_board = manager_->is_pinned() ? max_boards - 1 : 0;
  team_.stamp_mask = ~0U >> (32 - sizing.stamp_bits);
  team_.packets_per_sender = static_cast<std::uint32_t>(packet_bytes / sizeof(Word));
  team_.segments = manager_->segment_table();
  team_.manager_failed = manager_->failure()->word();
  for (int index = 0; index < team_.size; ++index) {
    team_.columns |=
        static_cast<Word>(manager_->nodes().local_index_of(roster_.world_rank_at(index)))
        << 4 * index;
  }
  workspaces_ = manager_->map_memory(group, nodes, fifo_offset() + fifo_bytes);
  std::ranges::transform(workspaces_, team_.controls, [](const MemoryPointer& memory) {
    return reinterpret_cast<Control*>(memory->data());
  });
  team_.own = team_.shared = team_.controls[team_.rank];
  const auto packets = [&](int receiver, int sender) {
    return Team::packets(team_.controls[receiver]) + std::size_t{team_.packets_per_sender} * sender;
  };
  for (int i = 0; i < max_node_ranks && team_.size > 1; ++i) {
    if (i < team_.size - 1) team_.outboxes[i] = packets(team_.peer_of_step(i), team_.rank);
    team_.inboxes[i] = packets(team_.rank, team_.nth_peer(std::min(i, team_.size - 2)));
  }
}

void CommunicatorCore::clear_workspace() {
  // Every packet looks as if the call before the next had written it.
  const auto stamp = static_cast<std::uint32_t>(progress_.next_call - 1) & team_.stamp_mask;
  const auto control = std::make_unique<Control>();
  control->entry[entry::counter] = control->ended = progress_.next_call << sequence_shift;
  control->entry[entry::refusals] = progress_.refusals;
  control->first_since_recovery = progress_.first_since_recovery;
  control->timeout_nanoseconds = std::chrono::nanoseconds(settings_.timeout).count();
  std::ranges::fill(control->barriers, planner_.sizing.first_barrier);
  for (auto& block : control->arrivals) std::ranges::fill(block, planner_.sizing.first_barrier);
  for (unsigned board = 0; board <= team_.last_board; ++board) {
    for (auto& parity : control->board(board).headers) {
      for (auto& header : parity)
        std::ranges::fill(header, Packet{Word{stamp} << 32, Word{stamp} << 32});
    }
  }
  MemoryDriver& memory = *manager_->driver().memory;
  const auto bytes = std::as_bytes(std::span(control.get(), 1));
  memory.write(team_.shared, bytes);
  if (own_control_) memory.write(team_.own, bytes);
  memory.fill(Team::packets(team_.shared), stamp, team_.staging_offset() - Team::packets_offset);
  fifo_layout_->clear(memory, fifos_, team_, fifo_offset(),
                      links_ ? &links_->fifo_rings() : nullptr);

  std::vector controls{workspaces_[team_.rank]};
  if (own_control_) controls.push_back(own_control_);
  health_->attach(std::move(controls), links_ ? links_->port() : nullptr);
}

std::shared_ptr<CommunicatorCore> make_communicator(const std::shared_ptr<ManagerCore>& manager,
                                                    const CommunicatorOptions& options,
                                                    const Sizing& sizing) {
  const auto setup = manager->begin_setup();
  auto core = make_fork_safe<CommunicatorCore>(manager, Roster(manager->nodes()), manager->group(),
                                               options, sizing);
  manager->add_scratch_owner(core);
  return core;
}

}  // namespace ub::detail
