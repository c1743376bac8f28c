#include "tune.hpp"

#include <bit>
#include <iostream>
#include <thread>

#include <userbuffers/mpi.hpp>
#include <userbuffers/version.hpp>

#include "base/fail.hpp"
#include "base/quantities.hpp"
#include "base/settings.hpp"
#include "collectives/list.hpp"
#include "communicator/choice.hpp"
#include "crossover.hpp"
#include "measure.hpp"
#include "start.hpp"
#include "tuning_file.hpp"

namespace ub::bench {
namespace {

class Tuner {
 public:
  explicit Tuner(const TuneFlags& flags)
      : flags_(flags),
        manager_(start_manager({.network = Network::off, .tuning_table = "none"})),
        group_(mpi_bootstrap(MPI_COMM_WORLD), detail::setup_timeout({})),
        platform_(make_platform(manager_)),
        type_(flags.type.value_or(on_gpu() ? DataType::bf16 : DataType::f32)) {}

  void run() {
    if (manager_.world_size() == 1) {
      detail::fail(ErrorCode::invalid_argument,
                   "one rank has nothing to tune: use mpirun, with the ranks of your job");
    }
    on_first_rank("checking the table", [&] { check_table_file(flags_.path); });
    detail::TuningTable::Section section{name_job(*platform_)};
    section.comments = fmt::format("# ub-bench {}: {}, hidden {}, {}\n", version(),
                                   type_names()[static_cast<int>(type_)], flags_.hidden,
                                   on_gpu() ? "in graphs" : "eager");
    say(fmt::format("# Tuning for [{}]: microseconds a call", section.heading));
    detail::Collectives::for_each([&]<class C>(C /*collective*/) {
      if (C::traits.tuning_key != C::traits.name) return;
      if (const auto limit = find_limit(detail::operation_of<C>))
        section.limits[C::traits.tuning_key] = *limit;
    });
    on_first_rank("writing the table", [&] { add_section(flags_.path, section); });
    say("#\n# To use it, set USERBUFFERS_TUNING_TABLE to " +
        std::filesystem::absolute(flags_.path).string());
  }

 private:
  [[nodiscard]] bool on_gpu() const { return manager_.backend() == Backend::cuda; }

  void say(const std::string& line) const {
    if (manager_.rank() == 0) std::cout << line << '\n' << std::flush;
  }

  void on_first_rank(std::string_view step, const std::function<void()>& work) {
    group_.agree(step, [&] {
      if (manager_.rank() == 0) work();
    });
  }

  [[nodiscard]] bool fits_packets(const Workload& work) const {
    const int ranks = work.world_size;
    const std::size_t capacity = detail::default_sizing(manager_.backend(), ranks).packet_capacity;
    bool fits = false;
    detail::with_collective(work.operation, [&]<class C>(C /*collective*/) {
      if constexpr (!C::traits.tuning_key.empty()) {
        typename C::Parameters call{};
        if constexpr (std::same_as<typename C::Arguments, detail::PlainArguments>) {
          C::set_sizes(call, {.count = work.count, .type = work.type}, 0, ranks);
        } else {
          C::set_sizes(call, {norm_arguments({}, work)}, 0, ranks);
        }
        for (const auto& one : detail::estimates_of<C>(call, ranks)) {
          fits |= one && one->kind == Algorithm::packet && one->packet_bytes <= capacity;
        }
      }
    });
    return fits;
  }

  /// Sizes of 2, 3, 4, 6, 8... times 8 bytes, as far as the packet scratch reaches.
  [[nodiscard]] std::vector<Workload> workloads(Operation operation) const {
    const Workload empty{operation,
                         type_,
                         ReduceOp::sum,
                         has_root(operation) ? 0 : -1,
                         manager_.rank(),
                         manager_.world_size(),
                         {.hidden = flags_.hidden}};
    std::vector<Workload> list;
    for (std::size_t size = 16;; size += std::bit_floor(size) / 2) {
      const Workload work = empty.with_size(size);
      if (!fits_packets(work)) return list;
      if (work.bytes() > (list.empty() ? 0 : list.back().bytes())) list.push_back(work);
    }
  }

