#include <algorithm>
#include <map>
#include <mutex>

#include "base/fail.hpp"
#include "base/identity.hpp"
#include "mapping/shared_memory.hpp"

namespace ub::detail {
namespace {

struct Offer {
  std::uint64_t process = 0;
  std::uint64_t id = 0;
  std::uint64_t bytes = 0;
};

/// Where the ranks of one process find each other's memory.
class Noticeboard {
 public:
  static Noticeboard& instance() {
    static auto& board = *new Noticeboard;
    return board;
  }

  void post(std::uint64_t id, const MemoryPointer& memory) {
    const std::scoped_lock lock(mutex_);
    std::erase_if(posted_, [](const auto& entry) { return entry.second.expired(); });
    posted_[id] = memory;
  }

  MemoryPointer find(std::uint64_t id) {
    const std::scoped_lock lock(mutex_);
    return posted_[id].lock();
  }

 private:
  std::mutex mutex_;
  std::map<std::uint64_t, std::weak_ptr<Memory>> posted_;
};

}  // namespace

SharedMemory map_by_ipc(Group& group, MemoryDriver& driver, PeerLinks& links, std::size_t bytes) {
  SharedMemory memory(static_cast<std::size_t>(group.size()));
  MemoryPointer& mine = memory[static_cast<std::size_t>(group.rank())];
  const auto offers = group.gather("creating memory", [&] {
    mine = driver.create_shared(std::max(bytes, probe_bytes));
    const Offer offer{process_identity(), random_word(), mine->size()};
    Noticeboard::instance().post(offer.id, mine);
    return offer;
  });
  const std::uint64_t topic = offers.front().id;
  const auto is_elsewhere = [&](int peer) {
    return offers[static_cast<std::size_t>(peer)].process != process_identity();
  };
  const auto map_peer = [&](int peer) {
    const Offer& offer = offers[static_cast<std::size_t>(peer)];
    if (is_elsewhere(peer)) {
      return driver.import_shared(links.receive_descriptor(peer, topic, group.timeout()),
                                  offer.bytes);
    }
    MemoryPointer theirs = Noticeboard::instance().find(offer.id);
    if (!theirs) fail(ErrorCode::peer_lost, "rank {} has given up", peer);
    driver.adopt_shared(*theirs);
    return theirs;
  };

  try {
    group.agree("exporting memory", [&] {
      FileDescriptor exported;
      for (int peer = 0; peer < group.size(); ++peer) {
        if (!is_elsewhere(peer)) continue;
        if (!exported) exported = driver.export_shared(*mine);
        links.send_descriptor(peer, topic, exported);
      }
    });
    group.agree("mapping its peers' memory", [&] {
      for (int peer = 0; peer < group.size(); ++peer) {
        if (peer != group.rank()) memory[static_cast<std::size_t>(peer)] = map_peer(peer);
      }
    });
  } catch (...) {
    links.discard_descriptors(topic);
    throw;
  }
  return memory;
}

}  // namespace ub::detail
