#include "support/trial.hpp"

#include "base/names.hpp"

namespace ub::test {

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
      input_(rank, manager, message.bytes(), placing.input_outside, placing.input_shift),
      output_(placing.in_place ? input_
                               : Guarded(rank, manager, message.bytes(), placing.output_outside,
                                         placing.output_shift)) {
  load(message.seed);
}

void Trial::load(std::uint64_t seed) {
  message_.seed = seed;
  output_.clear();
  input_.load(message_.input(rank_->index()));
}

void Trial::enqueue(Communicator& comm, int stream_number) const {
  comm.all_reduce(input(), output(), message_.count, message_.type, rank_->stream(stream_number),
                  options_of(message_.op));
}

testing::AssertionResult Trial::verify() const {
  testing::AssertionResult result = output_.holds(message_.expected(rank_->layout()));
  if (result && input() != output()) {
    result = input_.holds(message_.input(rank_->index())) << " in the input";
  }
  return result << "; " << message_.count << ' ' << detail::name_of(message_.type) << ", "
                << detail::name_of(message_.op) << ", seed " << message_.seed;
}

testing::AssertionResult Trial::run(Communicator& comm) const {
  enqueue(comm);
  comm.synchronize(rank_->stream());
  return verify();
}

testing::AssertionResult Trial::output_is_nan() const {
  return output_.holds(nans(message_.type, message_.bytes()));
}

}  // namespace ub::test
