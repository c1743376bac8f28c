#include <CLI/CLI.hpp>

#include <cstdlib>
#include <iostream>

#include "base/fail.hpp"
#include "soak/runs.hpp"
#include "support/expectations.hpp"

namespace ub::soak {
namespace {

/// The tests' reference numbers the nodes by letter, and the library by their lowest ranks.
std::string check_layout(const std::string& layout) {
  char next = 'a';
  for (const char node : layout) {
    if (node < 'a' || node > next) return "takes letters that first appear in order, such as aabb";
    if (node == next) ++next;
  }
  return next > 'b' && layout.size() <= 256 ? "" : "takes up to 256 ranks on several nodes";
}

int run(int argc, char** argv) {
  CLI::App app("Checks every result of a random mix of calls, or strikes ranks amid it.",
               "ub-soak");
  Plan plan;
  std::string layout;
  std::string backend = "host";
  std::string mapping = "ipc";
  std::uint64_t calls = 100'000;
  int faults = 0;
  int recoveries = 0;
  double timeout = 0;
  auto* ranks = app.add_option("--ranks", plan.world.size, "Processes on one node");
  ranks->check(CLI::Range(1, 16));
  app.add_option("--nodes", layout, "A letter for each rank's node")
      ->check(check_layout)
      ->excludes(ranks);
  app.add_option("--backend", backend)->check(CLI::IsMember({"host", "cuda"}));
  app.add_option("--mapping", mapping)->check(CLI::IsMember({"ipc", "nccl", "pinned"}));
  app.add_option("--seed", plan.seed);
  auto* length = app.add_option("--calls", calls, "On each rank")->check(CLI::PositiveNumber);
  auto* runs = app.add_option("--faults", faults, "Runs that kill or stop a rank. Never under MPS");
  runs->check(CLI::PositiveNumber)->excludes(length);
  app.add_option("--recoveries", recoveries, "Of one job, each after a strike. Never under MPS")
      ->check(CLI::PositiveNumber)
      ->excludes(length, runs);
  app.add_option("--timeout", timeout,
                 "In seconds: 60, and 2 for stopped ranks, or 0.2 in recoveries on the host")
      ->check(CLI::PositiveNumber);
  try {
    app.parse(argc, argv);
    if (faults + recoveries > 0 && plan.world.size == 1)
      throw CLI::ValidationError("--faults and --recoveries need two ranks");
    if (recoveries > 0 && mapping == "nccl")
      throw CLI::ValidationError("--recoveries needs the mapping ipc or pinned");
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }

  plan.world.backend = backend == "cuda" ? Backend::cuda : Backend::host;
  plan.world.mapping = mapping == "nccl" ? Mapping::nccl : Mapping::ipc;
  if (mapping == "pinned") plan.world.mapping = Mapping::pinned;
  plan.world.nodes = layout;
  if (!layout.empty()) plan.world.size = static_cast<int>(layout.size());
  const bool strikes = faults + recoveries > 0;
  if (timeout == 0 && recoveries > 0 && backend == "host") timeout = 0.2;
  if (timeout == 0) timeout = strikes ? 2 : 60;
  plan.timeout =
      std::chrono::ceil<std::chrono::milliseconds>(std::chrono::duration<double>(timeout));
  std::cout << std::unitbuf;
  ::setenv("UCX_NET_DEVICES", "lo", 0);
  if (strikes && backend == "cuda" && test::is_under_mps()) {
    detail::fail(ErrorCode::unsupported, "killing a client of MPS can harm the others");
  }
  if (recoveries > 0) return recover_often(plan, recoveries) ? 0 : 1;
  const bool is_well = faults > 0 ? campaign(plan, faults) : soak(plan, calls);
  return is_well ? 0 : 1;
}

}  // namespace
}  // namespace ub::soak

int main(int argc, char** argv) {
  try {
    return ub::soak::run(argc, argv);
  } catch (const std::exception& error) {
    std::cerr << "ub-soak: " << error.what() << '\n';
    return 1;
  }
}
