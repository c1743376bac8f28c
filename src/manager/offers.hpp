#pragma once

#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <optional>
#include <thread>

#include "base/log.hpp"
#include "bootstrap/nodes.hpp"
#include "manager/registry.hpp"
#include "transport/control/peer_links.hpp"

namespace ub::detail {

/// Registration by one rank alone. The rank *offers* an allocation, and a thread in each peer maps
/// it, whatever that peer's own threads are doing.
class Offers {
 public:
  /// Virtual memory travels as a descriptor, and is unmapped with no wait for the GPU. That of
  /// cudaMalloc travels as a handle, and closing it waits.
  enum class By { descriptor, handle };

  /// The arguments outlive it.
  Offers(PeerLinks& links, const Nodes& nodes, Driver driver, SegmentTable* table, Log log);
  Offers(const Offers&) = delete;
  Offers& operator=(const Offers&) = delete;
  ~Offers();

  /// Gives whether every peer that is still there has mapped the allocation. Throws if it cannot be
  /// exported, or a peer does not answer. For one thread at a time.
  bool offer(const KnownAllocationPointer& known, By by);

  /// Has the peers close their mappings of a token. It never waits, and may outlive this object.
  [[nodiscard]] std::function<void(std::uint64_t token)> withdrawer() const;

 private:
  class Inbox;

  bool ask_peers(const Notice& offer, const std::optional<FileDescriptor>& descriptor);
  /// On the thread.
  void serve();
  bool map(int peer, const Notice& offer);
  MemoryPointer open(int peer, const Notice& offer);

  PeerLinks& links_;
  const Nodes& nodes_;
  Driver driver_;
  SegmentTable* table_;
  Log log_;
  std::shared_ptr<Inbox> inbox_;

  /// Those that a peer was too late for. It may still write their rows, so they keep them.
  std::vector<KnownAllocationPointer> unanswered_;
  std::map<std::uint64_t, MemoryPointer> mappings_;  ///< By token. Only the thread touches them.
  std::thread thread_;
};

/// Has kernels of this rank find a peer's allocation in a row of the table. The row comes from that
/// peer, so it may be anything.
void enter_mapping(const Driver& driver, SegmentTable* table, std::uint64_t row, int local_index,
                   const Memory& mapping, std::size_t bytes);

}  // namespace ub::detail
