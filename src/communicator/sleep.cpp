// How a communicator loses its scratch memory and gets new one, at the same addresses.

#include <algorithm>
#include <array>

#include "base/hash.hpp"
#include "communicator/communicator_core.hpp"
#include "communicator/sub_group.hpp"
#include "protocol/wait_hook.hpp"

namespace ub::detail {

void CommunicatorCore::suspend() {
  const auto setup = manager_->begin_setup();
  if (!has_scratch_ && !manager_->is_alone()) return;
  Pause pause(*manager_, {shared_from_this()});
  among_members(*manager_, roster_, [&](Group& group) {
    pause.drain(group);
    group.agree("giving its scratch back", [&] { vacate(Whose::all); });
  });
}

void CommunicatorCore::resume() {
  const auto setup = manager_->begin_setup();
  if (has_scratch_ || manager_->is_alone()) return;
  manager_->check_usable();
  if (lacking_rank_ >= 0) fail_as_ended();
  Pause pause(*manager_, {shared_from_this()});
  among_members(*manager_, roster_, [&](Group& group) {
    pause.agree_on_owners(group);
    try {
      group.agree("taking its scratch back", [&] { pause.commit(); });
      pause.connect(group, false);
    } catch (...) {
      vacate(Whose::all);
      throw;
    }
  });
  pause.admit_calls();
}

void CommunicatorCore::fail_asleep(std::string_view what) {
  fail(ErrorCode::invalid_state, "{} while the communicator is asleep; call resume first", what);
}

void CommunicatorCore::fail_as_ended() const {
  throw Error(ErrorCode::peer_lost,
              fmt::format("this communicator has ended, since {} no longer had it when the manager "
                          "resumed or recovered",
                          roster_.name_of(lacking_rank_)),
              lacking_rank_, roster_.group_rank_of(lacking_rank_));
}

std::optional<Blueprint::Communicator> CommunicatorCore::blueprint() const {
  if (is_closed_) return std::nullopt;
  Blueprint::Communicator blueprint{id_,
                                    planner_.max_blocks,
                                    tuning_section_,
                                    roster_.is_sub_group() ? 1 : 0,
                                    nodes().world_size(),
                                    {}};
  std::ranges::copy(roster_.members(), blueprint.members.begin());
  return blueprint;
}

std::unique_lock<std::mutex> CommunicatorCore::hold_calls() {
  WaitHook::check_not_inside();
  return std::unique_lock(call_mutex_);
}

void CommunicatorCore::save_progress() {
  if (!has_scratch_) return;
  std::array<WordAccess, 2> words{
      {{&team_.own->entry[entry::counter]}, {&team_.own->entry[entry::refusals]}}};
  manager_->driver().memory->load_words(words);
  progress_.next_call = words[0].value >> sequence_shift;
  progress_.refusals = words[1].value;
}

ScratchOwner::Outline CommunicatorCore::outline() {
  save_progress();
  const std::array shape{planner_.max_blocks, static_cast<int>(planner_.preference),
                         tuning_section_};
  Outline outline{.id = id_,
                  .shape = stable_hash(std::as_bytes(std::span(shape))),
                  .members = roster_.member_set(),
                  .needs_every_member = !is_closed_,
                  .next_call = progress_.next_call};
  if (!has_scratch_) return outline;
  outline.open_requests = transfers_.count_eager();
  std::vector<FifoEnd> ends(std::size_t{2} * fifos_.blocks * nodes().world_size());
  manager_->driver().backing->copy(ends.data(), fifos_.for_transfers.ends,
                                   ends.size() * sizeof(FifoEnd));
  for (int end = 0; end < std::ssize(ends); ++end)
    (is_sending(end) ? outline.chunks_sent : outline.chunks_received) += ends[end].count;
  return outline;
}

void CommunicatorCore::vacate(Whose whose) {
  save_progress();
  has_scratch_ = false;
  health_->detach();
  if (links_) links_->vacate();
  manager_->wiring().vacate_scratch(roster_, workspaces_, whose);
  mark_scratch_as_gone();
  count_overhead(false);
}

// The stub may be that of other communicators too, and then they write the same.
void CommunicatorCore::mark_scratch_as_gone() {
  std::array<WordAccess, 2> words{
      {{&team_.own->error, manager_->is_alone() ? Board::alone : Board::asleep},
       {&team_.own->published, 1}}};
  manager_->driver().memory->store_words(words);
}

void CommunicatorCore::commit() {
  manager_->wiring().commit_scratch(*workspaces_[team_.rank]);
  if (links_) links_->commit();
}

void CommunicatorCore::connect(Group& group, const Restart& restart) {
  manager_->wiring().remap_scratch(group, nodes(), workspaces_);
  if (links_) links_->connect(group);
  group.agree("clearing its flags", [&] {
    progress_.next_call = restart.next_call;
    if (restart.is_recovery) {
      progress_ = {.next_call = restart.next_call, .first_since_recovery = restart.next_call};
      transfers_.end_eager();
      health_->rejoin(*manager_);
    }
    clear_workspace();
  });
}

void CommunicatorCore::retire(int world_rank) {
  lacking_rank_ = world_rank;
  mark_scratch_as_gone();  // A newcomer is no longer alone, so a replay is an error from now on.
}

void CommunicatorCore::admit_calls() {
  has_scratch_ = true;
  count_overhead(true);
}

}  // namespace ub::detail
