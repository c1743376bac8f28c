#include "soak/mix.hpp"

#include <stdexcept>

#include "support/expectations.hpp"
#include "support/gpu.hpp"
#include "support/norm_trial.hpp"

namespace ub::soak {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t heap_bytes = 96 << 20;

UserBuffersManager make_manager(const test::Rank& rank, std::chrono::milliseconds timeout) {
  ManagerOptions options = rank.options(heap_bytes);
  options.timeout = timeout;
  return UserBuffersManager(rank.bootstrap(), options);
}

/// Its FIFOs are so short that small messages wait for credit. It starts no threads.
detail::Sizing smallest_sizing(const test::Rank& rank) {
  detail::Sizing sizing = rank.cramped_sizing();
  sizing.fifo_bytes = 1 << 10;
  sizing.host_blocks = sizing.host_threads = 1;
  return sizing;
}

}  // namespace

Mix::Mix(const test::Rank& rank, std::uint64_t seed, std::chrono::milliseconds timeout,
         std::atomic<unsigned>& activity)
    : Mix(rank, make_manager(rank, timeout), Weight::full, activity) {
  reseed(seed);
}

Mix::Mix(const test::Rank& rank, UserBuffersManager manager, Weight weight,
         std::atomic<unsigned>& activity)
    : rank_(rank), activity_(activity), weight_(weight), manager_(std::move(manager)) {
  // Small calls reach into their peers' heaps only where two-shot is forced.
  for (const Algorithm algorithm : {Algorithm::two_shot, Algorithm::automatic}) {
    // On the host, most of a recovery's time goes into committing and clearing the scratch.
    parties_.push_back({rank, weight == Weight::light && !rank.on_gpu()
                                  ? test::sized_communicator(manager_, smallest_sizing(rank),
                                                             {.algorithm = algorithm})
                                  : Communicator(manager_, {.algorithm = algorithm})});
  }
  if (weight == Weight::full) add_variants();
  add_sub_groups();
  for (Party& party : parties_) party.is_light = weight == Weight::light;
}

// On a GPU, graphs hold their regions until CUDA reports their end, which can be late.
std::size_t Mix::light_heap_bytes(const test::Rank& rank) {
  return rank.on_gpu() ? 32 << 20 : (1 << 20) + rank.size() * (std::size_t{64} << 10);
}

void Mix::reseed(std::uint64_t seed) {
  common_.seed(seed);
  own_.seed(seed * 31 + rank_.index() + 1);
}

void Mix::add_variants() {
  parties_.push_back({rank_, Communicator(manager_, {.algorithm = Algorithm::packet})});
  // Its fused calls take the two-shot that the host would otherwise never choose.
  parties_.push_back({rank_, test::norm_algorithms(rank_).back().communicator(manager_)});
  parties_.push_back({rank_, test::sized_communicator(manager_, smallest_sizing(rank_))});
}

/// Divisions of the world: even and odd ranks, and in a full mix also rank 0 beside all others in
/// reverse order.
void Mix::add_sub_groups() {
  const auto add = [this](Communicator group) {
    parties_.push_back({rank_.within(group.world_ranks()), std::move(group), true});
  };
  add(parties_.front().comm.split(rank_.index() % 2).value());
  if (weight_ == Weight::light) return;
  std::vector<int> others;
  for (int other = rank_.size() - 1; other > 0; --other) others.push_back(other);
  add(Communicator::of_ranks(manager_, rank_.index() == 0 ? std::vector{0} : others));
}

void Mix::diverge() {
  Region& region = held_[own_() % held_.size()];
  region.reset();
  const std::size_t most_bytes = weight_ == Weight::light ? 16 << 10 : 256 << 10;
  if (own_() % 2 == 0) region = manager_.allocate(own_() % most_bytes, rank_.stream());
  if (own_() % 4096 == 0) rank_.delay(1ms);
}

void Mix::change_registration() {
  if (own_() % 256 == 0) registration_.reset();
  if (common_() % 256 != 0) return;
  // On a GPU, all of a rank's ordinary memory is in one allocation.
  registration_ = common_() % 2 == 0 ? manager_.register_memory(rank_.ordinary(1).get(), own_() % 2)
                                     : manager_.register_graph_inputs();
}

void Mix::enqueue(const std::vector<Call>& calls) {
  for (const Call& call : calls) {
    if (!rank_.on_gpu()) activity_ = call.families;
    call.enqueue();
  }
}

std::size_t Mix::step(bool registers) {
  std::vector<Call> calls(1 + common_() % 3);
  unsigned families = 0;
  for (Call& call : calls) {
    diverge();
    Party& party = parties_[common_() % parties_.size()];
    call = draw_call(party, manager_, common_(), own_);
    families |= call.families;
  }
  // A rank's replay may meet another's eager calls.
  const int rounds = rank_.on_gpu() && common_() % 8 == 0 ? 4 : 1;
  std::function<void(Stream)> run = [&](Stream /*stream*/) { enqueue(calls); };
  if (rounds > 1 && own_() % 4 != 0) {
    run = test::gpu::capture(rank_.stream(), [&] { run(rank_.stream()); });
    ++graphs_;
  }
  for (int round = 0; round < rounds; ++round) {
    for (const Call& call : calls) {
      if (round > 0) call.load(common_());
    }
    if (rank_.on_gpu()) activity_ = families;  // Any of them may be running.
    run(rank_.stream());
    if (registers) change_registration();
    // A host call that has returned has succeeded, whatever has failed since.
    for (Party& party : parties_) {
      if (rank_.on_gpu()) party.comm.synchronize(rank_.stream());
    }
    activity_ = 0;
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
