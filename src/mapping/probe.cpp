#include "base/fail.hpp"
#include "base/identity.hpp"
#include "base/limits.hpp"
#include "mapping/shared_memory.hpp"

namespace ub::detail {

static_assert(probe_bytes >= max_ranks * sizeof(std::uint64_t));

void prove_mapping(Group& group, MemoryDriver& driver, const SharedMemory& memory) {
  const auto me = static_cast<std::size_t>(group.rank());
  // Word `writer` of every rank's memory gets that writer's token.
  const auto words = [&](auto owner_of, auto writer_of, std::uint64_t value) {
    std::vector<WordAccess> list;
    list.reserve(memory.size());
    for (std::size_t peer = 0; peer < memory.size(); ++peer) {
      auto* first = reinterpret_cast<std::uint64_t*>(memory[owner_of(peer)]->data());
      list.push_back({first + writer_of(peer), value});
    }
    return list;
  };
  const auto mine = [me](std::size_t /*peer*/) { return me; };
  const auto theirs = [](std::size_t peer) { return peer; };

  const auto tokens = group.gather("storing to its peers' memory", [&] {
    const std::uint64_t token = random_word();
    driver.store_words(words(theirs, mine, token));
    return token;
  });
  group.agree("proving the mapping", [&] {
    std::vector<WordAccess> stored_here = words(mine, theirs, 0);
    std::vector<WordAccess> stored_there = words(theirs, theirs, 0);
    driver.load_words(stored_here);
    driver.load_words(stored_there);
    for (std::size_t peer = 0; peer < memory.size(); ++peer) {
      if (stored_here[peer].value != tokens[peer]) {
        fail(ErrorCode::unsupported, "rank {}'s stores do not reach rank {}'s memory", peer, me);
      }
      if (stored_there[peer].value != tokens[peer]) {
        fail(ErrorCode::unsupported, "rank {}'s loads do not see rank {}'s memory", me, peer);
      }
    }
  });
}

}  // namespace ub::detail
