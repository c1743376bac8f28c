#include "random_routing.hpp"

#include <algorithm>
#include <numeric>
#include <random>
#include <utility>

namespace ub::bench {

RandomRouting::RandomRouting(const Workload& work)
    : top_k_(work.moe.top_k), experts_(detail::Shards::among(work.world_size, work.moe.experts)) {
  std::mt19937_64 random(work.rows());
  std::vector<std::int32_t> deck(work.moe.experts);
  std::iota(deck.begin(), deck.end(), 0);
  for (std::size_t row = 0; row < work.world_size * work.rows(); ++row) {
    for (std::size_t drawn = 0; drawn < top_k_; ++drawn) {
      std::swap(deck[drawn], deck[drawn + random() % (deck.size() - drawn)]);
      ids_.push_back(deck[drawn]);
    }
  }
}

bool RandomRouting::reaches(std::size_t row, int rank) const {
  const detail::Range own = experts_.of(rank);
  return std::ranges::any_of(ids(row),
                             [&](std::size_t id) { return id >= own.begin && id < own.end; });
}

}  // namespace ub::bench
