// A manager gives its memory back and takes it again, and its addresses stay.

#include "manager/manager_core.hpp"

namespace ub::detail {

void ManagerCore::suspend(Contents contents) {
  const auto setup = begin_setup();
  if (is_asleep_) return;
  Pause pause(*this, scratch_owners());
  pause.drain(group_);
  try {
    group_.agree("saving its regions", [&] {
      if (contents != Contents::keep && contents != Contents::discard)
        fail(ErrorCode::invalid_argument, "{} is not a Contents", static_cast<int>(contents));
      heap_->set_asleep(true);
      if (contents == Contents::keep) saved_regions_ = {*heap_, *driver_.backing};
    });
  } catch (...) {
    saved_regions_ = {};
    heap_->set_asleep(false);
    throw;
  }
  // Memory is free only once every peer has let go of it too.
  group_.agree("giving its memory back", [&] { vacate(pause, Whose::all); });
  log().info("suspended");
}

void ManagerCore::resume() {
  const auto setup = begin_setup();
  if (!is_asleep_) return;
  if (!wiring_->is_linked())
    fail(ErrorCode::invalid_state, "a recovery has failed, so only recover can wake this manager");
  Pause pause(*this, scratch_owners());
  pause.agree_on_owners(group_);
  try {
    wake(pause, false);
  } catch (...) {
    vacate(pause, Whose::all);
    throw;
  }
  log().info("resumed");
}

void ManagerCore::vacate(Pause& pause, Whose whose) {
  if (whose == Whose::all) {
    is_asleep_ = true;
    heap_->set_asleep(true);
  }
  if (registry_) {
    close_offers();  // First, since an offer that is under way would mark its memory as mapped.
    registry_->forget_peers();
    peer_allocations_->close_all();
  }
  for (const Segment& segment : segments_) wiring_->vacate_segment(segment.memory, whose);
  pause.vacate(whose);
}

void ManagerCore::commit_heap() {
  for (const Segment& segment : segments_)
    driver_.backing->commit(*segment.memory[nodes().local_index_of(rank())]);
  saved_regions_.restore(*driver_.backing);
}

void ManagerCore::wake(Pause& pause, bool is_recovery) {
  const auto encoded = group_.gather_bytes("taking its memory back", [&] {
    if (is_asleep_) commit_heap();
    pause.commit();
    open_offers();
    std::vector<std::size_t> own;
    own.reserve(segments_.size());
    for (const Segment& segment : segments_) own.push_back(segment.capacities[rank()]);
    return encode_records(own);
  });
  // A newcomer's may differ. Kernels find a peer's heap through the table, so it can move.
  for (const int peer : nodes().near()) {
    const auto capacities = decode_records<std::size_t>(encoded[peer]);
    for (std::size_t number = 0; Segment& segment : segments_) {
      const std::size_t capacity = capacities.at(number++);
      if (std::exchange(segment.capacities[peer], capacity) != capacity)
        segment.memory[nodes().local_index_of(peer)].reset();
    }
  }
  for (std::size_t number = 0; Segment& segment : segments_) {
    wiring_->remap_segment(segment.memory);
    group_.agree("recording the segment", [&] { record_segment(number, segment); });
    ++number;
  }
  pause.connect(group_, is_recovery);
  if (registry_) renew_registrations(*this);

  saved_regions_ = {};
  heap_->set_asleep(false);
  is_asleep_ = is_alone_ = false;
  pause.admit_calls();
  std::erase_if(shares_, [](const auto& share) { return !share->is_shared(); });
}

}  // namespace ub::detail
