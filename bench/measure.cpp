#include "measure.hpp"

#include <mpi.h>

#include <algorithm>
#include <thread>

#include "case.hpp"
#include "watchdog.hpp"

namespace ub::bench {
namespace {

void line_up() { MPI_Barrier(MPI_COMM_WORLD); }

class Measurement {
 public:
  Measurement(const Workload& work, const Implementation& implementation, bool in_place,
              Case& bench_case, const Baselines& baselines, Platform& platform, const Flags& flags)
      : work_(work),
        implementation_(implementation),
        case_(bench_case),
        baselines_(baselines),
        platform_(platform),
        flags_(flags) {
    const Buffers first = in_place ? bench_case.in_place(implementation) : implementation.buffers;
    for (int pair = 0; pair < flags.rotation; ++pair) {
      pairs_.push_back(first.rotated(pair, work.bytes()));
    }
  }

  Timing run() {
    const bool in_place = pairs_.front().in_place;
    for (const Buffers& buffers : pairs_) case_.fill(implementation_, buffers);
    time(flags_.warm_up, 1, false);
    for (const Buffers& buffers : pairs_) {
      if (!in_place) case_.poison(implementation_, buffers);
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
      for (const Buffers& buffers : pairs_) {
        case_.poison(implementation_, buffers);
        case_.fill(implementation_, buffers);
      }
      time(flags_.rotation, 1, as_graph());
    }
    std::uint64_t wrong = 0;
    for (const Buffers& buffers : pairs_) {
      wrong += is_barrier(work_.operation) ? count_early_leavers()
                                           : case_.count_wrong(implementation_, buffers);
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
      for (int i = 0, pair = 0; i < calls; ++i) {
        baselines_.before_call(work_);
        implementation_.enqueue(pairs_[pair], work_);
        if (++pair == flags_.rotation) pair = 0;
      }
    };
    std::vector<double> times;
    const auto run_batches = [&](const Platform::Work& on_progress) {
      times = platform_.time(batch, samples, in_graph, before, on_progress);
      after();
    };
    if (implementation_.abort) {
      // Progress shows after each batch. A call may take some time slices, and move only 1 GB/s.
      const std::chrono::duration<double> call(0.1 + static_cast<double>(work_.bytes()) * 1e-9);
      watch(implementation_.name, stall_timeout + duration_cast<std::chrono::seconds>(call * calls),
            implementation_.abort, platform_, run_batches);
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
  const Implementation& implementation_;
  std::vector<Buffers> pairs_;
  Case& case_;
  const Baselines& baselines_;
  Platform& platform_;
  const Flags& flags_;
};

std::unique_ptr<Case> case_for(const Workload& work, Platform& platform) {
  if (is_moe(work.operation)) return moe_case(work, platform);
  return work.is_norm() ? norm_case(work, platform) : plain_case(work, platform);
}

}  // namespace

double on_slowest_rank(double time) {
  MPI_Allreduce(MPI_IN_PLACE, &time, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
  return time;
}

Row measure(const Workload& work, const Baselines& baselines, Platform& platform,
            const Flags& flags) {
  const std::unique_ptr<Case> bench_case = case_for(work, platform);
  Row row{work, {}};
  for (const Implementation& implementation : baselines.implementations) {
    Result& result = row.results.emplace_back();
    if (!implementation.supports(work)) continue;
    const auto run = [&](bool in_place) {
      return Measurement(work, implementation, in_place, *bench_case, baselines, platform, flags)
          .run();
    };
    result.out_of_place = run(false);
    if (implementation.works_in_place && has_in_place_form(work.operation)) {
      result.in_place = run(true);
    }
  }
  return row;
}

}  // namespace ub::bench
