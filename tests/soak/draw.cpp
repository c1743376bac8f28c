#include "soak/draw.hpp"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "protocol/numeric/reduction.hpp"
#include "support/expert_trial.hpp"
#include "support/norm_trial.hpp"
#include "support/pairwise.hpp"
#include "support/transfer.hpp"

namespace ub::soak {
namespace {

/// How a rank makes its sends and receives.
enum class Form { batch, one_wait, many_waits, blocking };

/// One rank's sends to a neighbour, and its receives from the opposite one.
struct Ring {
  const test::Rank* rank;
  Form form;
  /// A collective comes between the opening of the requests and the waits.
  bool has_barrier;
  std::vector<test::Parcel> parcels{};
  std::vector<std::size_t> order_of_waits{};

  void load(std::uint64_t seed) {
    for (std::size_t i = 0; i < parcels.size(); ++i) parcels[i].load(seed + i / 2);
  }

  void enqueue(Communicator& comm) const {
    std::vector<Request> requests;
    if (form == Form::one_wait || form == Form::many_waits) {
      for (const test::Parcel& parcel : parcels) requests.push_back(parcel.open(comm));
    }
    if (has_barrier) comm.barrier(rank->stream());
    if (form == Form::batch) return test::enqueue_batch(*rank, comm, parcels);
    if (form == Form::one_wait) return comm.wait(requests, rank->stream());
    if (form == Form::many_waits) {
      for (const std::size_t i : order_of_waits) comm.wait(requests[i], rank->stream());
    } else {
      for (const test::Parcel& parcel : parcels) parcel.enqueue(comm);
    }
  }

  [[nodiscard]] testing::AssertionResult verify() const {
    for (const test::Parcel& parcel : parcels) {
      if (testing::AssertionResult result = parcel.verify(); !result) return result;
    }
    return testing::AssertionSuccess();
  }
};

class Draw {
 public:
  Draw(Party& party, UserBuffersManager& manager, std::uint64_t seed, std::mt19937_64& own)
      : rank_(party.rank),
        comm_(party.comm),
        is_light_(party.is_light),
        manager_(manager),
        common_(seed),
        own_(own) {}

  Call any() {
    const std::uint64_t kind = common_() % 64;
    if (kind == 0) return norm();
    if (kind < 4) return barrier();
    if (kind < 6) return experts();
    if (kind < 12) return all_to_all();
    if (kind < 18) return ring();
    const test::Message drawn = message();
    if (kind < 40) return call_of(test::Trial(rank_, manager_, drawn, placing()));
    return call_of(
        test::Transfer(rank_, manager_, one_of(test::transfer_operations), drawn, placing()));
  }

 private:
  template <class Choices>
  typename Choices::value_type one_of(const Choices& choices) {
    return choices[common_() % choices.size()];
  }

  /// Most are small, to make many calls, and the largest exceed every scratch of the host.
  test::Message message() {
    const std::uint64_t rarity = common_() % 2048;
    std::size_t most = rarity < 64 ? 8192 : 128;
    if (is_light_) most = std::min<std::size_t>(most, 1024);
    if (rarity == 0 && !is_light_) most = (1 << 20) / rank_.size();
    most >>= common_() % 4;
    const DataType type = one_of(detail::reducible_types);
    return {common_() % (1 + most), type, one_of(test::ops_of(type)), common_()};
  }

  std::size_t shift() { return own_() % 4 == 0 ? own_() % 16 : 0; }

  test::Placing placing() {
    return {own_() % 2 == 0, own_() % 8 == 0, own_() % 8 == 0, shift(), shift()};
  }

  template <class Trial, class Load>
  Call call_of(Trial trial, unsigned families, Load load) {
    const auto held = std::make_shared<Trial>(std::move(trial));
    return {[held, load](std::uint64_t seed) { load(*held, seed); },
            [held, comm = &comm_] { held->enqueue(*comm); }, [held] { require(held->verify()); },
            families};
  }

  template <class Trial>
  Call call_of(Trial trial, unsigned families = 0) {
    return call_of(std::move(trial), families,
                   [](Trial& same, std::uint64_t seed) { same.load(seed); });
  }

  Call norm() {
    const std::size_t most_rows = common_() % 16 == 0 && !is_light_ ? 200 : 10;
    const std::size_t rows = common_() % most_rows;
    std::size_t hidden = common_() % 2 == 0 ? 1 + common_() % 100 : 128 * (1 + common_() % 3);
    if (common_() % 64 == 0 && !is_light_) hidden = 1024 << common_() % 4;
    const DataType type = one_of(detail::float_types);
    test::NormTrial trial(rank_, manager_, test::NormCase::mixed(rows, hidden, type, common_()),
                          test::NormPlacing::mixed(rank_, own_() % 1024, own_() % 16));
    require(trial.learn(comm_));
    trial.load();
    return call_of(std::move(trial), 0,
                   [](test::NormTrial& same, std::uint64_t /*seed*/) { same.load_other_rows(); });
  }

