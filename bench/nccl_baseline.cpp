#include <mpi.h>
#include <nccl.h>

#include <array>
#include <atomic>
#include <filesystem>

#include "base/dynamic_library.hpp"
#include "base/fail.hpp"
#include "by_collective.hpp"
#include "cuda_check.hpp"
#include "implementation.hpp"
#include "numbers.hpp"
#include "parts.hpp"
#include "together.hpp"
#include "transport/nccl/api.hpp"
#include "watchdog.hpp"

namespace ub::bench {
namespace {

ncclDataType_t type_of(const Workload& work) {
  if (is_fp8(work.type) && !takes_op(work.operation)) return ncclUint8;
  constexpr std::array types{ncclFloat32,    ncclFloat16,    ncclBfloat16, ncclFloat64,
                             ncclInt32,      ncclInt64,      ncclInt8,     ncclUint8,
                             ncclFloat8e4m3, ncclFloat8e5m2, ncclNumTypes, ncclNumTypes,
                             ncclUint32,     ncclUint64};
  return types[static_cast<int>(work.type)];
}

/// NCCL needs sm_90 for that, on every rank. Collective.
bool reduces_fp8() {
  int device = 0;
  int major = 0;
  check(cudaGetDevice(&device));
  check(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device));
  MPI_Allreduce(MPI_IN_PLACE, &major, 1, MPI_INT, MPI_MIN, MPI_COMM_WORLD);
  return major >= 9;
}

class Nccl : public std::enable_shared_from_this<Nccl> {
 public:
  Nccl() = default;
  Nccl(const Nccl&) = delete;
  Nccl& operator=(const Nccl&) = delete;
  ~Nccl() {
    if (comm_ != nullptr) library_.find<decltype(ncclCommDestroy)>("ncclCommDestroy")(comm_);
  }

  [[nodiscard]] std::string describe() const {
    int version = 0;
    check(UB_REQUIRE(library_, ncclGetVersion)(&version));
    return fmt::format("NCCL {}.{}.{} ({})", version / 10000, version / 100 % 100, version % 100,
                       std::filesystem::weakly_canonical(library_.path()).string());
  }

  void connect() {
    int rank = 0;
    int size = 0;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    ncclUniqueId id{};
    together([&] {
      all_reduce_ = UB_REQUIRE(library_, ncclAllReduce);
      reduce_scatter_ = UB_REQUIRE(library_, ncclReduceScatter);
      all_gather_ = UB_REQUIRE(library_, ncclAllGather);
      broadcast_ = UB_REQUIRE(library_, ncclBroadcast);
      reduce_ = UB_REQUIRE(library_, ncclReduce);
      send_ = UB_REQUIRE(library_, ncclSend);
      receive_ = UB_REQUIRE(library_, ncclRecv);
      group_start_ = UB_REQUIRE(library_, ncclGroupStart);
      group_end_ = UB_REQUIRE(library_, ncclGroupEnd);
      create_op_ = UB_REQUIRE(library_, ncclRedOpCreatePreMulSum);
      destroy_op_ = UB_REQUIRE(library_, ncclRedOpDestroy);
      if (rank == 0) check(UB_REQUIRE(library_, ncclGetUniqueId)(&id));
    });
    MPI_Bcast(&id, sizeof id, MPI_BYTE, 0, MPI_COMM_WORLD);
    together([&] {
      ncclComm_t comm = nullptr;
      check(UB_REQUIRE(library_, ncclCommInitRank)(&comm, size, id, rank));
      comm_ = comm;
    });
  }

  /// From any thread. Kernels and calls that wait then return, and later calls throw.
  void abort() {
    if (ncclComm_t comm = comm_.exchange(nullptr)) {
      library_.find<decltype(ncclCommAbort)>("ncclCommAbort")(comm);
    }
  }

  /// Collective.
  std::shared_ptr<void> symmetric_window(std::size_t bytes) {
    bytes = (bytes / detail::nccl_window_alignment + 1) * detail::nccl_window_alignment;
    std::shared_ptr<void> memory;
    together([&] {
      void* data = nullptr;
      check(UB_REQUIRE(library_, ncclMemAlloc)(&data, bytes));
      memory.reset(data, UB_REQUIRE(library_, ncclMemFree));
    });
    ncclWindow_t window = nullptr;
    together([&] {
      check(UB_REQUIRE(library_, ncclCommWindowRegister)(comm(), memory.get(), bytes, &window,
                                                         NCCL_WIN_COLL_SYMMETRIC));
      if (window == nullptr) detail::fail(ErrorCode::unsupported, "NCCL gave a null window");
    });
    return {memory.get(),
            [self = shared_from_this(), memory, window,
             deregister = UB_REQUIRE(library_, ncclCommWindowDeregister)](void* /*data*/) mutable {
              if (ncclComm_t comm = self->comm_) deregister(comm, window);
              memory.reset();
            }};
  }

