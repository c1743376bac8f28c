#include "soak/recovery/worker.hpp"

#include <algorithm>
#include <csignal>
#include <ctime>
#include <stdexcept>
#include <thread>

#include "base/fail.hpp"
#include "manager/access.hpp"
#include "manager/manager_core.hpp"
#include "soak/mix.hpp"
#include "soak/recovery/keepsakes.hpp"
#include "support/expectations.hpp"

namespace ub::soak {
namespace {

using namespace std::chrono_literals;

/// The kernel's timer can strike at any instruction, however busy the launcher is.
void signal_self(int signal, std::chrono::nanoseconds delay) {
  sigevent event{};
  event.sigev_notify = SIGEV_SIGNAL;
  event.sigev_signo = signal;
  delay = std::max(delay, 1ns);
  const itimerspec when{{}, {delay / 1s, (delay % 1s).count()}};
  timer_t timer{};
  if (::timer_create(CLOCK_MONOTONIC, &event, &timer) != 0 ||
      ::timer_settime(timer, 0, &when, nullptr) != 0)
    detail::fail_with_errno("setting a timer");
}

class Worker {
 public:
  Worker(const Plan& plan, Board& board, Seat& seat, int rank)
      : plan_(plan),
        board_(board),
        seat_(seat),
        report_(seat.report),
        order_(seat.order),
        rank_(plan.world, rank, [this, rank] {
          return bootstrap_for(board_, order_, rank, plan_.world.size, plan_.timeout);
        }) {}

  void run() {
    order_.round == 1 ? found() : prepare_alone();
    do {
      if (const auto error = test::error_from([this] { run_round(); })) {
        report_.code = error->code();
        report_.message = decltype(Report::message)(error->what());
        report_.has_failed = true;
      }
      report_.is_done = true;
    } while (await_order());
    if (seat_.is_stopped && seat_.has_joined) check_is_shut_out();
  }

 private:
  [[nodiscard]] ManagerOptions options() const {
    ManagerOptions options = rank_.options(Mix::light_heap_bytes(rank_));
    options.timeout = patience;
    return options;
  }

  void build(UserBuffersManager manager) {
    mix_.emplace(rank_, std::move(manager), Mix::Weight::light, activity_);
    keepsakes_.emplace(mix_->manager(), mix_->parties().front(), mix_->parties().back());
    // Set-up may be slow, but from here on a stopped rank must be noticed soon.
    detail::Access::core(mix_->manager())->group().set_timeout(plan_.timeout);
    for (Party& party : mix_->parties()) party.comm.set_timeout(plan_.timeout);
  }

  void found() {
    build(UserBuffersManager(rank_.bootstrap(), options()));
    const std::vector<std::byte> blueprint = mix_->manager().blueprint();
    StoredBlueprint& stored = board_.blueprints[rank_.index()];
    if (blueprint.size() > stored.bytes.size()) throw std::length_error("too large a blueprint");
    std::ranges::copy(blueprint, stored.bytes.begin());
    stored.size = blueprint.size();
    seat_.has_joined = true;
  }

  void prepare_alone() {
    during(Phase::warming_up, [this] {
      const StoredBlueprint& stored = board_.blueprints[rank_.index()];
      build(UserBuffersManager::newcomer({stored.bytes.data(), stored.size}, options()));
      keepsakes_->warm_up(mix_->manager());
    });
  }

  bool await_order() {
    while (seat_.ordered_round == order_.round) {
      if (seat_.is_dismissed) return false;
      std::this_thread::sleep_for(500us);
    }
    order_ = seat_.order;
    step_ = 0;
    return true;
  }

