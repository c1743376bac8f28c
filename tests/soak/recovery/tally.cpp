#include "soak/recovery/tally.hpp"

#include <algorithm>
#include <iostream>

#include "base/format.hpp"

namespace ub::soak {

void Tally::print() const {
  using namespace std::chrono_literals;
  std::cout << fmt::format("{:<9}", "strikes");
  for (const std::string_view name : phase_names) std::cout << fmt::format("{:>9}", name);
  for (std::size_t kind = 0; kind < strikes.size(); ++kind) {
    std::cout << fmt::format("\n{:<9}", Strike::kind_names[kind]);
    for (const int count : strikes[kind]) std::cout << fmt::format("{:>9}", count);
  }
  std::cout << '\n';
  if (std::vector sorted = outages; !sorted.empty()) {
    std::ranges::sort(sorted);
    std::cout << fmt::format(
        "from a kill to the first right sum: median {} ms, worst {} ms, of {} kills\n",
        sorted[sorted.size() / 2] / 1ms, sorted.back() / 1ms, sorted.size());
  }
  std::cout << fmt::format("{} recoveries, {} false time-outs, {} sleeps, {} calls: none wrong\n",
                           recoveries, false_timeouts, sleeps, calls);
}

}  // namespace ub::soak