  /// Of the fused norm, it does the all-reduce.
  void enqueue(const Buffers& buffers, const Workload& work, cudaStream_t stream) const {
    const ncclDataType_t type = type_of(work);
    if (work.op != ReduceOp::premul_sum) {
      constexpr std::array ops{ncclSum, ncclAvg, ncclMin, ncclMax, ncclProd};
      return enqueue(buffers, work, type, ops[static_cast<int>(work.op)], stream);
    }
    std::uint64_t scale = bits_of(work.type, scale_of(work.op));
    ncclRedOp_t op{};
    check(create_op_(&op, &scale, type, ncclScalarHostImmediate, comm()));
    enqueue(buffers, work, type, op, stream);
    check(destroy_op_(op, comm()));
  }

 private:
  void enqueue(const Buffers& buffers, const Workload& work, ncclDataType_t type, ncclRedOp_t op,
               cudaStream_t stream) const {
    const void* input = buffers.input;
    void* output = buffers.output;
    const std::size_t count = work.count;
    by_collective(
        work.operation,
        [&](collective::AllReduce) {
          check(all_reduce_(input, output, count, type, op, comm(), stream));
        },
        [&](collective::ReduceScatter) {
          check(reduce_scatter_(input, output, count, type, op, comm(), stream));
        },
        [&](collective::AllGather) {
          check(all_gather_(input, output, count, type, comm(), stream));
        },
        [&](collective::Broadcast) {
          check(broadcast_(input, output, count, type, work.root, comm(), stream));
        },
        [&](collective::Reduce) {
          check(reduce_(input, output, count, type, op, work.root, comm(), stream));
        },
        [&](collective::Gather) { exchange_with_root(buffers, work, stream); },
        [&](collective::Scatter) { exchange_with_root(buffers, work, stream); },
        [&](collective::Barrier) {
          check(all_reduce_(input, output, 1, type, op, comm(), stream));
        },
        [&](collective::AllGatherRows) { gather_uneven(buffers, work, stream); },
        [&](collective::AllReduceRmsNorm) {
          check(all_reduce_(input, output, count, type, op, comm(), stream));
        },
        [&](collective::AllToAll) { exchange_with_peers(buffers, work, stream); },
        [&](collective::AllToAllV) { exchange_with_peers(buffers, work, stream); },
        [&](collective::SendRecv) { exchange_with_peers(buffers, work, stream); },
        [&](HalfOfMoe auto) {
          check(all_gather_(input, buffers.received, count, type, comm(), stream));
          check(reduce_scatter_(buffers.expert_rows, output, count, type, op, comm(), stream));
        },
        [&](collective::AllGatherV) { gather_uneven(buffers, work, stream); },
        [&](collective::ReduceScatterV) { reduce_uneven(buffers, work, type, op, stream); });
  }

  /// Each rank's part goes to or comes from the root, as in programs for NCCL before 2.28.
  void exchange_with_root(const Buffers& buffers, const Workload& work, cudaStream_t stream) const {
    const bool gathers = traits_of(work.operation).input == Holds::part;
    const std::size_t bytes = work.part(0).bytes;
    const auto move = [&](bool sends, std::size_t offset, int peer) {
      check(sends ? send_(buffers.input + offset, bytes, ncclInt8, peer, comm(), stream)
                  : receive_(buffers.output + offset, bytes, ncclInt8, peer, comm(), stream));
    };
    check(group_start_());
    for (int peer = 0; peer < work.world_size && work.rank == work.root; ++peer)
      move(!gathers, peer * bytes, peer);
    move(gathers, 0, work.root);
    check(group_end_());
  }

  void exchange_with_peers(const Buffers& buffers, const Workload& work,
                           cudaStream_t stream) const {
    const Parts sent = Parts::sent(work, work.rank);
    const Parts received = Parts::received(work);
    check(group_start_());
    for (int peer = 0; peer < work.world_size; ++peer) {
      if (const Workload::Part part = sent.in_bytes(peer); part.bytes > 0) {
        check(send_(buffers.input + part.offset, part.bytes, ncclInt8, peer, comm(), stream));
      }
      if (const Workload::Part part = received.in_bytes(peer); part.bytes > 0) {
        check(receive_(buffers.output + part.offset, part.bytes, ncclInt8, peer, comm(), stream));
      }
    }
    check(group_end_());
  }

  void reduce_uneven(const Buffers& buffers, const Workload& work, ncclDataType_t type,
                     ncclRedOp_t op, cudaStream_t stream) const {
    const Parts parts = Parts::owned(work);
    check(group_start_());
    for (int owner = 0; owner < work.world_size; ++owner) {
      const std::size_t count = parts.counts()[owner];
      if (count == 0) continue;
      std::byte* place = buffers.input + parts.in_bytes(owner).offset;
      // Only the root's output is written.
      check(reduce_(place, owner == work.rank ? buffers.output : place, count, type, op, owner,
                    comm(), stream));
    }
    check(group_end_());
  }

