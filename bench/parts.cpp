#include "parts.hpp"

namespace ub::bench {
namespace {

/// It depends only on how far the receiver comes after the sender, so every rank sends and receives
/// the same total.
std::size_t bytes_between(const Workload& work, int sender, int receiver) {
  const int distance = (receiver - sender + work.world_size) % work.world_size;
  if (!is_ring(work.operation)) return work.part(distance).bytes;
  return distance == 1 % work.world_size ? work.bytes() : 0;
}

}  // namespace

Parts::Parts(const Workload& work, const auto& bytes_of)
    : ranks_(work.world_size), element_bytes_(size_in_bytes(work.type)) {
  for (int rank = 0; rank < ranks_; ++rank) {
    counts_[rank] = bytes_of(rank) / element_bytes_;
    if (rank > 0) offsets_[rank] = offsets_[rank - 1] + counts_[rank - 1];
  }
}

Parts Parts::owned(const Workload& work) {
  return {work, [&](int owner) { return work.part(owner).bytes; }};
}

Parts Parts::sent(const Workload& work, int sender) {
  return {work, [&](int receiver) { return bytes_between(work, sender, receiver); }};
}

Parts Parts::received(const Workload& work) {
  return {work, [&](int sender) { return bytes_between(work, sender, work.rank); }};
}

}  // namespace ub::bench
