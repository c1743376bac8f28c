#pragma once

#include "bootstrap/nodes.hpp"
#include "collectives/planner.hpp"
#include "protocol/fifo/messages.hpp"
#include "transport/fabric.hpp"

namespace ub::detail {

/// A communicator's FIFOs, as its calls name them.
struct FifoMemory {
  int blocks;  ///< Every call that uses them has this grid.
  FifoSet for_collectives;
  FifoSet for_transfers;
  RunningBlocks* running;
  std::byte* long_lists;  ///< Room for those of any one eager call.
  MemoryPointer memory;   ///< All of the above lies there, on the device. No peer maps it.
};

/// Where the FIFOs lie in a workspace and in a port. It follows only from what all ranks share.
///
/// On one node, a collective's slots are the staging area. A rank's section there is free when a
/// call starts, and is free again when it ends, since a sender waits for all of its credit.
class FifoLayout {
 public:
  FifoLayout(const Planner& planner, const Nodes& nodes);

  /// Of the workspace.
  [[nodiscard]] std::size_t bytes() const;
  [[nodiscard]] int port_channels() const { return sets * blocks_; }
  [[nodiscard]] std::uint32_t far_slot_bytes() const { return far_slot_bytes_; }

  FifoMemory allocate(MemoryDriver& driver) const;
  /// Clears this rank's counts, and makes its ends. The FIFOs' part starts at `offset` in every
  /// workspace. `far_rings` is null on one node.
  void clear(MemoryDriver& driver, const FifoMemory& fifos, const Team& team, std::size_t offset,
             const Rings* far_rings) const;

 private:
  enum Set { collectives, transfers };
  static constexpr int sets = 2;
  struct Counts;
  struct Tables;

  [[nodiscard]] bool uses_staging(int set) const {
    return set == collectives && !nodes_.are_several();
  }
  [[nodiscard]] std::uint32_t slot_bytes(int set) const;
  /// Of one rank's FIFOs to another of its node.
  [[nodiscard]] std::size_t ring_bytes(int set) const {
    return std::size_t{slot_bytes(set)} * ring_slots * blocks_;
  }
  [[nodiscard]] std::size_t slots_offset() const;
  [[nodiscard]] FifoEnd near_end(const Team& team, std::size_t offset, int set, int block,
                                 int end) const;
  [[nodiscard]] FifoEnd far_end(const Rings& rings, int set, int block, int end) const;

  const Nodes& nodes_;
  int near_;
  int blocks_;
  std::uint32_t own_slot_bytes_;
  std::uint32_t staging_slot_bytes_;
  std::uint32_t far_slot_bytes_;
};

}  // namespace ub::detail
