#include "soak/recovery/crew.hpp"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <iostream>
#include <ranges>
#include <stdexcept>
#include <thread>

#include "soak/recovery/worker.hpp"
#include "soak/shared.hpp"

namespace ub::soak {

using namespace std::chrono_literals;

Crew::Crew(const Plan& plan) : plan_(plan), board_(share_with_children<Board>()) {}

Crew::~Crew() {
  std::erase_if(processes_, [](const Process& process) { return process.id == 0; });
  for (const Process& process : processes_) ::kill(process.id, SIGKILL);
  for (const Process& process : processes_) ::waitpid(process.id, nullptr, 0);
}

std::optional<int> Crew::free_seat() const {
  for (int number = 0; number < plan_.world.size + Board::spare_seats; ++number) {
    if (std::ranges::count(processes_, &board_->seats[number], &Process::seat) == 0) return number;
  }
  return std::nullopt;
}

void Crew::begin_round(std::uint64_t seed, const Strike& strike) {
  await([&] { return free_seat().has_value(); });
  board_->round = ++order_.round;
  order_.seed = seed;
  order_.strike = strike;
  for (Process& process : processes_) process.is_replaced = process.seat->is_stopped;
  std::vector<Process*> newcomers;
  for (int rank = 0; rank < plan_.world.size; ++rank) {
    if (order_.round > 1 && !is_lost(rank)) {
      std::construct_at(&board_->seats[order_.seats[rank]].report);
      continue;
    }
    order_.seats[rank] = free_seat().value();
    Seat* seat = std::construct_at(&board_->seats[order_.seats[rank]]);
    seat->phase = Phase::between;
    newcomers.push_back(&processes_.emplace_back(Process{0, rank, seat}));
  }
  for (const Process& process : processes_) {
    if (process.is_replaced) continue;
    process.seat->order = order_;
    process.seat->ordered_round = order_.round;
  }
  for (Process* process : newcomers) start(*process);
}

void Crew::start(Process& process) {
  const pid_t id = ::fork();
  if (id < 0) detail::fail_with_errno("fork");
  process.id = id;
  if (id != 0) return;
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  try {
    work(plan_, *board_, *process.seat, process.rank);
  } catch (const std::exception& error) {
    std::cerr << fmt::format("ub-soak: rank {}: {}\n", process.rank, error.what());
    std::exit(1);
  }
  std::exit(0);
}

void Crew::continue_the_replaced() {
  for (const Process& process : processes_) {
    if (process.is_replaced && !process.seat->is_dismissed.exchange(true))
      ::kill(process.id, SIGCONT);
  }
}

bool Crew::is_over(int rank) const {
  if (is_lost(rank)) return true;
  const Report& report = seat(rank).report;
  return report.is_done && !(report.is_doomed && order_.strike.loses_a_rank());
}

void Crew::await_first_sums() {
  await([&] {
    return std::ranges::all_of(std::views::iota(0, plan_.world.size), [&](int rank) {
      return seat(rank).report.has_summed || is_over(rank);
    });
  });
}

void Crew::await_end_of_round() {
  await([&] {
    return std::ranges::all_of(std::views::iota(0, plan_.world.size),
                               [&](int rank) { return is_over(rank); });
  });
}

void Crew::dismiss() {
  for (const Process& process : processes_) process.seat->is_dismissed = true;
  await([&] { return processes_.empty(); });
}

std::optional<int> Crew::reap(const Process& process) {
  int status = 0;
  if (::waitpid(process.id, &status, WNOHANG | WUNTRACED) <= 0) return std::nullopt;
  if (!WIFSTOPPED(status)) return status;
  // Any other stop is the user's, as by Ctrl-Z.
  if (process.seat->report.is_doomed && WSTOPSIG(status) == SIGSTOP)
    process.seat->is_stopped = true;
  return std::nullopt;
}

void Crew::check_end(const Process& process, int status) {
  const Seat& seat = *process.seat;
  const bool is_struck = seat.report.is_doomed && seat.order.strike.kind == Strike::Kind::kill;
  if (status == 0 || (is_struck && WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL)) return;
  throw std::runtime_error(fmt::format(
      "{} ended with {} {}", process.describe(), WIFSIGNALED(status) ? "signal" : "status",
      WIFSIGNALED(status) ? WTERMSIG(status) : WEXITSTATUS(status)));
}

std::string Crew::Process::describe() const {
  return fmt::format("{}rank {} (process {}, {})", is_replaced ? "the replaced " : "", rank, id,
                     seat->report.is_done
                         ? "after \"" + seat->report.message.str() + '"'
                         : std::string(phase_names[static_cast<int>(seat->phase.load())]));
}

void Crew::await(const std::function<bool()>& condition) {
  for (const auto deadline = Clock::now() + patience + 3 * plan_.timeout;;) {
    for (auto next = processes_.begin(); next != processes_.end();) {
      const Process process = *next;
      const auto status = reap(process);
      next = status ? processes_.erase(next) : std::next(next);
      if (!status) continue;
      process.seat->has_ended = true;
      check_end(process, *status);
    }
    if (condition()) return;
    if (Clock::now() > deadline) break;
    std::this_thread::sleep_for(1ms);
  }
  std::string message = "it hangs:";
  for (const Process& process : processes_) message += "\n  " + process.describe();
  throw std::runtime_error(message);
}

}  // namespace ub::soak
