#include "measure.hpp"

#include <mpi.h>

#include <algorithm>
#include <thread>

#include "trial.hpp"
#include "watchdog.hpp"

namespace ub::bench {
namespace {

void line_up() { MPI_Barrier(MPI_COMM_WORLD); }

class Measurement {
 public:
  Measurement(const Workload& work, const Contender& contender, bool in_place, Trial& trial,
              Platform& platform, const Flags& flags)
      : work_(work), contender_(contender), trial_(trial), platform_(platform), flags_(flags) {
    const Buffers first = in_place ? trial.in_place(contender) : contender.buffers;
    for (int turn = 0; turn < flags.rotation; ++turn) {
      turns_.push_back(first.rotated(turn, work.bytes()));
    }
  }

  Timing run() {
    const bool in_place = turns_.front().in_place;
    for (const Buffers& buffers : turns_) trial_.fill(contender_, buffers);
    time(flags_.warm_up, 1, false);
    for (const Buffers& buffers : turns_) {
      if (!in_place) trial_.poison(contender_, buffers);
    }
    std::vector<double> times = time(flags_.iterations, flags_.samples(), as_graph());
    std::ranges::sort(times);
    const auto percentile = [&](std::size_t percent) {
      return on_slowest_rank(times[times.size() * percent / 100] / flags_.iterations);
    };
    Timing timing{percentile(50), std::nullopt};
    if (times.size() >= 100) timing.tail = percentile(99);
    if (!flags_.check) return timing;

    if (in_place) {  // The timed calls have reduced each other's results.
      for (const Buffers& buffers : turns_) {
        trial_.poison(contender_, buffers);
        trial_.fill(contender_, buffers);
      }
      time(flags_.rotation, 1, as_graph());
    }
    std::uint64_t wrong = 0;
    for (const Buffers& buffers : turns_) {
      wrong += work_.operation == Operation::barrier ? count_early_leavers()
                                                     : trial_.count_wrong(contender_, buffers);
    }
    MPI_Allreduce(MPI_IN_PLACE, &wrong, 1, MPI_UINT64_T, MPI_SUM, MPI_COMM_WORLD);
    timing.wrong = wrong;
    return timing;
  }

 private:
  [[nodiscard]] bool as_graph() const { return flags_.replays > 0; }

  /// `before` runs just before the first call, and `after` when the last has finished.
  std::vector<double> time(
      int calls, int samples, bool in_graph, const Platform::Work& before = line_up,
      const Platform::Work& after = [] {}) {
    const auto batch = [&] {
      for (int i = 0, turn = 0; i < calls; ++i) {
        if (flags_.kernel_between) platform_.small_kernel();
        contender_.enqueue(turns_[turn], work_);
        if (++turn == flags_.rotation) turn = 0;
      }
    };
    std::vector<double> times;
    const auto run_batches = [&](const Platform::Work& on_progress) {
      times = platform_.time(batch, samples, in_graph, before, on_progress);
      after();
    };
    if (contender_.abort) {
      // Progress shows after each batch. A call may take some time slices, and move only 1 GB/s.
      const std::chrono::duration<double> call(0.1 + static_cast<double>(work_.bytes()) * 1e-9);
      watch(contender_.name, patience + duration_cast<std::chrono::seconds>(call * calls),
            contender_.abort, platform_, run_batches);
    } else {
      run_batches([] {});
    }
    return times;
  }

  /// Each rank in turn comes late to a barrier. The others tell it when they have left, and it
  /// counts those that do so before it enters.
  std::uint64_t count_early_leavers() {
    std::uint64_t early = 0;
    for (int late = 0; late < work_.world_size; ++late) {
      if (late != work_.rank) {
        time(1, 1, as_graph(), line_up,
             [&] { MPI_Send(nullptr, 0, MPI_BYTE, late, 0, MPI_COMM_WORLD); });
        continue;
      }
      std::vector<MPI_Request> words(work_.world_size - 1);
      const auto listen = [&] {
        for (MPI_Request& word : words) {
          MPI_Irecv(nullptr, 0, MPI_BYTE, MPI_ANY_SOURCE, 0, MPI_COMM_WORLD, &word);
        }
        line_up();
        for (int poll = 0; poll < 10; ++poll) {
          std::this_thread::sleep_for(std::chrono::milliseconds(1));
          int done = 0;
          for (MPI_Request& word : words) MPI_Test(&word, &done, MPI_STATUS_IGNORE);
        }
        early = std::ranges::count(words, MPI_REQUEST_NULL);
      };
      time(1, 1, as_graph(), listen);
      MPI_Waitall(static_cast<int>(words.size()), words.data(), MPI_STATUSES_IGNORE);
    }
    return early;
  }

  const Workload& work_;
  const Contender& contender_;
  std::vector<Buffers> turns_;
  Trial& trial_;
  Platform& platform_;
  const Flags& flags_;
};

}  // namespace

double on_slowest_rank(double time) {
  MPI_Allreduce(MPI_IN_PLACE, &time, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
  return time;
}

Row measure(const Workload& work, const Field& field, Platform& platform, const Flags& flags) {
  const std::unique_ptr<Trial> trial =
      work.is_norm() ? norm_trial(work, platform) : plain_trial(work, platform);
  Row row{work, {}};
  for (const Contender& contender : field.contenders) {
    Result& result = row.results.emplace_back();
    if (!contender.supports(work)) continue;
    result.out_of_place = Measurement(work, contender, false, *trial, platform, flags).run();
    if (contender.role != Contender::Role::floor && work.operation != Operation::barrier) {
      result.in_place = Measurement(work, contender, true, *trial, platform, flags).run();
    }
  }
  return row;
}

}  // namespace ub::bench
