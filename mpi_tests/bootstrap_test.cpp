#include <userbuffers/mpi.hpp>

#include "support/worlds.hpp"

namespace ub::test {
namespace {

TEST_P(Peers, EachGroupOfASplitHasItsOwnManagerAndTheSplitMayBeFreed) {
  run_on_one_node([](const Rank& rank) {
    MPI_Comm half = MPI_COMM_NULL;
    MPI_Comm_split(MPI_COMM_WORLD, rank.index() % 2, rank.index(), &half);
    UserBuffersManager manager(mpi_bootstrap(half), rank.options());
    MPI_Comm_free(&half);
    EXPECT_EQ(manager.rank(), rank.index() / 2);

    // Each half sees only its own sharers of the GPU, so together they must stay small.
    Communicator comm(manager, {.max_blocks = 8});
    const Message message{many, DataType::f32, ReduceOp::sum, rank.index() % 2U};
    const Region region = manager.allocate(message.bytes(), rank.stream());
    rank.upload(region.data(), message.input(manager.rank()));
    comm.all_reduce(region.data(), region.data(), many, message.type, rank.stream());
    comm.synchronize(rank.stream());
    EXPECT_TRUE(same_bytes(rank.download(region.data(), region.size()),
                           message.expected(one_node(manager.world_size()))));
  });
}

TEST_P(Peers, TheProcessWideManagerWorksOverMpi) {
  run([](const Rank& rank) {
    UserBuffersManager::initialize(mpi_bootstrap(MPI_COMM_WORLD), rank.options());
    Communicator comm{UserBuffersManager::get_instance()};
    EXPECT_TRUE(Trial(rank, UserBuffersManager::get_instance(), {many}).run(comm));
    UserBuffersManager::finalize();
  });
}

TEST_P(Pair, SetUpOverMpiHasADeadline) {
  run([](const Rank& rank) {
    ManagerOptions options = rank.options();
    if (rank.index() == 0) options.timeout = 3s;
    UserBuffersManager manager(mpi_bootstrap(MPI_COMM_WORLD), options);
    if (rank.index() == 0) {
      EXPECT_TRUE(fails([&] { manager.reserve(1); }, ErrorCode::timeout, {"3000 ms", "reserving"}));
      EXPECT_TRUE(fails([&] { Communicator{manager}; }, ErrorCode::timeout));
    }
    rank.barrier();
  });
}

TEST(MpiBootstrap, RefusesANullCommunicator) {
  EXPECT_TRUE(fails([] { (void)mpi_bootstrap(MPI_COMM_NULL); }, ErrorCode::invalid_argument,
                    {"MPI_COMM_NULL"}));
}

}  // namespace
}  // namespace ub::test
