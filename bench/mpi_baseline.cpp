#include <mpi.h>

#include <algorithm>
#include <array>
#include <climits>
#include <cstring>
#include <string_view>

#include "base/limits.hpp"
#include "by_collective.hpp"
#include "implementation.hpp"
#include "parts.hpp"

namespace ub::bench {
namespace {

bool reduces(Operation operation) { return takes_op(operation) || is_moe(operation); }

MPI_Datatype type_of(const Workload& work) {
  MPI_Datatype none = MPI_DATATYPE_NULL;
  MPI_Datatype fp16 = reduces(work.operation) ? none : MPI_UINT16_T;
  MPI_Datatype fp8 = reduces(work.operation) ? none : MPI_UINT8_T;
  const std::array<MPI_Datatype, 14> types{
      MPI_FLOAT,   fp16, fp16, MPI_DOUBLE, MPI_INT32_T, MPI_INT64_T,  MPI_INT8_T,
      MPI_UINT8_T, fp8,  fp8,  none,       none,        MPI_UINT32_T, MPI_UINT64_T};
  return types[static_cast<int>(work.type)];
}

MPI_Op op_of(const Workload& work) {
  const std::array<MPI_Op, 6> ops{MPI_SUM, MPI_OP_NULL, MPI_MIN, MPI_MAX, MPI_PROD, MPI_OP_NULL};
  return ops[static_cast<int>(work.op)];
}

bool supports(const Workload& work) {
  const std::size_t messages = is_moe(work.operation) ? work.world_size : 1;
  return type_of(work) != MPI_DATATYPE_NULL && op_of(work) != MPI_OP_NULL &&
         messages * work.bytes() / size_in_bytes(work.type) <= INT_MAX;
}

/// As MPI takes them.
struct IntegerParts {
  explicit IntegerParts(const Parts& parts) {
    const auto narrow = [](std::size_t value) { return static_cast<int>(value); };
    std::ranges::transform(parts.counts(), counts.begin(), narrow);
    std::ranges::transform(parts.offsets(), offsets.begin(), narrow);
  }

