#include "memory/ordered_space.hpp"

#include <algorithm>
#include <set>

namespace ub::detail {

void OrderedSpace::add(const Extent& extent, const std::vector<Mark>& marks) {
  Owner owner = FreeSpace::anyone;
  if (!marks.empty()) {
    owner = marks.size() == 1 ? owner_for_stream(marks[0].stream) : last_single_ += 2;
    std::vector<Mark>& latest = pending_[owner];
    if (latest.empty() || !latest[0].event->covers(*marks[0].event)) latest = marks;
  }
  extents_.add(extent, owner);
  if (pending_.size() > collect_at_) collect();
}

void OrderedSpace::collect() {
  std::erase_if(pending_, [this](const auto& entry) {
    const bool is_idle =
        std::ranges::all_of(entry.second, [](const Mark& mark) { return mark.event->done(); });
    if (is_idle) extents_.disown(entry.first);
    return is_idle;
  });
  collect_at_ = 2 * pending_.size() + 64;  // Bounds the events held, at a constant cost a drop.
}

std::optional<OrderedSpace::Extent> OrderedSpace::take(std::size_t size, std::size_t alignment,
                                                       Stream stream, StreamState state) {
  const bool is_eager = state.mode == StreamState::Mode::eager;
  const Owner own = owner_for_stream(state.id);
  if (is_eager) {
    if (const auto found = extents_.take(size, alignment, own)) return found;
  }
  if (const auto found = extents_.take(size, alignment, FreeSpace::anyone)) return found;
  collect();
  if (const auto found = extents_.take(size, alignment, FreeSpace::anyone)) return found;
  if (!is_eager && has_pending()) return std::nullopt;

  std::set<Owner> awaited{FreeSpace::anyone, own};
  return extents_.take_from_all(size, alignment, [&](Owner owner) {
    if (!awaited.insert(owner).second) return;
    for (const Mark& mark : pending_.at(owner)) streams_->wait(stream, *mark.event);
  });
}

std::vector<EventPointer> OrderedSpace::pending_events() const {
  std::vector<EventPointer> events;
  for (const auto& [owner, marks] : pending_) {
    for (const Mark& mark : marks) events.push_back(mark.event);
  }
  return events;
}

}  // namespace ub::detail
