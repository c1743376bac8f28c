#pragma once

// What a CPU thread needs to run its part of a kernel.

#include <cfenv>
#include <cstdint>

#include "protocol/block/host_block.hpp"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace ub::detail {

// The register that holds a thread's rounding mode and flush-to-zero, and its usual value.
#ifdef __x86_64__
inline constexpr unsigned standard_mode = _MM_MASK_MASK;
inline unsigned float_mode() { return _mm_getcsr() & ~_MM_EXCEPT_MASK; }
inline void set_float_mode(unsigned mode) { _mm_setcsr(mode | (_mm_getcsr() & _MM_EXCEPT_MASK)); }

template <class Work>
[[gnu::target("avx2"), gnu::flatten]] void run_with_avx2(Work work) {
  work();
}
#elif defined(__aarch64__)
inline constexpr std::uint64_t standard_mode = 0;
inline std::uint64_t float_mode() {
  std::uint64_t mode = 0;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
inline void set_float_mode(std::uint64_t mode) {
  asm volatile("msr fpcr, %0" ::"r"(mode) : "memory");
}
#else
inline constexpr int standard_mode = FE_TONEAREST;
inline int float_mode() { return std::fegetround(); }
inline void set_float_mode(int mode) { std::fesetround(mode); }
#endif

/// Programs switch on flush-to-zero for speed. Every rank must still get the same bits.
class StandardArithmetic {
 public:
  StandardArithmetic() {
    if (callers_ != standard_mode) set_float_mode(standard_mode);
  }
  StandardArithmetic(const StandardArithmetic&) = delete;
  StandardArithmetic& operator=(const StandardArithmetic&) = delete;
  ~StandardArithmetic() {
    if (callers_ != standard_mode) set_float_mode(callers_);
  }

 private:
  decltype(float_mode()) callers_ = float_mode();
};

template <class Work>
void compute(Work work) {
  const StandardArithmetic arithmetic;
  // Under a sanitizer, the second copy would take minutes to build.
#if defined(__x86_64__) && !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
  if (__builtin_cpu_supports("avx2")) return run_with_avx2(work);
#endif
  work();
}

}  // namespace ub::detail