  std::array<int, detail::max_world_ranks> counts{};
  std::array<int, detail::max_world_ranks> offsets{};
};

void gather_uneven(const void* input, void* output, const Workload& work) {
  const IntegerParts parts(Parts::owned(work));
  MPI_Allgatherv(input, parts.counts[work.rank], type_of(work), output, parts.counts.data(),
                 parts.offsets.data(), type_of(work), MPI_COMM_WORLD);
}

void exchange_uneven(const void* input, void* output, const Workload& work) {
  const IntegerParts sent(Parts::sent(work, work.rank));
  const IntegerParts received(Parts::received(work));
  MPI_Alltoallv(input, sent.counts.data(), sent.offsets.data(), type_of(work), output,
                received.counts.data(), received.offsets.data(), type_of(work), MPI_COMM_WORLD);
}

void broadcast(const Buffers& buffers, const Workload& work) {
  const bool copies = work.rank == work.root && !buffers.in_place;
  MPI_Bcast(copies ? buffers.input : buffers.output, static_cast<int>(work.count), type_of(work),
            work.root, MPI_COMM_WORLD);
  if (copies) std::memcpy(buffers.output, buffers.input, work.bytes());
}

/// Calls `run(name, function)`, where `function()` makes MPI's call for a workload.
void with_mpi_call(const Buffers& buffers, const Workload& work, auto run) {
  const void* input = buffers.in_place ? MPI_IN_PLACE : buffers.input;
  void* output = buffers.output;
  const int count = static_cast<int>(work.count);
  MPI_Datatype type = type_of(work);
  MPI_Comm world = MPI_COMM_WORLD;
  const bool is_root = work.rank == work.root;  // Only the root of a call may pass MPI_IN_PLACE.
  const auto all_reduce = [&] { MPI_Allreduce(input, output, count, type, op_of(work), world); };
  by_collective(
      work.operation, [&](collective::AllReduce) { run("MPI_Allreduce", all_reduce); },
      [&](collective::ReduceScatter) {
        run("MPI_Reduce_scatter_block",
            [&] { MPI_Reduce_scatter_block(input, output, count, type, op_of(work), world); });
      },
      [&](collective::AllGather) {
        run("MPI_Allgather",
            [&] { MPI_Allgather(input, count, type, output, count, type, world); });
      },
      [&](collective::Broadcast) { run("MPI_Bcast", [&] { broadcast(buffers, work); }); },
      [&](collective::Reduce) {
        run("MPI_Reduce", [&] {
          MPI_Reduce(is_root ? input : buffers.input, output, count, type, op_of(work), work.root,
                     world);
        });
      },
      [&](collective::Gather) {
        run("MPI_Gather", [&] {
          MPI_Gather(is_root ? input : buffers.input, count, type, output, count, type, work.root,
                     world);
        });
      },
      [&](collective::Scatter) {
        run("MPI_Scatter", [&] {
          MPI_Scatter(buffers.input, count, type,
                      is_root && buffers.in_place ? MPI_IN_PLACE : output, count, type, work.root,
                      world);
        });
      },
      [&](collective::Barrier) { run("MPI_Barrier", [&] { MPI_Barrier(world); }); },
      [&](collective::AllGatherRows) {
        run("MPI_Allgatherv", [&] { gather_uneven(input, output, work); });
      },
      [&](collective::AllReduceRmsNorm) { run("MPI_Allreduce", all_reduce); },
      [&](collective::AllToAll) {
        run("MPI_Alltoall", [&] { MPI_Alltoall(input, count, type, output, count, type, world); });
      },
      [&](collective::AllToAllV) {
        run("MPI_Alltoallv", [&] { exchange_uneven(input, output, work); });
      },
      [&](collective::SendRecv) {
        run("MPI_Sendrecv", [&] {
          MPI_Sendrecv(input, count, type, work.next_rank(), 0, output, count, type,
                       work.previous_rank(), 0, world, MPI_STATUS_IGNORE);
        });
      },
      [&](HalfOfMoe auto) {
        run("MPI_Allgather and MPI_Reduce_scatter_block", [&] {
          MPI_Allgather(input, count, type, buffers.received, count, type, world);
          MPI_Reduce_scatter_block(buffers.expert_rows, output, count, type, MPI_SUM, world);
        });
      },
      [&](collective::AllGatherV) {
        run("MPI_Allgatherv", [&] { gather_uneven(input, output, work); });
      },
      [&](collective::ReduceScatterV) {
        run("MPI_Reduce_scatter", [&] {
          const IntegerParts parts(Parts::owned(work));
          MPI_Reduce_scatter(input, output, parts.counts.data(), type, op_of(work), world);
        });
      });
}

void call(const Buffers& buffers, const Workload& work) {
  with_mpi_call(buffers, work, [](const char* /*name*/, auto function) { function(); });
}

}  // namespace

void add_mpi(Baselines& baselines, Platform& platform, const Flags& flags) {
  baselines.implementations.push_back(
      {.name = "mpi",
       .role = Implementation::Role::peer,
       .buffers = allocate_buffers(flags, ordinary_memory(platform)),
       .enqueue = call,
       .supports = supports,
       .scatters_to_front = takes_op(flags.operation),
       .family = Family::mpi});

  std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> version{};
  int length = 0;
  MPI_Get_library_version(version.data(), &length);
  const std::string_view text = version.data();
  std::string function;
  with_mpi_call({}, {flags.operation}, [&](const char* name, auto /*call*/) { function = name; });
  baselines.notes.push_back(
      "mpi: " + function + " of " + std::string(text.substr(0, text.find_first_of(",\n"))) +
      (reduces(flags.operation) ? ", which has no floats of 8 or 16 bits, no avg and no mulsum"
                                : ""));
}

}  // namespace ub::bench
