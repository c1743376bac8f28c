#include <vector>

#include "bootstrap/threads.hpp"
#include "collectives/kernel/fused_packet.hpp"
#include "collectives/kernel/fused_two_shot.hpp"
#include "collectives/kernel/gather_packet.hpp"
#include "collectives/kernel/gather_two_shot.hpp"
#include "collectives/kernel/host_block.hpp"
#include "collectives/kernel/packet.hpp"
#include "collectives/kernel/two_shot.hpp"
#include "collectives/launcher.hpp"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace ub::detail {
namespace {

#ifdef __x86_64__

template <class Work>
[[gnu::target("avx2"), gnu::flatten]] void run_with_avx2(Work work) {
  work();
}

/// Programs switch on flush-to-zero for speed. Every rank must still get the same bits.
class StandardArithmetic {
 public:
  StandardArithmetic() {
    if (differs()) _mm_setcsr(standard);
  }
  StandardArithmetic(const StandardArithmetic&) = delete;
  StandardArithmetic& operator=(const StandardArithmetic&) = delete;
  ~StandardArithmetic() {
    if (differs()) _mm_setcsr(callers_);
  }

 private:
  static constexpr unsigned standard = _MM_MASK_MASK;
  [[nodiscard]] bool differs() const { return (callers_ & ~_MM_EXCEPT_MASK) != standard; }
  unsigned callers_ = _mm_getcsr();
};

#endif

template <class Work>
void compute(Work work) {
#ifdef __x86_64__
  const StandardArithmetic arithmetic;
  if (__builtin_cpu_supports("avx2")) return run_with_avx2(work);
#endif
  work();
}

void run_thread(HostBlock block, const Call& call) {
  const bool by_packets = call.plan.algorithm == Algorithm::packet;
  switch (call.operation) {
    case Operation::all_reduce:
    case Operation::reduce_scatter:
      return with_format(call.type, [&]<class Format>(Format /*format*/) {
        compute([&] {
          const Reduction<Format> reduction{{}, call.op, call.team.size};
          if (by_packets) return reduce_by_packets<2>(block, call, reduction);
          reduce_in_two_shots(block, call, reduction);
        });
      });
    case Operation::all_reduce_rms_norm:
      return with_norm_format(call.type, [&]<class Format>(Format /*format*/) {
        compute([&] {
          if (by_packets) return norm_by_packets<Format, 1, max_ranks, false>(block, call);
          norm_in_two_shots<Format, NoUnrolling>(block, call);
        });
      });
    default:
      if (by_packets) return gather_by_packets<2, max_ranks>(block, call);
      gather_in_two_shots(block, call);
  }
}

class HostLauncher final : public Launcher {
 public:
  explicit HostLauncher(int threads) : threads_(threads) {}

  void launch(const Call& call, Stream /*stream*/) override {
    const int rank = call.team.rank;
    if (call.plan.grid == 1 && threads_ == 1) return run_thread({only_block_, 0, 0, 1, rank}, call);
    std::vector<HostBlockState> blocks(call.plan.grid);
    run_together(blocks.size() * threads_, [&](std::size_t number) {
      const auto index = static_cast<int>(number) / threads_;
      run_thread({blocks[index], index, static_cast<int>(number) % threads_, threads_, rank}, call);
    });
  }

 private:
  int threads_;
  HostBlockState only_block_{};
};

}  // namespace

std::unique_ptr<Launcher> host_launcher(int threads_per_block) {
  return std::make_unique<HostLauncher>(threads_per_block);
}

}  // namespace ub::detail
