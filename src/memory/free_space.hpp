#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <tuple>

namespace ub::detail {

/// The free extents of a heap. Each belongs to an owner, who alone may reuse it at once, and merges
/// with neighbours of the same owner and segment. Not thread-safe.
class FreeSpace {
 public:
  using Owner = std::uint64_t;
  static constexpr Owner anyone = 0;

  struct Extent {
    std::uintptr_t address = 0;
    std::size_t size = 0;
    int segment = 0;
  };

  void add(Extent extent, Owner owner);

  /// The best fit among one owner's extents, in logarithmic time.
  std::optional<Extent> take(std::size_t size, std::size_t alignment, Owner owner);

  /// The first fit in any run of neighbours, whoever owns them, in linear time. `claim` is called
  /// with the owner of each piece, and nothing is taken if it throws.
  std::optional<Extent> take_from_all(std::size_t size, std::size_t alignment,
                                      const std::function<void(Owner)>& claim);

  /// Gives an owner's extents to anyone.
  void disown(Owner owner);

  [[nodiscard]] std::size_t total() const { return total_; }
  /// The longest run of neighbours.
  [[nodiscard]] std::size_t largest() const;

 private:
  struct Entry {
    Extent extent;
    Owner owner;
  };
  using Entries = std::map<std::uintptr_t, Entry>;

  void insert(const Entry& entry);
  Entry remove(Entries::const_iterator entry);
  /// Takes out a range that is free throughout.
  void carve(std::uintptr_t address, std::size_t size);
  /// Calls `visit` with each run of neighbours until it returns true.
  void for_each_run(const std::function<bool(const Extent&)>& visit) const;

  Entries by_address_;
  std::set<std::tuple<Owner, std::size_t, std::uintptr_t>> by_size_;
  std::size_t total_ = 0;
};

}  // namespace ub::detail
