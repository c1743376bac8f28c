#include "support/trial.hpp"

#include <cmath>
#include <cstring>

#include "base/names.hpp"
#include "support/expectations.hpp"

namespace ub::test {
namespace {

constexpr std::size_t guard_bytes = 64;
constexpr std::byte guard{0xa5};

Bytes guarded(const Bytes& data) {
  Bytes whole(data.size() + 2 * guard_bytes, guard);
  std::ranges::copy(data, whole.begin() + guard_bytes);
  return whole;
}

std::shared_ptr<std::byte> make_buffer(const Rank& rank, UserBuffersManager& manager,
                                       std::size_t bytes, bool outside, std::size_t shift) {
  const std::size_t skipped = guard_bytes + std::size_t{272} * rank.index() + shift;
  const std::size_t total = skipped + bytes + guard_bytes;
  if (outside) {
    const std::shared_ptr<void> memory = rank.ordinary(total);
    return {memory, static_cast<std::byte*>(memory.get()) + skipped};
  }
  const auto region = std::make_shared<Region>(manager.allocate(total, rank.stream()));
  return {region, static_cast<std::byte*>(region->data()) + skipped};
}

}  // namespace

Placing Placing::mixed(const Rank& rank, std::size_t variety) {
  const std::size_t turn = rank.index() + variety;
  const bool may_leave = variety % 4 != 0;
  return {.in_place = turn % 2 == 0,
          .input_outside = may_leave && turn % 3 == 0,
          .output_outside = may_leave && turn % 5 < 2};
}

Trial::Trial(const Rank& rank, UserBuffersManager& manager, const Message& message,
             const Placing& placing)
    : rank_(&rank),
      message_(message),
      input_(
          make_buffer(rank, manager, message.bytes(), placing.input_outside, placing.input_shift)),
      output_(placing.in_place ? input_
                               : make_buffer(rank, manager, message.bytes(), placing.output_outside,
                                             placing.output_shift)) {
  load(message.seed);
}

void Trial::load(std::uint64_t seed) {
  message_.seed = seed;
  rank_->upload(input() - guard_bytes, guarded(message_.input(rank_->index())));
  if (output() != input()) {
    rank_->upload(output() - guard_bytes, Bytes(message_.bytes() + 2 * guard_bytes, guard));
  }
}

void Trial::enqueue(Communicator& comm, int stream_number) const {
  comm.all_reduce(input(), output(), message_.count, message_.type, rank_->stream(stream_number),
                  {.op = message_.op});
}

testing::AssertionResult Trial::verify() const {
  const auto holds = [&](const std::byte* buffer, const Bytes& data) {
    return same_bytes(rank_->download(buffer - guard_bytes, data.size() + 2 * guard_bytes),
                      guarded(data));
  };
  testing::AssertionResult result = holds(output(), message_.expected(rank_->size()));
  if (result && input() != output()) {
    result = holds(input(), message_.input(rank_->index())) << " in the input";
  }
  return result << " (the first " << guard_bytes << " are guards); " << message_.count << ' '
                << detail::name_of(message_.type) << ", " << detail::name_of(message_.op)
                << ", seed " << message_.seed;
}

testing::AssertionResult Trial::run(Communicator& comm) const {
  enqueue(comm);
  comm.synchronize(rank_->stream());
  return verify();
}

testing::AssertionResult Trial::output_is_nan() const {
  const std::uint64_t bits = encode(message_.type, NAN);
  Bytes nan(width_of(message_.type));
  std::memcpy(nan.data(), &bits, nan.size());
  return same_bytes(rank_->download(output() - guard_bytes, message_.bytes() + 2 * guard_bytes),
                    guarded(repeat(nan, message_.bytes())));
}

}  // namespace ub::test
