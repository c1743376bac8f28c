#include <mpi.h>
#include <nccl.h>

#include <array>
#include <filesystem>

#include "base/dynamic_library.hpp"
#include "base/fail.hpp"
#include "contender.hpp"

namespace ub::bench {
namespace {

/// Runs `step` on every rank, and throws on all of them if it threw on any.
void together(const std::function<void()>& step) {
  std::string failure;
  try {
    step();
  } catch (const Error& error) {
    failure = error.what();
  }
  int failed = failure.empty() ? 0 : 1;
  MPI_Allreduce(MPI_IN_PLACE, &failed, 1, MPI_INT, MPI_MAX, MPI_COMM_WORLD);
  if (failed != 0) throw Error(ErrorCode::unsupported, failure.empty() ? "a rank failed" : failure);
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
      if (rank == 0) check(UB_REQUIRE(library_, ncclGetUniqueId)(&id));
    });
    MPI_Bcast(&id, sizeof id, MPI_BYTE, 0, MPI_COMM_WORLD);
    together([&] { check(UB_REQUIRE(library_, ncclCommInitRank)(&comm_, size, id, rank)); });
  }

  /// Collective.
  std::shared_ptr<void> symmetric_window(std::size_t bytes) {
    bytes = (bytes / NCCL_WIN_REQUIRED_ALIGNMENT + 1) * NCCL_WIN_REQUIRED_ALIGNMENT;
    std::shared_ptr<void> memory;
    together([&] {
      void* data = nullptr;
      check(UB_REQUIRE(library_, ncclMemAlloc)(&data, bytes));
      memory.reset(data, UB_REQUIRE(library_, ncclMemFree));
    });
    ncclWindow_t window = nullptr;
    together([&] {
      check(UB_REQUIRE(library_, ncclCommWindowRegister)(comm_, memory.get(), bytes, &window,
                                                         NCCL_WIN_COLL_SYMMETRIC));
      if (window == nullptr) detail::fail(ErrorCode::unsupported, "NCCL gave a null window");
    });
    return {memory.get(),
            [self = shared_from_this(), memory, window,
             deregister = UB_REQUIRE(library_, ncclCommWindowDeregister)](void* /*data*/) mutable {
              deregister(self->comm_, window);
              memory.reset();
            }};
  }

  void all_reduce(const void* input, void* output, const Workload& work, Stream stream) const {
    constexpr std::array types{ncclFloat32, ncclFloat16, ncclBfloat16,
                               ncclFloat64, ncclInt32,   ncclInt64};
    constexpr std::array ops{ncclSum, ncclAvg, ncclMin, ncclMax};
    check(all_reduce_(input, output, work.count, types[static_cast<int>(work.type)],
                      ops[static_cast<int>(work.op)], comm_, stream.handle()));
  }

 private:
  void check(ncclResult_t result) const {
    if (result == ncclSuccess) return;
    detail::fail(ErrorCode::system, "NCCL: {}. {}",
                 UB_REQUIRE(library_, ncclGetErrorString)(result),
                 UB_REQUIRE(library_, ncclGetLastError)(nullptr));
  }

  detail::DynamicLibrary library_{"libnccl.so.2"};
  decltype(ncclAllReduce)* all_reduce_ = nullptr;
  ncclComm_t comm_ = nullptr;
};

}  // namespace

void add_nccl(Field& field, Platform& platform, std::size_t bytes) {
  const auto nccl = std::make_shared<Nccl>();
  const auto enqueue = [nccl, stream = platform.stream()](const void* input, void* output,
                                                          const Workload& work) {
    nccl->all_reduce(input, output, work, stream);
  };
  std::string name = "nccl";
  try {
    together([&] { field.nccl = nccl->describe(); });
    field.notes.push_back("nccl: " + field.nccl);
    nccl->connect();
    field.contenders.push_back(
        {name, Contender::Role::peer, platform.allocate(bytes), platform.allocate(bytes), enqueue});
    name = "nccl-window";
    field.contenders.push_back({name, Contender::Role::peer, nccl->symmetric_window(bytes),
                                nccl->symmetric_window(bytes), enqueue});
  } catch (const Error& error) {
    field.notes.push_back(fmt::format("{}: not timed: {}", name, error.what()));
  }
}

}  // namespace ub::bench
