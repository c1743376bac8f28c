#include "memory/free_space.hpp"

#include <algorithm>
#include <iterator>

#include "base/arithmetic.hpp"

namespace ub::detail {
namespace {

using Extent = FreeSpace::Extent;

bool touches(const Extent& low, const Extent& high) {
  return low.segment == high.segment && low.end() == high.address;
}

std::optional<Extent> fit(const Extent& extent, std::size_t size, std::size_t alignment,
                          FreeSpace::End end) {
  if (extent.size < size) return std::nullopt;
  const std::uintptr_t address = end == FreeSpace::End::low
                                     ? round_up(extent.address, alignment)
                                     : (extent.end() - size) / alignment * alignment;
  if (address < extent.address || address + size > extent.end()) return std::nullopt;
  return Extent{address, size, extent.segment};
}

}  // namespace

void FreeSpace::insert(const Extent& extent, Owner owner) {
  const auto bin = bins_.try_emplace({owner, extent.size}, nullptr).first;
  Entry& entry = by_start_[extent.address] = {extent, owner, bin, nullptr, bin->second};
  if (entry.next != nullptr) entry.next->previous = &entry;
  bin->second = &entry;
  by_end_[extent.end()] = &entry;
  total_ += extent.size;
}

FreeSpace::Entry FreeSpace::remove(const Entry& entry) {
  const Entry removed = entry;
  if (removed.next != nullptr) removed.next->previous = removed.previous;
  (removed.previous != nullptr ? removed.previous->next : removed.bin->second) = removed.next;
  if (removed.bin->second == nullptr) bins_.erase(removed.bin);
  by_end_.erase(removed.extent.end());
  by_start_.erase(removed.extent.address);
  total_ -= removed.extent.size;
  return removed;
}

void FreeSpace::add(Extent extent, Owner owner) {
  if (extent.size == 0) return;
  const auto merges = [&](const Entry& other) {
    return other.owner == owner && other.extent.segment == extent.segment;
  };
  if (const auto below = by_end_.find(extent.address);
      below != by_end_.end() && merges(*below->second)) {
    const Extent joined = remove(*below->second).extent;
    extent = {joined.address, joined.size + extent.size, extent.segment};
  }
  if (const auto above = by_start_.find(extent.end());
      above != by_start_.end() && merges(above->second)) {
    extent.size += remove(above->second).extent.size;
  }
  insert(extent, owner);
}

void FreeSpace::carve(const Entry& entry, const Extent& range) {
  const Entry removed = remove(entry);
  const Extent& whole = removed.extent;
  if (whole.address < range.address) {
    insert({whole.address, range.address - whole.address, whole.segment}, removed.owner);
  }
  if (whole.end() > range.end()) {
    insert({range.end(), whole.end() - range.end(), whole.segment}, removed.owner);
  }
}

std::optional<Extent> FreeSpace::take(std::size_t size, std::size_t alignment, Owner owner) {
  // The smallest extent may be badly aligned. One with room for any padding is sure to do.
  for (const std::size_t wanted : {size, size + alignment - 1}) {
    const auto bin = bins_.lower_bound({owner, wanted});
    if (bin == bins_.end() || bin->first.first != owner) break;
    if (const auto found = fit(bin->second->extent, size, alignment, end_)) {
      carve(*bin->second, *found);
      return found;
    }
  }
  return std::nullopt;
}

std::vector<Extent> FreeSpace::runs(const OwnerTest& accept) const {
  std::vector<Extent> pieces;
  for (const auto& [start, entry] : by_start_) {
    if (accept(entry.owner)) pieces.push_back(entry.extent);
  }
  std::ranges::sort(pieces, {}, &Extent::address);
  std::vector<Extent> joined;
  for (const Extent& piece : pieces) {
    if (!joined.empty() && touches(joined.back(), piece)) {
      joined.back().size += piece.size;
    } else {
      joined.push_back(piece);
    }
  }
  return joined;
}

std::optional<Extent> FreeSpace::take_from_runs(std::size_t size, std::size_t alignment,
                                                const OwnerTest& accept,
                                                const std::function<void(Owner)>& claim) {
  if (size > total_) return std::nullopt;
  for (const Extent& run : runs(accept)) {
    const auto found = fit(run, size, alignment, end_);
    if (!found) continue;
    std::vector<const Entry*> pieces;
    for (std::uintptr_t at = run.address; at < found->end();) {
      const Entry& entry = by_start_.at(at);
      at = entry.extent.end();
      if (at <= found->address) continue;
      claim(entry.owner);
      pieces.push_back(&entry);
    }
    for (const Entry* piece : pieces) carve(*piece, *found);
    return found;
  }
  return std::nullopt;
}

std::optional<Extent> FreeSpace::take_farthest(std::size_t size, std::size_t alignment) {
  // Alignment can rule out the largest and not a smaller one.
  for (auto bin = std::make_reverse_iterator(bins_.lower_bound({anyone + 1, 0}));
       bin != bins_.rend() && bin->first.second >= size; ++bin) {
    for (const Entry* entry = bin->second; entry != nullptr; entry = entry->next) {
      if (const auto found = fit(entry->extent, size, alignment, End::high)) {
        carve(*entry, *found);
        return found;
      }
    }
  }
  return std::nullopt;
}

bool FreeSpace::take_exactly(const Extent& extent) {
  const auto found = by_end_.find(extent.end());
  if (found == by_end_.end()) return false;
  const Entry& holder = *found->second;
  const bool is_there = holder.owner == anyone && holder.extent.segment == extent.segment &&
                        holder.extent.size >= extent.size;
  if (is_there) carve(holder, extent);
  return is_there;
}

void FreeSpace::drain(const std::function<void(const Extent&, Owner)>& visit) {
  while (!bins_.empty()) {
    const Entry entry = remove(*bins_.begin()->second);
    visit(entry.extent, entry.owner);
  }
}

void FreeSpace::disown(Owner owner) {
  for (;;) {
    const auto bin = bins_.lower_bound({owner, 0});
    if (bin == bins_.end() || bin->first.first != owner) return;
    add(remove(*bin->second).extent, anyone);
  }
}

std::size_t FreeSpace::largest() const {
  std::size_t largest = 0;
  for (const Extent& run : runs([](Owner /*owner*/) { return true; })) {
    largest = std::max(largest, run.size);
  }
  return largest;
}

}  // namespace ub::detail
