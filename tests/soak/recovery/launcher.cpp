// Draws the strikes of a run of recoveries, and judges each round. It never touches CUDA, since it
// forks the ranks.

#include <algorithm>
#include <iostream>
#include <random>
#include <stdexcept>

#include "base/format.hpp"
#include "soak/recovery/crew.hpp"
#include "soak/recovery/growth.hpp"
#include "soak/recovery/tally.hpp"

namespace ub::soak {
namespace {

using Kind = Strike::Kind;

constexpr int most_false_timeouts_in_a_row = 20;

/// Strikes come from this deck, shuffled anew each time, so that a short run has all of them too.
std::vector<Strike> full_deck() {
  std::vector<Strike> deck{{.kind = Kind::mismatch}, {.kind = Kind::abort}};
  for (const Phase aim : {Phase::calls, Phase::calls, Phase::calls, Phase::suspend, Phase::resume,
                          Phase::recover, Phase::joining}) {
    deck.push_back({.kind = Kind::kill, .aim = aim});
    deck.push_back({.kind = Kind::stop, .aim = aim});
  }
  for (const Phase aim : {Phase::calls, Phase::calls, Phase::warming_up})
    deck.push_back({.kind = Kind::kill, .aim = aim});
  return deck;
}

/// An allocation may be the first to hear of a time-out, and then gives it as its reason.
bool tells_of_timeout(const Report& report) {
  const std::string message = report.message.str();
  return report.code == ErrorCode::timeout || message.find("timed out") != std::string::npos ||
         message.find("did not arrive") != std::string::npos;
}

bool can_follow(const Strike& strike, ErrorCode code) {
  if (code == ErrorCode::mismatch) return strike.kind == Kind::mismatch;
  return code == ErrorCode::peer_lost || code == ErrorCode::timeout || code == ErrorCode::aborted ||
         code == ErrorCode::invalid_state;
}

class Launcher {
 public:
  explicit Launcher(const Plan& plan) : ranks_(plan.world.size), random_(plan.seed), crew_(plan) {}

  /// Rank 0 leads some steps of set-up, so it is spared in only one half of the run.
  bool run(int recoveries) {
    bool is_flat = run_stretch(ranks_ - 1, recoveries / 2);
    is_flat &= run_stretch(0, recoveries - 1);
    // The last recovery meets no strike.
    while (!play({.step = 32})) {
    }
    crew_.dismiss();
    tally_.print();
    return is_flat;
  }

  [[nodiscard]] std::string describe_round() const {
    return fmt::format("round {} (strike: {}, rank {}, {})", crew_.round(),
                       Strike::kind_names[static_cast<int>(strike_.kind)], strike_.victim,
                       phase_names[static_cast<int>(strike_.aim)]);
  }

 private:
  /// Strikes all ranks but `spared`, until the run has had so many recoveries.
  bool run_stretch(int spared, int recoveries) {
    std::vector<Footprint> samples;
    while (tally_.recoveries < recoveries || !is_hurt_) {
      const Strike strike = draw(spared);
      // A process that was replaced or has just been struck would sway the GPU's figure.
      const bool is_calm =
          !strike.aims_at_recovery() && !has_stopped_ && !crew_.has_replaced_processes();
      if (!play(strike)) deck_.push_back(strike);
      const Report& report = crew_.seat(spared).report;
      if (is_calm && report.has_summed) samples.push_back(report.footprint);
    }
    return stays_flat(spared, samples);
  }

  /// The ranks at which a strike can aim.
  [[nodiscard]] std::vector<int> targets(const Strike& strike, int spared) const {
    const auto is_new = [&](int rank) {
      return crew_.is_lost(rank) || !crew_.seat(rank).has_joined;
    };
    std::vector<int> ranks;
    if (strike.aims_at_recovery() && (!is_hurt_ || is_new(spared))) return ranks;
    for (int rank = 0; rank < ranks_; ++rank) {
      const bool fits = (strike.aim != Phase::recover || !is_new(rank)) &&
                        (strike.aim != Phase::joining || is_new(rank)) &&
                        (strike.aim != Phase::warming_up || crew_.is_lost(rank));
      if (fits && rank != spared) ranks.push_back(rank);
    }
    return ranks;
  }

