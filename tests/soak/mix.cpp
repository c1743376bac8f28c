#include "soak/mix.hpp"

#include <stdexcept>

#include "support/expectations.hpp"
#include "support/gpu.hpp"
#include "support/norm_trial.hpp"
#include "support/transfer.hpp"

namespace ub::soak {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t heap_bytes = 96 << 20;
/// The first three are normed.
constexpr std::array types{DataType::f32, DataType::f16, DataType::bf16,
                           DataType::f64, DataType::i32, DataType::i64};

void require(const testing::AssertionResult& result) {
  if (!result) throw std::logic_error(std::string("a wrong result: ") + result.message());
}

UserBuffersManager make_manager(const test::Rank& rank, std::chrono::milliseconds timeout) {
  ManagerOptions options = rank.options(heap_bytes);
  options.timeout = timeout;
  return UserBuffersManager(rank.bootstrap(), options);
}

}  // namespace

Mix::Mix(const test::Rank& rank, std::uint64_t seed, std::chrono::milliseconds timeout)
    : rank_(rank),
      common_(seed),
      own_(seed * 31 + rank.index() + 1),
      manager_(make_manager(rank, timeout)) {
  for (const Algorithm algorithm : {Algorithm::automatic, Algorithm::packet, Algorithm::two_shot}) {
    comms_.emplace_back(manager_, CommunicatorOptions{.algorithm = algorithm});
  }
  // Its fused calls take the two-shot that the host would otherwise never choose.
  comms_.push_back(test::norm_algorithms(rank).back().communicator(manager_));
}

/// Most are small, to make many calls, and the largest exceed every scratch of the host.
std::size_t Mix::draw_count() {
  const std::uint64_t rarity = common_() % 2048;
  std::size_t most = rarity < 64 ? 8192 : 128;
  if (rarity == 0) most = (1 << 20) / rank_.size();
  return common_() % (1 + (most >> common_() % 4));
}

Mix::Call Mix::draw_call() {
  Communicator& comm = comms_[common_() % comms_.size()];
  const auto call_of = [&comm](auto trial, auto load) {
    const auto held = std::make_shared<decltype(trial)>(std::move(trial));
    return Call{[held, load](std::uint64_t seed) { load(*held, seed); },
                [held, &comm] { held->enqueue(comm); }, [held] { require(held->verify()); }};
  };
  const auto reseed = [](auto& trial, std::uint64_t seed) { trial.load(seed); };

  const std::uint64_t kind = common_() % 64;
  if (kind == 0) {
    const std::size_t rows = common_() % (common_() % 16 == 0 ? 200 : 10);
    std::size_t hidden = common_() % 2 == 0 ? 1 + common_() % 100 : 128 * (1 + common_() % 3);
    if (common_() % 64 == 0) hidden = 1024 << common_() % 4;
    const DataType type = types[common_() % 3];
    test::NormTrial trial(rank_, manager_, test::NormCase::mixed(rows, hidden, type, common_()),
                          test::NormPlacing::mixed(rank_, own_() % 1024, own_() % 16));
    require(trial.learn(comm));
    trial.load();
    return call_of(std::move(trial),
                   [](auto& same, std::uint64_t /*seed*/) { same.load_other_rows(); });
  }
  if (kind < 4) {
    return {[](std::uint64_t /*seed*/) {}, [this, &comm] { comm.barrier(rank_.stream()); }, [] {}};
  }
  const test::Placing placing{own_() % 2 == 0, own_() % 8 == 0, own_() % 8 == 0,
                              own_() % 4 == 0 ? own_() % 16 : 0, own_() % 4 == 0 ? own_() % 16 : 0};
  const test::Message message{draw_count(), types[common_() % types.size()],
                              static_cast<ReduceOp>(common_() % 4), common_()};
  if (kind < 36) return call_of(test::Trial(rank_, manager_, message, placing), reseed);
  const test::Operation operation =
      test::transfer_operations[kind % test::transfer_operations.size()];
  return call_of(test::Transfer(rank_, manager_, operation, message, placing), reseed);
}

void Mix::diverge() {
  Region& region = held_[own_() % held_.size()];
  region.reset();
  if (own_() % 2 == 0) region = manager_.allocate(own_() % (256 << 10), rank_.stream());
  if (own_() % 4096 == 0) rank_.delay(1ms);
}

void Mix::change_registration() {
  if (own_() % 256 == 0) registration_.reset();
  if (common_() % 256 != 0) return;
  // On a GPU, all of a rank's ordinary memory is in one allocation.
  registration_ = common_() % 2 == 0 ? manager_.register_memory(rank_.ordinary(1).get(), own_() % 2)
                                     : manager_.register_graph_inputs();
}

std::size_t Mix::step(bool registers) {
  std::vector<Call> calls(1 + common_() % 3);
  for (Call& call : calls) {
    diverge();
    call = draw_call();
  }
  // A rank's replay may meet another's eager calls.
  const int rounds = rank_.on_gpu() && common_() % 8 == 0 ? 4 : 1;
  std::function<void(Stream)> run = [&](Stream /*stream*/) {
    for (const Call& call : calls) call.enqueue();
  };
  if (rounds > 1 && own_() % 4 != 0) {
    run = test::gpu::capture(rank_.stream(), [&] { run(rank_.stream()); });
    ++graphs_;
  }
  for (int round = 0; round < rounds; ++round) {
    for (const Call& call : calls) {
      if (round > 0) call.load(common_());
    }
    run(rank_.stream());
    if (registers) change_registration();
    // A host call that has returned has succeeded, whatever has failed since.
    for (Communicator& comm : comms_) {
      if (rank_.on_gpu()) comm.synchronize(rank_.stream());
    }
    for (const Call& call : calls) call.verify();
  }
  return calls.size() * rounds;
}

void Mix::check_heap() {
  for (Region& region : held_) region.reset();
  // CUDA reports the end of the last graph late, and much later on a busy machine.
  const auto is_whole = [&] {
    return static_cast<bool>(
        manager_.allocate(heap_bytes, rank_.stream(), {.when_full = WhenFull::empty}));
  };
  if (!test::eventually(is_whole)) throw std::logic_error("the heap is no longer whole");
}

}  // namespace ub::soak
