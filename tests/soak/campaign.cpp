#include <algorithm>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <set>
#include <thread>

#include "base/fail.hpp"
#include "soak/job.hpp"
#include "soak/mix.hpp"
#include "soak/runs.hpp"

namespace ub::soak {
namespace {

using namespace std::chrono_literals;

/// A death must be noticed in time, whatever the time-out.
constexpr auto deadline_for_kills = 2s;
constexpr auto timeout_for_kills = 60s;

/// What could outlive a process: the files of /dev/shm, and System V's segments.
std::set<std::string> shared_objects() {
  std::set<std::string> names;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator("/dev/shm", ignored)) {
    names.insert(entry.path());
  }
  std::ifstream segments("/proc/sysvipc/shm");
  for (std::string key, id, rest; segments >> key >> id && std::getline(segments, rest);) {
    names.insert("System V segment " + id);
  }
  return names;
}

Job start(const Plan& plan, std::uint64_t seed, std::chrono::milliseconds timeout) {
  return {plan.world.size, [&](const Bootstrap& bootstrap, Post& post) {
            const test::Rank rank(plan.world, bootstrap.rank(), [&] { return bootstrap; });
            for (Mix mix(rank, seed, timeout, post.activity);;) post.calls += mix.step();
          }};
}

/// Until the first calls have been made.
Clock::duration time_start_up(const Plan& plan) {
  const auto begun = Clock::now();
  Job job = start(plan, plan.seed, timeout_for_kills);
  job.wait([&] { return job.post(0).calls > 0 || job.status(0); }, begun + timeout_for_kills);
  if (job.post(0).calls == 0) {
    detail::fail(ErrorCode::system, "the job does not start: {}", job.post(0).message.str());
  }
  return Clock::now() - begun;
}

/// The calls amid which a run strikes. With no family, it strikes at any moment.
struct Aim {
  unsigned family;
  std::string_view name;
};

/// Runs take these in turn. Their number is odd, so that each meets both kills and stops.
constexpr std::array<Aim, 7> aims{{{0, "any moment"},
                                   {family::all_to_all, "all-to-alls"},
                                   {family::sends, "sends"},
                                   {0, "any moment"},
                                   {family::experts, "exchanges for experts"},
                                   {family::sub_group, "calls of sub-groups"},
                                   {0, "any moment"}}};

struct Fault {
  int victim;
  bool is_kill;
  Clock::duration moment;
  Aim aim;
};

/// Halts the victim again and again, until it stands in a call that the fault aims at. False if it
/// never does.
bool catch_victim(Job& job, const Fault& fault) {
  const Post& post = job.post(fault.victim);
  const auto deadline = Clock::now() + 60s;
  job.wait([&] { return post.calls > 0 || job.status(fault.victim); }, deadline);
  while (Clock::now() < deadline && !post.has_failed) {
    job.halt(fault.victim);
    if ((post.activity & fault.aim.family) != 0) return true;
    job.signal(fault.victim, SIGCONT);
    std::this_thread::sleep_for(1ms);
  }
  return false;
}

/// An allocation may be the first to hear of the fault, and then gives it as its reason.
bool tells_of(const Post& post, const Fault& fault) {
  if (post.culprit != fault.victim) return false;
  if (post.code != ErrorCode::invalid_state) {
    return post.code == (fault.is_kill ? ErrorCode::peer_lost : ErrorCode::timeout);
  }
  const std::string message(post.message.str());
  return message.starts_with("a collective has failed") &&
         message.find(fault.is_kill ? "has died" : "timed out") != std::string::npos;
}

struct Outcome {
  std::string complaints;
  bool was_in_set_up = false;
  unsigned families = 0;      ///< Of the calls in which the victim stood.
  Clock::duration slowest{};  ///< From the fault to the last survivor's error.
};

Outcome run_once(const Plan& plan, std::uint64_t seed, const Fault& fault) {
  Job job = start(plan, seed, fault.is_kill ? timeout_for_kills : plan.timeout);
  job.wait([] { return false; }, Clock::now() + fault.moment);
  Outcome outcome;
  if (fault.aim.family != 0 && !catch_victim(job, fault)) {
    outcome.complaints =
        fmt::format("\n  it was never seen there: {}", job.post(fault.victim).message.str());
    return outcome;
  }
  outcome.was_in_set_up = job.post(fault.victim).calls == 0;
  bool has_begun = true;  // A rank that is still starting CUDA notices nothing.
  for (int rank = 0; rank < plan.world.size; ++rank) has_begun &= job.post(rank).calls > 0;
  const auto struck = Clock::now();
  job.signal(fault.victim, fault.is_kill ? SIGKILL : SIGSTOP);
  for (int rank = 0; rank < plan.world.size; ++rank) {
    if (rank == fault.victim) continue;
    job.wait([&] { return job.status(rank).has_value(); }, struck + 3 * plan.timeout + 20s);
    const Post& post = job.post(rank);
    const auto delay = post.failed_at - struck;
    if (job.status(rank) != 0) {
      outcome.complaints +=
          fmt::format("\n  rank {} {}", rank, job.status(rank) ? "ended abnormally" : "hangs");
    } else if (fault.is_kill && has_begun && delay > deadline_for_kills) {
      outcome.complaints += fmt::format("\n  rank {} took {} ms to notice", rank, delay / 1ms);
    } else if (!tells_of(post, fault)) {
      outcome.complaints +=
          fmt::format("\n  rank {} has code {} for rank {}: {}", rank, static_cast<int>(post.code),
                      post.culprit, post.message.str());
    }
    outcome.slowest = std::max(outcome.slowest, delay);
  }
  outcome.families = job.post(fault.victim).activity;
  return outcome;
}

}  // namespace

bool campaign(const Plan& plan, int runs) {
  const Clock::duration start_up = time_start_up(plan);
  const std::set<std::string> before = shared_objects();
  std::mt19937_64 random(plan.seed);
  std::array<Clock::duration, 2> slowest{};
  int in_set_up = 0;
  std::array<int, aims.size()> hits{};
  int bad = 0;
  for (int run = 0; run < runs; ++run) {
    const Fault fault{static_cast<int>(random() % plan.world.size), run % 2 == 0,
                      start_up * static_cast<int>(random() % 3000) / 1000, aims[run % aims.size()]};
    const Outcome outcome = run_once(plan, random(), fault);
    in_set_up += outcome.was_in_set_up ? 1 : 0;
    for (std::size_t i = 0; i < aims.size(); ++i)
      hits[i] += (outcome.families & aims[i].family) != 0 ? 1 : 0;
    slowest[run % 2] = std::max(slowest[run % 2], outcome.slowest);
    if (outcome.complaints.empty()) continue;
    ++bad;
    std::cout << fmt::format("run {}, which {} rank {}, aimed at {}:{}\n", run,
                             fault.is_kill ? "killed" : "stopped", fault.victim, fault.aim.name,
                             outcome.complaints);
  }
  int left = 0;
  for (const std::string& name : shared_objects()) {
    if (before.contains(name)) continue;
    ++left;
    std::cout << "left behind: " << name << '\n';
  }
  std::cout << fmt::format(
      "{} runs, {} of them struck in set-up: {} went wrong, {} things left behind\n"
      "the slowest error came {} ms after a kill, and {} ms after a stop\n",
      runs, in_set_up, bad, left, slowest[0] / 1ms, slowest[1] / 1ms);
  for (std::size_t i = 0; i < aims.size(); ++i) {
    if (aims[i].family != 0) std::cout << fmt::format("{} struck amid {}\n", hits[i], aims[i].name);
  }
  return bad + left == 0;
}

}  // namespace ub::soak
