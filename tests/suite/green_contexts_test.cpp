// Green contexts, which give a thread only some of a GPU's multiprocessors. The tests of AnyWorld
// run in one too.

#include "support/worlds.hpp"

namespace ub::test {
namespace {

constexpr std::size_t element_count = 4 << 20;

TEST_P(GreenPair, RanksAgreeOnAGridThatFitsTheSmallerContext) {
  run([](const Rank& given) {
    const Rank rank = given.in_green_context(given.is_last() ? 32 : 8);
    const gpu::Context context = gpu::current_context();
    {
      auto manager = rank.manager(64 << 20);
      Communicator comm(manager);
      Trial trial(rank, manager, {element_count});
      EXPECT_TRUE(trial.run(comm));
      trial.load(1);
      gpu::capture(rank.stream(), [&] { trial.enqueue(comm); })(rank.stream());
      comm.synchronize(rank.stream());
      EXPECT_TRUE(trial.verify());
    }
    EXPECT_EQ(gpu::current_context(), context);
    std::ignore = given.in_green_context(8);
  });
}

TEST_P(GreenPair, ACallWhoseBlocksDoNotFitItsStreamIsRefusedEagerOrCaptured) {
  run([](const Rank& green) {
    const Rank whole = green.in_green_context(0);
    auto manager = whole.manager(64 << 20);
    Communicator comm(manager);
    const Trial trial(whole, manager, {element_count});
    const auto reduce = [&] {
      comm.all_reduce(trial.input(), trial.output(), element_count, DataType::f32, green.stream());
    };
    EXPECT_TRUE(fails(reduce, ErrorCode::invalid_argument, {"green context of 8"}));
    EXPECT_TRUE(fails([&] { gpu::capture(green.stream(), reduce); }, ErrorCode::invalid_argument,
                      {"green context of 8"}));
    EXPECT_TRUE(trial.run(comm));
    std::ignore = green.in_green_context(8);
  });
}

}  // namespace
}  // namespace ub::test
