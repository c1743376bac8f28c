#include "support/guarded.hpp"

#include <algorithm>

#include "support/expectations.hpp"

namespace ub::test {
namespace {

constexpr std::size_t guard_bytes = 64;

Bytes with_guards(const Bytes& data) {
  Bytes whole(data.size() + 2 * guard_bytes, Guarded::filler);
  std::ranges::copy(data, whole.begin() + guard_bytes);
  return whole;
}

}  // namespace

Guarded::Guarded(const Rank& rank, UserBuffersManager& manager, std::size_t bytes, bool outside,
                 std::size_t shift)
    : rank_(&rank), bytes_(bytes) {
  const std::size_t skipped = guard_bytes + std::size_t{272} * rank.index() + shift;
  const std::size_t total = skipped + bytes + guard_bytes;
  if (outside) {
    const std::shared_ptr<void> memory = rank.ordinary(total);
    data_ = {memory, static_cast<std::byte*>(memory.get()) + skipped};
  } else {
    const auto region = std::make_shared<Region>(manager.allocate(total, rank.stream()));
    data_ = {region, static_cast<std::byte*>(region->data()) + skipped};
  }
}

void Guarded::load(const Bytes& contents) const {
  ASSERT_EQ(contents.size(), bytes_);
  rank_->upload(data() - guard_bytes, with_guards(contents));
}

testing::AssertionResult Guarded::holds(const Bytes& contents) const {
  return same_bytes(rank_->download(data() - guard_bytes, bytes_ + 2 * guard_bytes),
                    with_guards(contents))
         << " (the first " << guard_bytes << " are guards)";
}

}  // namespace ub::test
