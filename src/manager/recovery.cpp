// The survivors of a failure, and a newcomer for each lost rank, form their group again.
//
// A rank that was only stalled still has the old memory mapped, and no mapping can be revoked. So
// every rank moves its heap and its scratch to new backing, as after a sleep.

#include <algorithm>

#include "base/fixed_text.hpp"
#include "base/identity.hpp"
#include "manager/manager_core.hpp"

namespace ub::detail {
namespace {

/// What each rank says of itself first.
struct Arrival {
  std::uint64_t group_id;
  std::uint64_t manager_id;
  std::uint64_t process;
  std::uint64_t tuning_table;
  std::uint64_t segments;
  FixedText<max_node_id_length> node;
  FixedText<48> gpu;
  bool is_newcomer;
};

void check_same_group(const std::vector<Arrival>& all) {
  for (int rank = 1; rank < std::ssize(all); ++rank) {
    if (all[rank].group_id == all[0].group_id) continue;
    throw Error(
        ErrorCode::mismatch,
        fmt::format("the managers or blueprints of ranks 0 and {} are of different groups", rank),
        rank);
  }
  check_alike("number of the heap's segments", all, &Arrival::segments);
  check_alike("checksum of the tuning table", all, &Arrival::tuning_table);
}

/// Throws unless the graphs of this rank can run beside a newcomer.
void check_place_of(int newcomer, const std::vector<Arrival>& all, const ManagerCore& manager) {
  const Arrival& own = all[manager.rank()];
  const Arrival& theirs = all[newcomer];
  // The ranks of one process use the same addresses, so the old rank would reach the new memory.
  if (manager.wiring().shares_process_with(newcomer) || theirs.process == own.process) {
    fail(ErrorCode::unsupported,
         "rank {} shares or shared a process with rank {}, and so cannot be replaced", newcomer,
         manager.rank());
  }
  if (manager.nodes().is_near(newcomer) && theirs.node != own.node) {
    fail(ErrorCode::unsupported, "rank {} has to be on node {}, as before, and is on {}", newcomer,
         own.node.str(), theirs.node.str());
  }
}

}  // namespace

ManagerCore::ManagerCore(Blueprint blueprint, const ManagerOptions& options, const Machine& machine)
    : group_(callback_bootstrap(blueprint.manager.rank, blueprint.manager.world_size,
                                [](auto... /*unused*/) {}),
             setup_timeout(options)),
      group_id_(blueprint.manager.group_id),
      manager_ids_(blueprint.manager.world_size),
      is_alone_(true),
      blueprint_(std::move(blueprint)) {
  const Blueprint::Manager& old = blueprint_.manager;
  manager_ids_[rank()] = random_word();
  group_.go_alone();
  read_settings(options);
  settings_.backend = old.backend;
  if (settings_.device.kind == DeviceChoice::Kind::local_rank && old.backend == Backend::cuda) {
    settings_.device.kind = DeviceChoice::Kind::ordinal;
    settings_.device.ordinal = old.ordinal;
  }
  placement_ = place_rank(group_, settings_, Log(LogLevel::off, rank()), machine.survey);
  placement_.nodes =
      Nodes(std::vector<int>(old.nodes.begin(), old.nodes.begin() + old.world_size), rank());
  placement_.sharers = old.sharers;
  placement_.sharer_index = 0;
  placement_.shares_within_process = false;

  open_device(machine);
  wiring_ =
      std::make_unique<Wiring>(group_, placement_, driver_, old.mapping == Mapping::pinned, log());
  reserve(settings_.heap_size);
  listen();
  make_registry();
  log().info(describe());
}

Blueprint ManagerCore::blueprint() const {
  wiring_->check_can_rewire();
  Blueprint blueprint{{group_id_,
                       rank(),
                       world_size(),
                       placement_.backend,
                       is_pinned() ? Mapping::pinned : Mapping::ipc,
                       placement_.ordinal,
                       placement_.sharers,
                       {}}};
  for (int one = 0; one < world_size(); ++one)
    blueprint.manager.nodes[one] = static_cast<std::uint8_t>(nodes().node_of(one));
  for (const auto& owner : scratch_owners()) {
    if (const auto communicator = owner->blueprint())
      blueprint.communicators.push_back(*communicator);
  }
  return blueprint;
}

Blueprint::Communicator ManagerCore::next_in_blueprint(
    const std::function<bool(const Blueprint::Communicator&)>& wanted) const {
  const auto made = blueprint().communicators;
  std::optional<Blueprint::Communicator> next;
  for (const Blueprint::Communicator& one : blueprint_.communicators) {
    if (!wanted(one)) continue;
    const bool is_made = std::ranges::count(made, one.id, &Blueprint::Communicator::id) != 0;
    if (!is_made && !next) next = one;
    // Only their order tells such communicators apart, so these two would swap their peers.
    if (is_made && next) {
      fail(ErrorCode::invalid_state,
           "a communicator that is now gone has moved later ones out of their places in the "
           "blueprint; a newcomer must drop a temporary one before it makes the next");
    }
  }
  if (next) return *next;
  fail(ErrorCode::invalid_argument,
       "the blueprint has no further such communicator; take a rank's blueprint after it has made "
       "them all, and let a newcomer make no others");
}

void ManagerCore::recover(const Bootstrap& bootstrap,
                          std::optional<std::chrono::milliseconds> timeout) {
  const auto setup = begin_setup();
  wiring_->check_can_rewire();
  if (!bootstrap.all_gather())
    fail(ErrorCode::invalid_argument, "the bootstrap has been moved from");
  if (bootstrap.rank() != rank() || bootstrap.world_size() != world_size()) {
    fail(ErrorCode::invalid_argument, "this is rank {} of {}, and the bootstrap has rank {} of {}",
         rank(), world_size(), bootstrap.rank(), bootstrap.world_size());
  }
  const auto usual_timeout = group_.timeout();
  group_.set_timeout(override_settings(settings_, {.timeout = timeout}).timeout);
  Pause pause(*this, scratch_owners());
  std::vector<std::uint64_t> arrived;
  try {
    group_.restart(bootstrap);
    const RankSet newcomers = meet_again(pause, arrived);
    group_.set_timeout(usual_timeout);
    wiring_->link_again();
    std::shared_ptr<Attendance> roll_call;
    group_.agree("listening for its peers", [&] {
      failure_->clear();
      roll_call = listen();
    });
    group_.take_attendance(std::move(roll_call));
    pause.agree_on_owners(group_, newcomers);
    group_.agree("moving its heap", [&] {
      if (is_asleep_) return;
      heap_->set_asleep(true);
      saved_regions_ = {*heap_, *driver_.backing};
      vacate(pause, Whose::all);
      commit_heap();
      is_asleep_ = false;  // The regions are there again, even if a later step fails.
    });
    wake(pause, true);
  } catch (const Error& error) {
    group_.set_timeout(usual_timeout);
    if (!is_asleep_) {
      saved_regions_ = {};
      heap_->set_asleep(false);
    }
    group_.break_off(error);
    if (is_alone_) group_.go_alone();
    try {
      leave_group(pause, error);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the GPU has failed, as `error` says.
    }
    throw;
  }
  for (int one = 0; one < world_size(); ++one) {
    if (arrived[one] != manager_ids_[one]) replaced_ids_.insert(manager_ids_[one]);
  }
  manager_ids_ = std::move(arrived);
  log().info("recovered");
}

void ManagerCore::refuse_replaced_ranks(const std::vector<std::uint64_t>& arrived) {
  const auto found = group_.gather("looking for ranks that were replaced", [&] {
    const auto is_replaced = [&](std::uint64_t id) { return replaced_ids_.contains(id); };
    return static_cast<int>(std::ranges::find_if(arrived, is_replaced) - arrived.begin());
  });
  const int stale = std::ranges::min(found);
  if (stale == world_size()) return;
  // The others can try again, and that process must not.
  throw Error(stale == rank() ? ErrorCode::invalid_state : ErrorCode::peer_lost,
              fmt::format("rank {} is a process that an earlier recovery has replaced", stale),
              stale);
}

RankSet ManagerCore::meet_again(Pause& pause, std::vector<std::uint64_t>& arrived) {
  const auto all = group_.gather("leaving its old group", [&] {
    leave_group(pause,
                {ErrorCode::aborted, fmt::format("rank {} has begun to recover", rank()), rank()});
    return Arrival{group_id_,
                   manager_ids_[rank()],
                   process_identity(),
                   tuning_table_.checksum(),
                   segments_.size(),
                   decltype(Arrival::node)(placement_.node),
                   decltype(Arrival::gpu)(placement_.gpu.uuid),
                   is_alone_};
  });
  check_same_group(all);
  RankSet newcomers;
  for (int one = 0; one < world_size(); ++one) {
    if (all[one].is_newcomer) newcomers.add(one);
    arrived.push_back(all[one].manager_id);
  }
  refuse_replaced_ranks(arrived);
  group_.agree("checking where the newcomers are", [&] {
    for (int one = 0; one < world_size(); ++one) {
      if (one != rank() && newcomers.has(one)) check_place_of(one, all, *this);
    }
    const auto sharers = std::ranges::count(all, all[rank()].gpu, &Arrival::gpu);
    if (placement_.backend == Backend::cuda && sharers > placement_.sharers) {
      fail(ErrorCode::unsupported, "{} ranks now share GPU {}, and its graphs leave room for {}",
           sharers, placement_.gpu.uuid, placement_.sharers);
    }
  });
  return newcomers;
}

// It needs no peer. So a lost rank's memory is free while its replacement is still starting.
void ManagerCore::leave_group(Pause& pause, const Error& why) {
  if (!is_alone_) {
    pause.interrupt("it has begun to recover");
    failure_->note(why);
  }
  pause.hold_calls();
  vacate(pause, is_asleep_ ? Whose::all : Whose::peers);
  wiring_->unlink();
  if (is_alone_) failure_->clear();
}

}  // namespace ub::detail
