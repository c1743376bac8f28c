#include "manager/pause.hpp"

#include <algorithm>

#include "manager/manager_core.hpp"

namespace ub::detail {

using Outline = ScratchOwner::Outline;

void Pause::interrupt(std::string_view reason) const {
  for (const auto& owner : owners_) owner->interrupt(reason);
}

void Pause::hold_calls() {
  while (holds_.size() < owners_.size()) holds_.push_back(owners_[holds_.size()]->hold_calls());
  manager_.driver().backing->await_device();
  // Vacating must not need memory: it could not be undone halfway.
  if (!stub_) stub_ = manager_.driver().backing->reserve(1);
}

std::vector<Pause::JointOwner> Pause::gather_owners(Group& group, std::string_view step,
                                                    const std::function<void()>& first) {
  RankSet members;
  for (int rank = 0; rank < group.size(); ++rank) members.add(group.world_rank(rank));
  exit_.emplace(manager_.group_id(), members, group.timeout());
  const auto lists = group.gather_bytes(step, [&] {
    first();
    std::vector<Outline> outlines;
    outlines.reserve(owners_.size());
    for (const auto& owner : owners_) outlines.push_back(owner->outline());
    return encode_records(outlines);
  });
  std::vector<JointOwner> all;
  for (int rank = 0; rank < group.size(); ++rank) {
    for (std::size_t place = 0; const Outline& one : decode_records<Outline>(lists[rank])) {
      auto owner =
          std::ranges::find(all, one.id, [](const JointOwner& old) { return old.outline.id; });
      if (owner == all.end())
        owner = all.insert(owner, {{one.id, one.shape, one.members}, {}, {}, nullptr});
      Outline& joint = owner->outline;
      if (one.shape != joint.shape) {
        throw Error(ErrorCode::mismatch,
                    fmt::format("ranks {} and {} have made a communicator with different options",
                                owner->holders.lowest(), rank),
                    rank);
      }
      joint.needs_every_member |= one.needs_every_member;
      joint.next_call = std::max(joint.next_call, one.next_call);
      if (one.open_requests != 0) owner->with_open_requests.add(group.world_rank(rank));
      joint.chunks_sent += one.chunks_sent;
      joint.chunks_received += one.chunks_received;
      owner->holders.add(group.world_rank(rank));
      if (rank == group.rank()) owner->own = owners_[place++].get();
    }
  }
  return all;
}

void Pause::drain(Group& group) {
  group.agree("suspending", [&] {
    manager_.check_usable();
    manager_.wiring().check_can_rewire();
    if (manager_.is_alone()) fail(ErrorCode::invalid_state, "it has not joined its group yet");
  });
  const auto all = gather_owners(group, "waiting for its calls", [&] {
    hold_calls();
    manager_.failure()->check();
  });
  for (const JointOwner& owner : all) {
    if (!owner.with_open_requests.is_empty()) {
      fail(ErrorCode::invalid_state,
           "nothing was suspended, since rank {} has a request that it has not waited for",
           owner.with_open_requests.lowest());
    }
    if (owner.outline.chunks_sent != owner.outline.chunks_received && owner.lacking().is_empty()) {
      fail(ErrorCode::invalid_state,
           "nothing was suspended, since a message has been sent and not yet received");
    }
  }
}

void Pause::vacate(Whose whose) const {
  for (const auto& owner : owners_) owner->vacate(whose);
}

void Pause::agree_on_owners(Group& group, const RankSet& newcomers) {
  joint_owners_ = gather_owners(group, "listing its communicators", [&] {
    hold_calls();
    manager_.failure()->check();
  });
  for (const JointOwner& owner : joint_owners_) {
    const RankSet lacking = owner.lacking();
    if (!owner.outline.needs_every_member || lacking.is_empty() ||
        !lacking.without(newcomers).is_empty())
      continue;
    throw Error(
        ErrorCode::mismatch,
        fmt::format("rank {} has not made a communicator that rank {} shares with it; a "
                    "newcomer makes them all before it joins, from a blueprint that has them",
                    lacking.lowest(), owner.holders.lowest()),
        lacking.lowest());
  }
}

void Pause::commit() const {
  for (const JointOwner& owner : joint_owners_) {
    if (owner.own != nullptr && owner.lacking().is_empty()) owner.own->commit();
  }
}

void Pause::connect(Group& group, bool is_recovery) const {
  for (const JointOwner& owner : joint_owners_) {
    if (!owner.lacking().is_empty()) continue;
    // All ranks hear of an error among the members, and if they can, from the one that it names.
    std::optional<Error> error;
    const auto have_failed = group.gather("connecting a communicator", [&] {
      if (owner.own == nullptr) return 0;
      Group members = manager_.group_of(owner.own->roster());
      try {
        owner.own->connect(members, {owner.outline.next_call, is_recovery});
        return 0;
      } catch (const Error& met) {
        if (met.rank() == members.rank()) throw;
        error = met;
        return 1;
      }
    });
    if (std::ranges::max(have_failed) == 0) continue;
    group.agree("connecting a communicator", [&] {
      if (error) throw Error(*error);
    });
  }
}

void Pause::admit_calls() const {
  for (const JointOwner& owner : joint_owners_) {
    if (owner.own == nullptr) continue;
    if (owner.lacking().is_empty()) {
      owner.own->admit_calls();
    } else {
      owner.own->retire(owner.lacking().lowest());
      manager_.remove_scratch_owner(*owner.own);
    }
  }
}

}  // namespace ub::detail
