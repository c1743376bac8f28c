#pragma once

// This rank's side of registered memory. manager/registration.cpp has the steps that all ranks
// take.

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "device/driver.hpp"
#include "manager/manager_failure.hpp"
#include "memory/segment_table.hpp"

namespace ub::detail {

class Registry;

/// An allocation of the caller's that has a row in the SegmentTable. Registrations, graphs and
/// queued calls hold it, so no peer reads it any more once it is gone, unless a call has failed.
///
/// Its row also has an entry for this rank, whose size is 0 unless peers may read the allocation.
/// Kernels look there, so a graph follows a registration that comes or goes after its capture.
class KnownAllocation : public std::enable_shared_from_this<KnownAllocation> {
 public:
  KnownAllocation(std::shared_ptr<Registry> registry, const Allocation& found, int free_row);
  KnownAllocation(const KnownAllocation&) = delete;
  KnownAllocation& operator=(const KnownAllocation&) = delete;
  ~KnownAllocation();

  /// Counts a registration. Peers read the allocation while it has one, and all have mapped it.
  void add_registration();
  void remove_registration() noexcept;
  /// After `is_mapped` has changed.
  void tell_kernels();
  [[nodiscard]] bool is_registered() const { return registrations_ != 0; }

  /// These keep it for a call: until the graph that `stream` is capturing is gone, or until an
  /// eager call has reached `end`. Each call of one `communicator` follows the one before.
  void keep_for_graph(Stream stream);
  void keep_for_call(const void* communicator, EventPointer end);
  [[nodiscard]] bool is_in_a_graph();

  const Allocation allocation;
  const int row;
  const std::uint64_t token;              ///< Names it to peers.
  std::atomic<bool> is_exported = false;  ///< In a registration of all ranks.
  std::atomic<bool> is_offered = false;   ///< See manager/offers.hpp.
  std::atomic<bool> is_mapped = false;    ///< By every peer.

 private:
  void hand_over_last_calls();

  std::shared_ptr<Registry> registry_;
  std::mutex mutex_;
  std::weak_ptr<void> graphs_hold_;
  /// While it is registered, the registrations keep it, and these spare each call a hand-over.
  std::map<const void*, EventPointer> last_calls_;
  std::atomic<int> registrations_ = 0;
};

using KnownAllocationPointer = std::shared_ptr<KnownAllocation>;

/// Finds allocations by their ids and never by their addresses, which the caller may reuse.
/// Thread-safe.
class Registry : public std::enable_shared_from_this<Registry> {
 public:
  /// Which kind of memory is meant.
  using Finder = std::optional<Allocation> (IpcDriver::*)(const void*);

  Registry(Driver driver, MemoryPointer table, int local_index,
           std::shared_ptr<ManagerFailure> failure);

  /// `withdraw` ends an allocation's offer.
  void set_withdrawer(std::function<void(std::uint64_t token)> withdraw);
  /// The peers are closing all their mappings. Registrations stay, and have no effect.
  void forget_peers();

  /// What peers can read the input of a call on `stream` from: now, or for a capture once it is
  /// registered. Null if there is none.
  KnownAllocationPointer for_input(const void* data, std::size_t bytes, Stream stream);

  /// The allocations of a range, as far as they can be exported and the table has rows.
  std::vector<KnownAllocationPointer> of_range(const void* data, std::size_t bytes, Finder finder);
  /// Those that a live graph has as an input, and that have not been freed.
  std::vector<KnownAllocationPointer> of_graphs();
  /// Those that have a registration, and that have not been freed.
  std::vector<KnownAllocationPointer> registered(Finder finder);
  /// The tokens of the exported allocations that have been released since the last time.
  std::vector<std::uint64_t> take_released();

 private:
  friend class KnownAllocation;

  std::vector<KnownAllocationPointer> all_known();
  [[nodiscard]] bool is_still_there(const KnownAllocation& known, Finder finder) const;
  KnownAllocationPointer find(const Allocation& allocation, bool may_add);
  void set_readable_bytes(int row, std::uint64_t bytes) const;
  void release(const KnownAllocation& known);

  Driver driver_;
  MemoryPointer table_;
  int local_index_;
  std::shared_ptr<ManagerFailure> failure_;
  std::function<void(std::uint64_t)> withdraw_;

  std::mutex mutex_;
  std::map<std::uint64_t, std::weak_ptr<KnownAllocation>> by_id_;
  std::vector<int> freed_rows_;
  int first_unused_row_ = max_segments;
  std::vector<std::uint64_t> released_;
  std::atomic<int> registrations_ = 0;
};

}  // namespace ub::detail