  void gather_uneven(const Buffers& buffers, const Workload& work, cudaStream_t stream) const {
    if (takes_rows(work.operation) && work.rows() % work.world_size == 0) {
      return check(
          all_gather_(buffers.input, buffers.output, work.part(0).bytes, ncclInt8, comm(), stream));
    }
    check(group_start_());
    for (int owner = 0; owner < work.world_size; ++owner) {
      const Workload::Part part = work.part(owner);
      if (part.bytes == 0) continue;
      std::byte* place = buffers.output + part.offset;
      check(broadcast_(owner == work.rank ? buffers.input : place, place, part.bytes, ncclInt8,
                       owner, comm(), stream));
    }
    check(group_end_());
  }

  [[nodiscard]] ncclComm_t comm() const {
    ncclComm_t live = comm_;
    if (live == nullptr) detail::fail(ErrorCode::system, "NCCL was aborted");
    return live;
  }

  void check(ncclResult_t result) const {
    if (result == ncclSuccess) return;
    detail::fail(ErrorCode::system, "NCCL: {}. {}",
                 UB_REQUIRE(library_, ncclGetErrorString)(result),
                 UB_REQUIRE(library_, ncclGetLastError)(nullptr));
  }

  detail::DynamicLibrary library_{"libnccl.so.2"};
  decltype(ncclAllReduce)* all_reduce_ = nullptr;
  decltype(ncclReduceScatter)* reduce_scatter_ = nullptr;
  decltype(ncclAllGather)* all_gather_ = nullptr;
  decltype(ncclBroadcast)* broadcast_ = nullptr;
  decltype(ncclReduce)* reduce_ = nullptr;
  decltype(ncclSend)* send_ = nullptr;
  decltype(ncclRecv)* receive_ = nullptr;
  decltype(ncclGroupStart)* group_start_ = nullptr;
  decltype(ncclGroupEnd)* group_end_ = nullptr;
  decltype(ncclRedOpCreatePreMulSum)* create_op_ = nullptr;
  decltype(ncclRedOpDestroy)* destroy_op_ = nullptr;
  std::atomic<ncclComm_t> comm_ = nullptr;
};

/// How NCCL does an operation, or null where it has a call of that name.
const char* stand_in_for(Operation operation) {
  if (is_barrier(operation)) return "its barrier is an all-reduce of one element";
  if (is_moe(operation)) return "it does an all-gather and a reduce-scatter of all tokens";
  if (is_pairwise(operation) || (has_root(operation) && has_parts(operation))) {
    return "it moves the parts by a group of sends and receives";
  }
  if (!has_parts(operation) || traits_of(operation).size == Size::count) return nullptr;
  return takes_op(operation) ? "it reduces unequal parts by a group of reduces"
                             : "it gathers unequal parts by a group of broadcasts";
}

}  // namespace

void add_nccl(Baselines& baselines, Platform& platform, const Flags& flags) {
  const auto nccl = std::make_shared<Nccl>();
  const Allocate ordinary = ordinary_memory(platform);
  const Allocate window = [&](std::size_t bytes) { return nccl->symmetric_window(bytes); };
  Implementation implementation{
      .name = "nccl",
      .role = Implementation::Role::peer,
      .enqueue = [nccl, stream = platform.stream()](
                     const Buffers& buffers,
                     const Workload& work) { nccl->enqueue(buffers, work, stream.handle()); },
      .supports =
          [has_fp8 = reduces_fp8()](const Workload& work) {
            return has_fp8 || !is_fp8(work.type) || !takes_op(work.operation);
          },
      .abort = [nccl] { nccl->abort(); },
      .family = Family::nccl};
  // Connecting every pair of GPUs can take far longer than a call.
  watch("NCCL's start-up", 3 * stall_timeout, implementation.abort, platform,
        [&](const auto& /*on_progress*/) {
          try {
            together([&] { baselines.nccl = nccl->describe(); });
            baselines.notes.push_back("nccl: " + baselines.nccl);
            nccl->connect();
            implementation.buffers = allocate_buffers(flags, ordinary);
            baselines.implementations.push_back(implementation);
            implementation.name = "nccl-window";
            implementation.buffers = allocate_buffers(flags, window, ordinary);
            baselines.implementations.push_back(implementation);
          } catch (const Error& error) {
            baselines.notes.push_back(
                fmt::format("{}: not timed: {}", implementation.name, error.what()));
          }
        });
  if (const char* way = stand_in_for(flags.operation))
    baselines.notes.push_back(fmt::format("nccl: {}", way));
}

}  // namespace ub::bench
