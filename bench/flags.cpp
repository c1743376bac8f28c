#include "flags.hpp"

#include <CLI/CLI.hpp>

#include <algorithm>
#include <optional>

#include <userbuffers/version.hpp>

#include "base/limits.hpp"
#include "base/names.hpp"
#include "base/quantities.hpp"
#include "workload.hpp"

namespace ub::bench {
namespace {

std::size_t size_from(const std::string& flag, const std::string& text) {
  const auto size = detail::parse_size(text);
  if (!size || *size > detail::max_bytes) {
    throw CLI::ValidationError(flag, '"' + text + "\" is not a size such as 8, 64K or 1G");
  }
  return *size;
}

struct Sweep {
  std::string first;
  std::string last;
  std::string step = "1M";
  int factor = 1;

  [[nodiscard]] std::vector<std::size_t> sizes() const {
    std::size_t from = first.empty() ? std::size_t{32} << 20 : size_from("-b", first);
    std::size_t to = last.empty() ? std::size_t{32} << 20 : size_from("-e", last);
    if (first.empty()) from = std::min(from, to);
    if (last.empty()) to = std::max(from, to);
    if (from > to) throw CLI::ValidationError("-b", first + " is more than -e " + last);
    const std::size_t increment = size_from("-i", step);
    if (factor == 1 && (increment == 0 || (to - from) / increment > 1'000'000)) {
      throw CLI::ValidationError("-i", step + " makes more than a million sizes");
    }
    std::vector<std::size_t> list;
    for (std::size_t size = from; size <= to;) {
      list.push_back(size);
      size = factor > 1 ? std::max<std::size_t>(size * factor, 1) : size + increment;
    }
    return list;
  }
};

/// The values whose name is `choice`, where "all" matches each.
template <class Enum, class Names>
std::vector<Enum> chosen(const std::string& flag, const std::string& choice, const Names& names) {
  std::vector<Enum> values;
  std::string known;
  for (std::size_t i = 0; i < names.size(); ++i) {
    if (choice == "all" || choice == names[i]) values.push_back(static_cast<Enum>(i));
    known += std::string(names[i]) + ", ";
  }
  if (values.empty()) throw CLI::ValidationError(flag, choice + " is not one of " + known + "all");
  return values;
}

}  // namespace

std::variant<Flags, int> parse_flags(int argc, char** argv, bool is_speaker) {
  Flags flags;
  Sweep sweep;
  std::string type = "float";
  std::string op = "sum";
  int per_process = 1;
  const CLI::Range positive(1, 1'000'000'000);
  const CLI::Range non_negative(0, 1'000'000'000);

  CLI::App app("Times a collective under mpirun, and checks every result.", "ub-bench");
  app.footer("The USERBUFFERS_ variables that ub-info lists apply here too.");
  app.set_version_flag("--version", version());
  app.add_option("collective", flags.collective, "What to time")
      ->required()
      ->check(CLI::IsMember({"all_reduce"}));
  app.add_option("-b,--minbytes", sweep.first, "The first size (32M). K, M and G are binary");
  app.add_option("-e,--maxbytes", sweep.last, "The last size (32M)");
  app.add_option("-i,--stepbytes", sweep.step, "What is added to each size (1M)");
  app.add_option("-f,--stepfactor", sweep.factor, "What each size is multiplied by, in place of -i")
      ->check(CLI::Range(1, 1 << 15));
  app.add_option("-n,--iters", flags.iterations, "Calls in a timed batch (20)")->check(positive);
  app.add_option("-w,--warmup_iters", flags.warm_up, "Calls before those (5)")->check(non_negative);
  app.add_option("-d,--datatype", type,
                 "float, half, bfloat16, double, int32, int64 or all (float)");
  app.add_option("-o,--op", op, "sum, avg, min, max or all (sum)");
  app.add_option("-c,--check", flags.check, "0 leaves results unchecked (1)");
  app.add_option("-G,--cudagraph", flags.replays, "Capture the batch, and replay it so often (0)")
      ->check(non_negative);
  app.add_option("-g,--ngpus", per_process, "GPUs for each process: 1")->check(CLI::Range(1, 1));
  app.add_option("-J,--json", flags.json_path, "Also write the results to this file");
  app.add_flag("--compare", flags.compare, "Also time NCCL or MPI, and a plain copy");
  app.add_flag("--outside-heap", flags.outside_heap, "Use ordinary memory, which has to be staged");

  try {
    app.parse(argc, argv);
    flags.sizes = sweep.sizes();
    flags.types = chosen<DataType>("-d", type, type_names());
    flags.ops = chosen<ReduceOp>("-o", op, detail::names_of(ReduceOp{}));
  } catch (const CLI::ParseError& error) {
    if (is_speaker) app.exit(error);
    return error.get_exit_code() == 0 ? 0 : 2;
  }
  return flags;
}

}  // namespace ub::bench
