#include "measure.hpp"

#include <mpi.h>

#include <algorithm>
#include <functional>
#include <numeric>

namespace ub::bench {
namespace {

void line_up() { MPI_Barrier(MPI_COMM_WORLD); }

class Measurement {
 public:
  Measurement(const Workload& work, const Pattern& pattern, Platform& platform, const Flags& flags)
      : work_(work),
        pattern_(pattern),
        platform_(platform),
        flags_(flags),
        // One more, so that an empty message still has an address.
        storage_(2 * work.bytes() + 1),
        input_(storage_.data(), work.bytes()),
        seen_(storage_.data() + work.bytes(), work.bytes()) {
    pattern.fill(input_);
  }

  Timing run(const Contender& contender, bool in_place) {
    void* input = contender.input.get();
    void* output = in_place ? input : contender.output.get();
    const auto calls = [&](int count) {
      return [&, count] {
        for (int i = 0; i < count; ++i) contender.enqueue(input, output, work_);
      };
    };
    const bool as_graph = flags_.replays > 0;

    platform_.upload(input, input_);
    platform_.time(calls(flags_.warm_up), 1, false, line_up);
    if (!in_place) platform_.poison(output, work_.bytes());
    std::vector<double> times =
        platform_.time(calls(flags_.iterations), flags_.samples(), as_graph, line_up);
    std::ranges::sort(times);
    Timing timing{times[times.size() / 2] / flags_.iterations, std::nullopt};
    MPI_Allreduce(MPI_IN_PLACE, &timing.microseconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    if (!flags_.check) return timing;

    if (in_place) {  // The timed calls have reduced each other's results.
      platform_.upload(input, input_);
      platform_.time(calls(1), 1, as_graph, line_up);
    }
    platform_.download(seen_, output);
    std::uint64_t wrong = count_wrong(contender.role);
    MPI_Allreduce(MPI_IN_PLACE, &wrong, 1, MPI_UINT64_T, MPI_SUM, MPI_COMM_WORLD);
    timing.wrong = wrong;
    return timing;
  }

 private:
  [[nodiscard]] std::uint64_t count_wrong(Contender::Role role) const {
    if (role != Contender::Role::floor) {
      return pattern_.count_wrong(seen_, role == Contender::Role::peer);
    }
    return std::transform_reduce(seen_.begin(), seen_.end(), input_.begin(), std::uint64_t{0},
                                 std::plus(), std::not_equal_to());
  }

  const Workload& work_;
  const Pattern& pattern_;
  Platform& platform_;
  const Flags& flags_;
  std::vector<std::byte> storage_;
  std::span<std::byte> input_;
  std::span<std::byte> seen_;
};

}  // namespace

Row measure(const Workload& work, const Pattern& pattern, const Field& field, Platform& platform,
            const Flags& flags) {
  Measurement measurement(work, pattern, platform, flags);
  Row row{work, {}};
  for (const Contender& contender : field.contenders) {
    Result& result = row.results.emplace_back();
    if (!contender.supports(work)) continue;
    result.out_of_place = measurement.run(contender, false);
    if (contender.role != Contender::Role::floor)
      result.in_place = measurement.run(contender, true);
  }
  return row;
}

}  // namespace ub::bench
