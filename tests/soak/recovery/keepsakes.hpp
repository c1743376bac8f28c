#pragma once

#include "soak/draw.hpp"
#include "support/replay.hpp"

namespace ub::soak {

/// What a rank makes once, and which must outlive every sleep and recovery: a region with contents,
/// and graphs of sums on the world and on a sub-group. A wrong byte throws std::logic_error.
class Keepsakes {
 public:
  Keepsakes(UserBuffersManager& manager, Party& world, Party& sub_group);

  /// For a newcomer, whose outputs mean nothing yet.
  void warm_up(UserBuffersManager& manager) const;
  /// Checks the region, gives it new contents, and replays the graphs on new inputs. Collective.
  void check(std::uint64_t seed);
  /// Before a sleep that discards them.
  void forget_contents() { contents_.clear(); }

 private:
  struct Sum {
    Sum(UserBuffersManager& manager, Party& of, std::size_t count);

    Party& party;
    test::Trial trial;
    test::Replay replay;
  };

  Region region_;
  test::Bytes contents_;
  Sum large_;
  Sum small_;

  void fill(std::uint64_t seed);
};

}  // namespace ub::soak
