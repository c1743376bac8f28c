#pragma once

#include <numeric>
#include <optional>
#include <span>
#include <string_view>

#include <userbuffers/communicator.hpp>

#include "protocol/call.hpp"

namespace ub::detail {

/// What a rank's input or output holds of the message.
enum class Holds {
  whole,
  part,           ///< The rank's own. The parts follow each other in rank order.
  whole_at_root,  ///< The other ranks have no such buffer.
  per_peer,       ///< A part for each rank, or from each.
};

/// What the caller gives as the size.
enum class Size {
  count,
  counts,  ///< One for each rank, or for each message.
  rows,
  tokens,
  none,
};

/// What a collective is, apart from its code. The checks of its arguments, its way across nodes and
/// its benchmark follow from this.
struct Traits {
  const char* name;
  /// Its key in tuning tables, which never changes. Empty where it has no choice of algorithm.
  std::string_view tuning_key = name;
  std::optional<Collective> id{};  ///< For `Communicator::supports`.
  Holds input = Holds::whole;
  Holds output = Holds::whole;
  Size size = Size::count;
  std::span<const DataType> reduced_types{};  ///< Empty where it only moves bytes, of any type.

  [[nodiscard]] constexpr bool has(Holds holds) const { return input == holds || output == holds; }
  [[nodiscard]] constexpr bool has_parts() const {
    return has(Holds::part) || has(Holds::per_peer);
  }
  [[nodiscard]] constexpr bool has_root() const { return has(Holds::whole_at_root); }
  [[nodiscard]] constexpr bool reduces() const { return !reduced_types.empty(); }
  [[nodiscard]] constexpr bool takes_op() const {
    return reduces() && (size == Size::count || size == Size::counts);
  }
};

/// How a call's message is divided.
struct Partition {
  /// Where it has parts or rows: which rows each rank owns, and how many units each row has.
  Shards rows;
  std::size_t row_units;
  /// Unless the unit is a byte: the bytes of a unit in each buffer slot.
  const std::uint32_t* pitches = nullptr;
  /// Where the caller gives each rank's part: its elements of `type`. There are no rows then.
  std::span<const std::size_t> counts{};
  DataType type{};

  [[nodiscard]] Range part_of(int rank) const {
    if (!counts.empty()) {
      const std::size_t before = std::reduce(counts.begin(), counts.begin() + rank);
      return {size_in_bytes(type, before), size_in_bytes(type, before + counts[rank])};
    }
    return {rows.of(rank).begin * row_units, rows.of(rank).end * row_units};
  }
};

/// A collective's position in collectives/list.hpp.
enum class Operation : std::uint8_t {};

/// By Operation.
std::span<const Traits> all_traits();

inline const Traits& traits_of(Operation operation) {
  return all_traits()[static_cast<std::size_t>(operation)];
}

}  // namespace ub::detail