  /// Each algorithm has the GPU to itself, as a second communicator could get fewer blocks.
  std::vector<double> time_all(const std::vector<Workload>& works, Algorithm algorithm,
                               Buffers& buffers) {
    const Flags flags{.operation = works.front().operation,
                      .sizes = {works.back().bytes()},
                      .types = {type_},
                      .ops = {ReduceOp::sum},
                      .roots = {works.front().root},
                      .norm = works.front().norm,
                      .iterations = flags_.iterations,
                      .batches = flags_.batches,
                      .replays = on_gpu() ? flags_.batches : 0,
                      .json_path = {}};
    if (buffers.input == nullptr) buffers = allocate_in_heap(manager_, platform_->stream(), flags);
    const std::size_t overhead = manager_.usage().overhead;
    std::vector<double> times = time_with_new_communicator(works, algorithm, buffers, flags);
    // Its blocks are free once CUDA has let go of its graphs, a moment later.
    group_.agree("waiting for a communicator to end", [&] {
      const auto deadline = std::chrono::steady_clock::now() + group_.step_timeout();
      while (manager_.usage().overhead > overhead) {
        if (std::chrono::steady_clock::now() > deadline) {
          detail::fail(ErrorCode::timeout, "CUDA still holds its graphs");
        }
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
      }
    });
    return times;
  }

  std::vector<double> time_with_new_communicator(const std::vector<Workload>& works,
                                                 Algorithm algorithm, const Buffers& buffers,
                                                 const Flags& flags) {
    Communicator comm = start_communicator(manager_, {.algorithm = algorithm});
    const Baselines baselines{{ours(comm, buffers, platform_->stream())}, {}, {}};
    std::vector<double> times;
    for (const Workload& work : works) {
      const Result result = measure(work, baselines, *platform_, flags).results.front();
      comm.check();
      const Timing apart = result.out_of_place.value_or(Timing{});
      const Timing in_place = result.in_place.value_or(Timing{});
      if (apart.wrong != 0 || in_place.wrong != 0) {
        detail::fail(ErrorCode::system, "{} of {} bytes by {} gave a wrong result",
                     flags.collective(), work.bytes(), detail::name_of(algorithm));
      }
      times.push_back(std::sqrt(apart.microseconds * in_place.microseconds));
    }
    return times;
  }

  /// Nothing where not even one row fits the scratch.
  std::optional<std::size_t> find_limit(Operation operation) {
    const std::vector<Workload> works = workloads(operation);
    if (works.empty()) return std::nullopt;
    Buffers buffers;
    const std::vector<double> by_packets = time_all(works, Algorithm::packet, buffers);
    const std::vector<double> in_two_shots = time_all(works, Algorithm::two_shot, buffers);
    const std::string name = traits_of(operation).name;
    say(fmt::format("#\n# {:>20} {:>10} {:>10} {:>10}", "collective", "size", "packet",
                    "two-shot"));
    std::vector<Duel> duels;
    for (std::size_t i = 0; i < works.size(); ++i) {
      duels.push_back({works[i].bytes(), by_packets[i], in_two_shots[i]});
      say(fmt::format("{:>22} {:>10} {:>10.2f} {:>10.2f}", name, works[i].bytes(), by_packets[i],
                      in_two_shots[i]));
    }
    const std::size_t limit = crossover(duels);
    say(fmt::format("# {}: packets up to {}", name, detail::format_size(limit)));
    return limit;
  }

  const TuneFlags& flags_;
  UserBuffersManager manager_;
  detail::Group group_;
  std::unique_ptr<Platform> platform_;
  DataType type_;
};

}  // namespace

void tune(const TuneFlags& flags) { Tuner(flags).run(); }

}  // namespace ub::bench