  void run_round() {
    join();
    mix_->reseed(order_.seed);
    std::mt19937_64 common(order_.seed);
    const Strike& strike = order_.strike;
    // Only an error ends a round that has a strike.
    for (; strike.kind != Strike::Kind::none || step_ < strike.step; ++step_) {
      const bool is_due = step_ == strike.step;
      if (is_due && strike.kind == Strike::Kind::mismatch) disagree();
      if (is_due && strike.kind == Strike::Kind::abort && is_victim()) {
        mark_doomed(0s);
        mix_->parties()[order_.seed % mix_->parties().size()].comm.abort("it was struck");
      }
      const bool must_sleep = strike.aim == Phase::suspend || strike.aim == Phase::resume;
      if (common() % 32 == 0 || (is_due && must_sleep)) sleep(common());
      during(Phase::calls, [this] { report_.calls += mix_->step(); });
    }
  }

  void join() {
    if (order_.round == 1) {
      barrier();
    } else {
      during(seat_.has_joined ? Phase::recover : Phase::joining,
             [this] { mix_->manager().recover(rank_.bootstrap(), patience); });
      seat_.has_joined = true;
    }
    keepsakes_->check(order_.seed);
    report_.summed_at = Clock::now();
    report_.footprint = Footprint::of_this_process(rank_.on_gpu());
    report_.has_summed = true;
    barrier();  // No peer dies before this rank has measured.
  }

  void barrier() const {
    const test::Bytes mine(1);
    test::Bytes all(rank_.size());
    rank_.bootstrap().all_gather()(mine, all, patience);
  }

  void sleep(std::uint64_t seed) {
    const Contents contents = seed % 2 == 0 ? Contents::keep : Contents::discard;
    if (contents == Contents::discard) keepsakes_->forget_contents();
    during(Phase::suspend, [&] { mix_->manager().suspend(contents); });
    during(Phase::resume, [&] { mix_->manager().resume(); });
    keepsakes_->check(seed);
    ++report_.sleeps;
  }

  void disagree() {
    const test::Trial trial(rank_, mix_->manager(), {is_victim() ? 101U : 100U});
    if (is_victim()) mark_doomed(0s);
    (void)trial.run(mix_->parties().front().comm);
    throw std::logic_error("a sum succeeded although the ranks gave different counts");
  }

  /// The peers may have entered one barrier before they gave up on this process, but not two.
  void check_is_shut_out() {
    Communicator& comm = mix_->parties().front().comm;
    const auto error = test::error_from([&] {
      for (int call = 0; call < 2; ++call) comm.barrier(rank_.stream());
      comm.synchronize(rank_.stream());
    });
    if (!error) throw std::logic_error("its calls succeed although it has been replaced");
  }

  [[nodiscard]] bool is_victim() const { return order_.strike.victim == rank_.index(); }

  void mark_doomed(Clock::duration delay) {
    report_.struck_at = Clock::now() + delay;
    report_.is_doomed = true;
  }

  /// Shows the phase to the launcher, times it, and sets off a strike that aims at it.
  void during(Phase phase, const std::function<void()>& work) {
    const Strike& strike = order_.strike;
    auto& duration = board_.latest_durations[static_cast<int>(phase)];
    const auto start = Clock::now();
    seat_.phase = phase;
    if (strike.loses_a_rank() && is_victim() && phase == strike.aim && !report_.is_doomed &&
        (strike.aims_at_recovery() || step_ >= strike.step)) {
      const auto delay = std::chrono::round<Clock::duration>(duration.load() * strike.fraction);
      mark_doomed(delay);
      signal_self(strike.kind == Strike::Kind::kill ? SIGKILL : SIGSTOP, delay);
    }
    const std::optional<Error> error = test::error_from(work);
    seat_.phase = Phase::between;
    if (error) throw Error(*error);
    if (!seat_.is_stopped) duration = Clock::now() - start;
  }

  const Plan& plan_;
  Board& board_;
  Seat& seat_;
  Report& report_;
  Order order_;
  int step_ = 0;
  test::Rank rank_;
  std::atomic<unsigned> activity_ = 0;
  std::optional<Mix> mix_;
  std::optional<Keepsakes> keepsakes_;
};

}  // namespace

void work(const Plan& plan, Board& board, Seat& seat, int rank) {
  Worker(plan, board, seat, rank).run();
}

}  // namespace ub::soak