  Call barrier() {
    return {[](std::uint64_t /*seed*/) {},
            [comm = &comm_, stream = rank_.stream()] { comm->barrier(stream); }, [] {}};
  }

  /// For each rank, or pair of ranks: none, `most`, or any number between.
  std::vector<std::size_t> counts(int how_many, std::size_t most) {
    std::vector<std::size_t> all(how_many);
    for (std::size_t& count : all) {
      const std::size_t between = common_() % (most + 1);
      count = one_of(std::array{std::size_t{0}, most, between, between});
    }
    return all;
  }

  Call all_to_all() {
    const test::Message drawn = message();
    const int ranks = rank_.size();
    test::AllToAll::Counts uneven;
    if (common_() % 2 == 0) {
      uneven = [all = counts(ranks * ranks, drawn.count), ranks](int from, int to) {
        return all[from * ranks + to];
      };
    }
    return call_of(test::AllToAll(rank_, manager_, drawn, placing(), uneven), family::all_to_all);
  }

  Call ring() {
    const int ranks = rank_.size();
    const int me = rank_.index();
    const auto farthest = static_cast<std::uint64_t>(ranks - 1);
    const bool is_to_itself = ranks == 1 || common_() % 8 == 0;
    const int distance = is_to_itself ? 0 : 1 + static_cast<int>(common_() % farthest);
    const int next = (me + distance) % ranks;
    const int previous = (me + ranks - distance) % ranks;
    // One rank may block in each call, since all of its peers' messages are open meanwhile.
    const bool blocks = std::cmp_equal(common_() % ranks, me) && !is_to_itself;
    Ring ring{&rank_, blocks ? Form::blocking : static_cast<Form>(own_() % 3), common_() % 8 == 0};
    for (std::uint64_t left = 1 + common_() % 3; left > 0; --left) {
      const test::Message drawn = message();
      for (const bool sends : {true, false}) {
        const bool is_outside = own_() % 4 == 0;
        ring.order_of_waits.push_back(ring.parcels.size());
        ring.parcels.emplace_back(rank_, manager_, sends ? me : previous, sends ? next : me, sends,
                                  drawn, is_outside, shift());
      }
    }
    std::ranges::shuffle(ring.order_of_waits, own_);
    return call_of(std::move(ring), family::sends);
  }

  /// A dispatch and its combine. A replay has other ids, for as many tokens.
  Call experts() {
    test::ExpertStep step;
    const std::uint64_t rarity = is_light_ ? 2 : common_() % 32;
    step.layout = {1 + common_() % (rarity == 0 ? 150 : 6), 1 + static_cast<int>(common_() % 20),
                   1 + static_cast<int>(common_() % 4)};
    step.hidden = 1 + common_() % (rarity == 1 ? 8192 : 64);
    step.type = one_of(detail::float_types);
    step.id_type = one_of(std::array{DataType::i32, DataType::i64});
    for (std::size_t& bytes : step.further_bytes) bytes = common_() % 2 == 0 ? 0 : common_() % 40;
    const auto tokens = [all = counts(rank_.size(), step.layout.capacity)](int rank) {
      return all[rank];
    };
    step.seed = common_();
    step.ids_of = step.random_router(step.seed, tokens);
    const bool is_outside = own_() % 2 == 0;
    const auto trial =
        std::make_shared<test::ExpertTrial>(rank_, manager_, comm_, step, is_outside, shift());
    return {[=](std::uint64_t seed) { trial->load(step.random_router(seed, tokens), seed); },
            [trial, comm = &comm_] {
              trial->dispatch(*comm);
              trial->combine(*comm);
            },
            [trial] {
              require(trial->verify_dispatch());
              require(trial->verify_combine());
            },
            family::experts};
  }

  const test::Rank& rank_;
  Communicator& comm_;
  bool is_light_;
  UserBuffersManager& manager_;
  std::mt19937_64 common_;
  std::mt19937_64& own_;
};

}  // namespace

void require(const testing::AssertionResult& result) {
  if (!result) throw std::logic_error(std::string("a wrong result: ") + result.message());
}

Call draw_call(Party& party, UserBuffersManager& manager, std::uint64_t seed,
               std::mt19937_64& own) {
  Call call = Draw(party, manager, seed, own).any();
  if (party.is_sub_group) call.families |= family::sub_group;
  return call;
}

}  // namespace ub::soak
