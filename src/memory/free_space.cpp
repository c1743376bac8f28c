#include "memory/free_space.hpp"

#include <algorithm>
#include <iterator>

#include "base/arithmetic.hpp"

namespace ub::detail {
namespace {

using Extent = FreeSpace::Extent;

bool touches(const Extent& low, const Extent& high) {
  return low.segment == high.segment && low.address + low.size == high.address;
}

std::optional<Extent> fit(const Extent& extent, std::size_t size, std::size_t alignment) {
  const std::uintptr_t address = round_up(extent.address, alignment);
  if (address + size > extent.address + extent.size) return std::nullopt;
  return Extent{address, size, extent.segment};
}

}  // namespace

void FreeSpace::insert(const Entry& entry) {
  if (entry.extent.size == 0) return;
  by_address_.emplace(entry.extent.address, entry);
  by_size_.emplace(entry.owner, entry.extent.size, entry.extent.address);
  total_ += entry.extent.size;
}

FreeSpace::Entry FreeSpace::remove(Entries::const_iterator entry) {
  const Entry removed = entry->second;
  by_size_.erase({removed.owner, removed.extent.size, removed.extent.address});
  by_address_.erase(entry);
  total_ -= removed.extent.size;
  return removed;
}

void FreeSpace::add(Extent extent, Owner owner) {
  const auto above = by_address_.lower_bound(extent.address);
  if (above != by_address_.begin()) {
    const auto below = std::prev(above);
    if (below->second.owner == owner && touches(below->second.extent, extent)) {
      extent.address = below->first;
      extent.size += remove(below).extent.size;
    }
  }
  if (above != by_address_.end() && above->second.owner == owner &&
      touches(extent, above->second.extent)) {
    extent.size += remove(above).extent.size;
  }
  insert({extent, owner});
}

void FreeSpace::carve(std::uintptr_t address, std::size_t size) {
  const std::uintptr_t end = address + size;
  while (address < end) {
    const auto [extent, owner] = remove(std::prev(by_address_.upper_bound(address)));
    insert({{extent.address, address - extent.address, extent.segment}, owner});
    address = extent.address + extent.size;
    if (address > end) insert({{end, address - end, extent.segment}, owner});
  }
}

std::optional<Extent> FreeSpace::take(std::size_t size, std::size_t alignment, Owner owner) {
  // The smallest extent may be badly aligned. One with room for any padding is sure to do.
  for (const std::size_t wanted : {size, size + alignment - 1}) {
    const auto candidate = by_size_.lower_bound({owner, wanted, 0});
    if (candidate == by_size_.end() || std::get<0>(*candidate) != owner) break;
    if (const auto found = fit(by_address_.at(std::get<2>(*candidate)).extent, size, alignment)) {
      carve(found->address, size);
      return found;
    }
  }
  return std::nullopt;
}

void FreeSpace::for_each_run(const std::function<bool(const Extent&)>& visit) const {
  for (auto entry = by_address_.begin(); entry != by_address_.end();) {
    Extent run = entry->second.extent;
    while (++entry != by_address_.end() && touches(run, entry->second.extent)) {
      run.size += entry->second.extent.size;
    }
    if (visit(run)) return;
  }
}

std::optional<Extent> FreeSpace::take_from_all(std::size_t size, std::size_t alignment,
                                               const std::function<void(Owner)>& claim) {
  std::optional<Extent> found;
  for_each_run([&](const Extent& run) {
    found = fit(run, size, alignment);
    return found.has_value();
  });
  if (!found) return std::nullopt;
  for (auto entry = std::prev(by_address_.upper_bound(found->address));
       entry != by_address_.end() && entry->first < found->address + size; ++entry) {
    claim(entry->second.owner);
  }
  carve(found->address, size);
  return found;
}

void FreeSpace::disown(Owner owner) {
  for (;;) {
    const auto next = by_size_.lower_bound({owner, 0, 0});
    if (next == by_size_.end() || std::get<0>(*next) != owner) return;
    add(remove(by_address_.find(std::get<2>(*next))).extent, anyone);
  }
}

std::size_t FreeSpace::largest() const {
  std::size_t largest = 0;
  for_each_run([&](const Extent& run) {
    largest = std::max(largest, run.size);
    return false;
  });
  return largest;
}

}  // namespace ub::detail
