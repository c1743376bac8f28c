#include <vector>

#include "bootstrap/threads.hpp"
#include "collectives/kernel/host_block.hpp"
#include "collectives/kernel/packet.hpp"
#include "collectives/launcher.hpp"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace ub::detail {
namespace {

template <class Format>
void run_block(HostBlock& block, const Call& call) {
  const Reduction<Format> reduction{{}, call.op, call.team.size};
  if (call.plan.algorithm == Algorithm::packet) {
    all_reduce_by_packets<2>(block, call, reduction);
  } else {
    all_reduce_in_two_shots(block, call, reduction);
  }
}

#ifdef __x86_64__

template <class Format>
[[gnu::target("avx2"), gnu::flatten]] void run_block_with_avx2(HostBlock& block, const Call& call) {
  run_block<Format>(block, call);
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

void run_thread(HostBlock block, const Call& call) {
  with_format(call.type, [&]<class Format>(Format /*format*/) {
#ifdef __x86_64__
    const StandardArithmetic arithmetic;
    if (__builtin_cpu_supports("avx2")) return run_block_with_avx2<Format>(block, call);
#endif
    run_block<Format>(block, call);
  });
}

class HostLauncher final : public Launcher {
 public:
  explicit HostLauncher(int threads) : threads_(threads) {}

  void all_reduce(const Call& call, Stream /*stream*/) override {
    if (call.plan.grid == 1 && threads_ == 1) return run_thread({only_block_, 0, 0, 1}, call);
    std::vector<HostBlockState> blocks(call.plan.grid);
    run_together(blocks.size() * threads_, [&](std::size_t number) {
      const auto index = static_cast<int>(number) / threads_;
      run_thread({blocks[index], index, static_cast<int>(number) % threads_, threads_}, call);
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
