#pragma once

#include <sys/types.h>

#include <list>

#include "soak/recovery/board.hpp"
#include "soak/runs.hpp"

namespace ub::soak {

/// The launcher's processes: one for each rank, and those that were stopped and have been replaced.
/// It throws if one of them hangs, or ends in a way that no strike explains.
class Crew {
 public:
  explicit Crew(const Plan& plan);
  Crew(const Crew&) = delete;
  Crew& operator=(const Crew&) = delete;
  /// Kills what is left.
  ~Crew();

  /// Starts a process for each rank that has none, and gives all their orders.
  void begin_round(std::uint64_t seed, const Strike& strike);
  /// Lets the replaced processes run on. Each must then get an error and end.
  void continue_the_replaced();
  /// Until all ranks have had a right sum, or the round is over.
  void await_first_sums();
  /// Until every rank is lost or waits for its next order.
  void await_end_of_round();
  /// Lets all processes end.
  void dismiss();

  [[nodiscard]] int round() const { return order_.round; }
  [[nodiscard]] const Seat& seat(int rank) const { return board_->seats[order_.seats[rank]]; }
  /// In the latest round.
  [[nodiscard]] bool is_lost(int rank) const {
    return seat(rank).has_ended || seat(rank).is_stopped;
  }
  [[nodiscard]] bool has_replaced_processes() const {
    return std::ssize(processes_) > plan_.world.size;
  }

 private:
  struct Process {
    pid_t id;  ///< 0 until it has started.
    int rank;
    Seat* seat;
    bool is_replaced = false;

    [[nodiscard]] std::string describe() const;
  };

  [[nodiscard]] std::optional<int> free_seat() const;
  void start(Process& process);
  [[nodiscard]] bool is_over(int rank) const;
  /// Notes a stop, or gives the wait status of a process that has ended.
  static std::optional<int> reap(const Process& process);
  static void check_end(const Process& process, int status);
  void await(const std::function<bool()>& condition);

  const Plan& plan_;
  std::shared_ptr<Board> board_;
  Order order_;
  std::list<Process> processes_;
};

}  // namespace ub::soak