  Strike draw(int spared) {
    for (;;) {
      const auto card = std::ranges::find_if(
          deck_, [&](const Strike& one) { return !targets(one, spared).empty(); });
      if (card == deck_.end()) {
        deck_ = full_deck();
        std::ranges::shuffle(deck_, random_);
        continue;
      }
      Strike strike = *card;
      deck_.erase(card);
      const std::vector<int> ranks = targets(strike, spared);
      strike.victim = ranks[random_() % ranks.size()];
      // A replaced process needs calls to write into.
      strike.step = static_cast<int>(random_() % 8) + (has_stopped_ ? 8 : 0);
      strike.fraction = std::uniform_real_distribution()(random_);
      return strike;
    }
  }

  /// Gives false if a time-out ended the round before its strike.
  bool play(const Strike& strike) {
    strike_ = strike;
    crew_.begin_round(random_(), strike);
    // A stopped rank wakes either during the recovery, or amid the calls that follow.
    if (random_() % 4 != 0) crew_.await_first_sums();
    crew_.continue_the_replaced();
    crew_.await_end_of_round();
    count_recovery();

    const Seat& victim = crew_.seat(strike.victim);
    has_stopped_ = victim.is_stopped;
    const bool has_failed = check_errors(victim.report.is_doomed);
    if (victim.report.is_doomed) {
      const Phase phase = strike.loses_a_rank() ? victim.phase.load() : Phase::calls;
      ++tally_.strikes[static_cast<int>(strike.kind)][static_cast<int>(phase)];
      is_hurt_ = true;
      killed_at_.reset();
      if (strike.kind == Kind::kill) killed_at_ = victim.report.struck_at;
    } else if (has_failed) {
      ++tally_.false_timeouts;
      if (++false_timeouts_in_a_row_ <= most_false_timeouts_in_a_row) return false;
      throw std::runtime_error("every round times out; try a longer --timeout" + errors());
    }
    false_timeouts_in_a_row_ = 0;
    return true;
  }

  void count_recovery() {
    tally_.calls += crew_.seat(0).report.calls;
    tally_.sleeps += crew_.seat(0).report.sleeps;
    Clock::time_point latest;
    for (int rank = 0; rank < ranks_; ++rank) {
      const Report& report = crew_.seat(rank).report;
      if (!report.has_summed) return;
      latest = std::max(latest, report.summed_at);
    }
    if (std::exchange(is_hurt_, false)) ++tally_.recoveries;
    if (const auto killed_at = std::exchange(killed_at_, std::nullopt))
      tally_.outages.push_back(latest - *killed_at);
  }

  /// Throws on an error that neither the strike nor a time-out explains. Gives whether any came.
  [[nodiscard]] bool check_errors(bool is_struck) const {
    bool has_failed = false;
    bool is_explained = is_struck;
    bool do_codes_fit = true;
    for (int rank = 0; rank < ranks_; ++rank) {
      const Report& report = crew_.seat(rank).report;
      if (!report.is_done || !report.has_failed) continue;
      has_failed = true;
      is_explained |= tells_of_timeout(report);
      do_codes_fit &= can_follow(strike_, report.code);
    }
    if (has_failed && !(is_explained && do_codes_fit))
      throw std::runtime_error("no strike explains these errors:" + errors());
    return has_failed;
  }

  [[nodiscard]] std::string errors() const {
    std::string text;
    for (int rank = 0; rank < ranks_; ++rank) {
      const Report& report = crew_.seat(rank).report;
      if (!report.is_done || !report.has_failed) continue;
      text += fmt::format("\n  rank {} has code {}: {}", rank, static_cast<int>(report.code),
                          report.message.str());
    }
    return text;
  }

  int ranks_;
  std::mt19937_64 random_;
  Crew crew_;
  std::vector<Strike> deck_;
  Strike strike_;
  Tally tally_;
  bool is_hurt_ = false;      ///< A strike has fallen since all ranks last had a right sum.
  bool has_stopped_ = false;  ///< The latest round stopped a rank.
  std::optional<Clock::time_point> killed_at_;
  int false_timeouts_in_a_row_ = 0;
};

}  // namespace

bool recover_often(const Plan& plan, int recoveries) {
  Launcher launcher(plan);
  try {
    return launcher.run(recoveries);
  } catch (const std::exception& error) {
    std::cout << launcher.describe_round() << " went wrong: " << error.what() << '\n';
    return false;
  }
}

}  // namespace ub::soak
