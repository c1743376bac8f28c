#include "soak/recovery/keepsakes.hpp"

#include "support/expectations.hpp"
#include "support/pairwise.hpp"

namespace ub::soak {
namespace {

constexpr std::size_t region_bytes = 20'000;

}  // namespace

Keepsakes::Sum::Sum(UserBuffersManager& manager, Party& of, std::size_t count)
    : party(of), trial(of.rank, manager, {count}), replay(of.rank, of.comm, trial, count) {}

Keepsakes::Keepsakes(UserBuffersManager& manager, Party& world, Party& sub_group)
    : region_(manager.allocate(region_bytes, world.rank.stream())),
      large_(manager, world, 5000),
      small_(manager, sub_group, 100) {
  fill(0);
}

void Keepsakes::warm_up(UserBuffersManager& manager) const {
  for (const Sum* sum : {&large_, &small_}) {
    Party& party = sum->party;
    const test::AllToAll exchange(party.rank, manager, {100});
    for (int call = 0; call < 5; ++call) {
      sum->trial.enqueue(party.comm);
      exchange.enqueue(party.comm);
    }
    party.comm.synchronize(party.rank.stream());
  }
}

void Keepsakes::fill(std::uint64_t seed) {
  const test::Rank& rank = large_.party.rank;
  std::mt19937_64 random(seed + rank.index());
  contents_.resize(region_bytes);
  for (std::byte& byte : contents_) byte = static_cast<std::byte>(random());
  rank.upload(region_.data(), contents_);
}

void Keepsakes::check(std::uint64_t seed) {
  const test::Bytes seen = large_.party.rank.download(region_.data(), contents_.size());
  require(test::same_bytes(seen, contents_) << " in the region that it keeps");
  fill(seed);
  for (Sum* sum : {&large_, &small_}) {
    sum->trial.load(seed);
    require(sum->replay.run() << ", in a replay");
  }
}

}  // namespace ub::soak
