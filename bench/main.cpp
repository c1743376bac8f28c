#include <cstdlib>
#include <fstream>
#include <iostream>

#include <userbuffers/mpi.hpp>
#include <userbuffers/userbuffers.hpp>

#include "base/fail.hpp"
#include "base/names.hpp"
#include "numbers.hpp"
#include "results.hpp"
#include "start.hpp"
#include "tune.hpp"

namespace ub::bench {
namespace {

std::vector<Workload> workloads(const Flags& flags, int rank, int world_size) {
  std::vector<Workload> list;
  for (const DataType type : flags.types) {
    for (const ReduceOp op : flags.ops) {
      if (op == ReduceOp::premul_sum && is_integer(type)) continue;
      for (const int root : flags.roots) {
        const Workload empty{flags.operation, type,       op,       root, rank,
                             world_size,      flags.norm, flags.moe};
        for (const std::size_t size : flags.sizes) list.push_back(empty.with_size(size));
      }
    }
  }
  std::erase_if(
      list, [](const Workload& work) { return takes_rows(work.operation) && work.rows() == 0; });
  return list;
}

int run(const Flags& flags, bool is_speaker) {
  // Fails before the run if it cannot be written, and keeps an older file whole until the end.
  const bool writes_json = is_speaker && !flags.json_path.empty();
  if (writes_json && !std::ofstream(flags.json_path, std::ios::app)) {
    detail::fail_with_errno("opening " + flags.json_path);
  }

  MPI_Barrier(MPI_COMM_WORLD);
  const double start = MPI_Wtime();
  UserBuffersManager manager = start_manager();
  Communicator comm = start_communicator(manager);
  const double start_up = on_slowest_rank(MPI_Wtime() - start);
  const std::size_t fixed_memory = manager.usage().overhead;
  if (manager.backend() == Backend::host && (flags.replays > 0 || flags.before == Before::gemm)) {
    detail::fail(ErrorCode::invalid_argument, "{} needs the cuda backend, and this is the host",
                 flags.replays > 0 ? "-G" : "--gemm-between");
  }
  const std::unique_ptr<Platform> platform = make_platform(manager);
  const Baselines baselines = make_baselines(manager, comm, *platform, flags);

  Report report{.flags = flags,
                .baselines = baselines,
                .world_size = manager.world_size(),
                .backend = detail::name_of(manager.backend()),
                .job = name_job(*platform),
                .path = manager.describe(),
                .start_up_milliseconds = 1000 * start_up,
                .fixed_memory = fixed_memory,
                .rows = {}};
  if (is_speaker) print_head(report);
  for (const Workload& work : workloads(flags, manager.rank(), manager.world_size())) {
    report.rows.push_back(measure(work, baselines, *platform, flags));
    comm.check();
    if (is_speaker) print_row(report.rows.back());
  }
  if (is_speaker) print_foot(report);
  if (writes_json) {
    std::ofstream file(flags.json_path);
    write_json(report, file);
    if (!file.flush()) detail::fail_with_errno("writing " + flags.json_path);
  }
  return report.wrong() == 0 ? 0 : 1;
}

}  // namespace
}  // namespace ub::bench

int main(int argc, char** argv) {
  // NCCL can stall when it connects within its first calls. This is set before threads start.
  setenv("NCCL_RUNTIME_CONNECT", "0", 0);
  MPI_Init(&argc, &argv);
  int rank = 0;
  int world_size = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &world_size);
  int status = 1;
  try {
    const auto parsed = ub::bench::parse_flags(argc, argv, world_size, rank == 0);
    if (const auto* flags = std::get_if<ub::bench::Flags>(&parsed)) {
      status = ub::bench::run(*flags, rank == 0);
    } else if (const auto* tune_flags = std::get_if<ub::bench::TuneFlags>(&parsed)) {
      ub::bench::tune(*tune_flags);
      status = 0;
    } else {
      status = std::get<int>(parsed);
    }
  } catch (const std::exception& error) {
    std::cerr << "ub-bench: " + std::string(error.what()) + "\n";
    MPI_Abort(MPI_COMM_WORLD, status);
  }
  MPI_Finalize();
  return status;
}
