#include <algorithm>
#include <map>
#include <mutex>

#include "base/fail.hpp"
#include "base/fixed_text.hpp"
#include "base/fork.hpp"
#include "base/identity.hpp"
#include "transport/shared_memory.hpp"

namespace ub::detail {
namespace {

struct Offer {
  std::uint64_t process = 0;
  std::uint64_t id = 0;
  std::uint64_t bytes = 0;
  FixedText<64> device;
};

/// Where the ranks of one process find each other's memory.
class Noticeboard {
 public:
  static Noticeboard& instance() { return per_process<Noticeboard>(); }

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

using ImportInto = std::function<void(Memory&, const FileDescriptor&)>;

/// There is no descriptor for a peer of this process. `place` is where it was mapped before, if
/// anywhere.
MemoryPointer map_offer(const MappingSite& site, int peer, const Offer& offer,
                        const FileDescriptor& descriptor, const MemoryPointer& place,
                        const ImportInto& import_into) {
  if (place && place->size() != offer.bytes) {
    fail(ErrorCode::unsupported, "rank {} has {} bytes where it had {}", peer, offer.bytes,
         place->size());
  }
  try {
    if (place && descriptor) import_into(*place, descriptor);
    if (place) return place;  // A rank of this process has changed the backing itself.
    if (descriptor) return site.driver.import_shared(descriptor, offer.bytes);
    MemoryPointer theirs = Noticeboard::instance().find(offer.id);
    if (!theirs) fail(ErrorCode::peer_lost, "rank {} has given up", peer);
    site.driver.adopt_shared(*theirs);
    return theirs;
  } catch (const Error& error) {
    // CUDA has no one code for GPUs that lack a path, and refuses at any of three calls.
    if (error.code() != ErrorCode::system) throw;
    fail(ErrorCode::unsupported, "{} cannot map the memory of rank {} on {}: {}", site.device, peer,
         offer.device.str(), error.what());
  }
}

/// This rank creates `bytes`, unless it has its part of `memory` already.
void trade_memory(const MappingSite& site, PeerLinks& links, SharedMemory& memory,
                  std::size_t bytes, Unmappable unmappable, const ImportInto& import_into) {
  Group& group = site.group;
  MemoryDriver& driver = site.driver;
  const Nodes& nodes = site.nodes;
  MemoryPointer& mine = memory[nodes.local_index_of(group.rank())];
  const auto offers = group.gather("creating memory", [&] {
    if (!mine) mine = driver.create_shared(std::max(bytes, probe_bytes));
    const Offer offer{process_identity(), random_word(), mine->size(), FixedText<64>(site.device)};
    Noticeboard::instance().post(offer.id, mine);
    return offer;
  });
  const std::uint64_t topic = offers.front().id;
  const auto is_elsewhere = [&](int peer) { return offers[peer].process != process_identity(); };
  const auto map_peer = [&](int peer) {
    const FileDescriptor descriptor =
        is_elsewhere(peer)
            ? links.receive_descriptor(group.world_rank(peer), topic, group.timeout())
            : FileDescriptor();
    return map_offer(site, peer, offers[peer], descriptor, memory[nodes.local_index_of(peer)],
                     import_into);
  };
  const auto try_peer = [&](int peer) -> MemoryPointer {
    try {
      return map_peer(peer);
    } catch (const Error& error) {
      if (unmappable == Unmappable::fails || !may_lack_a_path(error)) throw;
      return nullptr;
    }
  };

  try {
    group.agree("exporting memory", [&] {
      FileDescriptor exported;
      for (const int peer : nodes.near()) {
        if (!is_elsewhere(peer)) continue;
        if (!exported) exported = driver.export_shared(*mine);
        links.send_descriptor(group.world_rank(peer), topic, exported);
      }
    });
    group.agree("mapping its peers' memory", [&] {
      for (const int peer : nodes.near()) {
        if (peer != group.rank()) memory[nodes.local_index_of(peer)] = try_peer(peer);
      }
    });
  } catch (...) {
    links.discard_descriptors(topic);
    throw;
  }
}

}  // namespace

SharedMemory map_by_ipc(const MappingSite& site, PeerLinks& links, std::size_t bytes,
                        Unmappable unmappable) {
  SharedMemory memory(site.nodes.near().size());
  trade_memory(site, links, memory, bytes, unmappable, {});
  return memory;
}

void remap_by_ipc(const MappingSite& site, PeerLinks& links, SharedMemory& memory,
                  const ImportInto& import_into) {
  trade_memory(site, links, memory, 0, Unmappable::fails, import_into);
}

}  // namespace ub::detail
