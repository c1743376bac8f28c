// The `pinned` mapping. The memory is an ordinary memfd, which each rank pins for its own GPU. A
// driver without peer access may refuse to share host memory that it has allocated itself.

#include "base/numa.hpp"
#include "transport/shared_memory.hpp"

namespace ub::detail {

SharedMemory map_pinned(const MappingSite& site, PeerLinks& links, std::size_t bytes,
                        int numa_node) {
  SharedMemory memory = [&] {
    const PreferredNumaNode near_the_gpu(numa_node);  // Its GPU polls it, and its peers only post.
    const Driver host = host_driver();
    return map_by_ipc({site.group, site.nodes, *host.memory, "the host"}, links, bytes);
  }();
  site.group.agree("pinning its node's memory", [&] {
    for (MemoryPointer& one : memory) one = site.driver.pin(one);
  });
  return memory;
}

void commit_pinned(const Driver& driver, Memory& own) {
  const PreferredNumaNode near_the_gpu(driver.numa_node);
  driver.backing->while_unpinned(own, [&] { host_driver().backing->commit(own); });
}

void remap_pinned(const MappingSite& site, PeerLinks& links, SharedMemory& memory,
                  const Driver& driver) {
  const Driver host = host_driver();
  remap_by_ipc({site.group, site.nodes, *host.memory, "the host"}, links, memory,
               [&](Memory& place, const FileDescriptor& descriptor) {
                 driver.backing->while_unpinned(
                     place, [&] { host.backing->import_into(place, descriptor); });
               });
}

}  // namespace ub::detail
