#include <cstdlib>
#include <fstream>
#include <iostream>

#include <userbuffers/mpi.hpp>
#include <userbuffers/userbuffers.hpp>

#include "base/fail.hpp"
#include "base/names.hpp"
#include "config.hpp"
#include "report.hpp"

namespace ub::bench {
namespace {

Field make_field(UserBuffersManager& manager, Communicator& comm, Platform& platform,
                 const Flags& flags) {
  const std::size_t bytes = flags.sizes.back() + 1;
  const Stream stream = platform.stream();
  if (!flags.outside_heap) manager.reserve(2 * (bytes + 256));
  const auto buffer = [&]() -> std::shared_ptr<void> {
    if (flags.outside_heap) return platform.allocate(bytes);
    const auto region = std::make_shared<Region>(manager.allocate(bytes, stream));
    return {region, region->data()};
  };

  Field field;
  field.contenders.push_back(
      {"userbuffers", Contender::Role::ours, buffer(), buffer(),
       [&comm, stream](const void* input, void* output, const Workload& work) {
         comm.all_reduce(input, output, work.count, work.type, stream, {.op = work.op});
       }});
  if (!flags.compare) return field;
  if (manager.backend() == Backend::host) {
    add_mpi(field, platform, bytes);
  } else {
#if UB_WITH_NCCL
    add_nccl(field, platform, bytes);
#else
    field.notes.emplace_back("nccl: not timed: this build found no nccl.h");
#endif
  }
  field.contenders.push_back({"copy", Contender::Role::floor, platform.allocate(bytes),
                              platform.allocate(bytes),
                              [&platform](const void* input, void* output, const Workload& work) {
                                platform.copy(output, input, work.bytes());
                              }});
  field.notes.emplace_back("copy: every rank copies the message once, within its own memory");
  return field;
}

int run(const Flags& flags, bool is_speaker) {
  // Fails before the run if it cannot be written, and keeps an older file whole until the end.
  const bool writes_json = is_speaker && !flags.json_path.empty();
  if (writes_json && !std::ofstream(flags.json_path, std::ios::app)) {
    detail::fail_with_errno("opening " + flags.json_path);
  }

  ManagerOptions options{.heap_size = 0};
  if (const char* device = std::getenv("USERBUFFERS_DEVICE"); device == nullptr || *device == 0) {
    options.device = Device::local_rank();
  }
  UserBuffersManager manager(mpi_bootstrap(MPI_COMM_WORLD), options);
  if (flags.replays > 0 && manager.backend() == Backend::host) {
    detail::fail(ErrorCode::invalid_argument, "-G needs the cuda backend, and this is the host");
  }
  Communicator comm(manager);
  const std::unique_ptr<Platform> platform = make_platform(manager);
  const Field field = make_field(manager, comm, *platform, flags);

  Report report{
      flags, field, manager.world_size(), detail::name_of(manager.backend()), manager.describe(),
      {}};
  if (is_speaker) print_head(report);
  for (const DataType type : flags.types) {
    for (const ReduceOp op : flags.ops) {
      const Pattern pattern(type, op, manager.rank(), manager.world_size());
      for (const std::size_t size : flags.sizes) {
        const Workload work{type, op, size / size_in_bytes(type)};
        report.rows.push_back(measure(work, pattern, field, *platform, flags));
        comm.check();
        if (is_speaker) print_row(report, report.rows.back());
      }
    }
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
  MPI_Init(&argc, &argv);
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  int status = 1;
  try {
    const auto parsed = ub::bench::parse_flags(argc, argv, rank == 0);
    const auto* flags = std::get_if<ub::bench::Flags>(&parsed);
    status = flags != nullptr ? ub::bench::run(*flags, rank == 0) : std::get<int>(parsed);
  } catch (const std::exception& error) {
    std::cerr << "ub-bench: " + std::string(error.what()) + "\n";
    MPI_Abort(MPI_COMM_WORLD, status);
  }
  MPI_Finalize();
  return status;
}
