#pragma once

#ifdef __CUDACC__
#define UB_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define UB_HOST_DEVICE inline
#endif

namespace ub::detail {

template <class T>
UB_HOST_DEVICE constexpr T divide_up(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T>
UB_HOST_DEVICE constexpr T round_up(T value, T multiple) {
  return divide_up(value, multiple) * multiple;
}

/// std::min and std::max, for device code too.
template <class T>
UB_HOST_DEVICE constexpr T least(T a, T b) {
  return b < a ? b : a;
}

template <class T>
UB_HOST_DEVICE constexpr T most(T a, T b) {
  return a < b ? b : a;
}

}  // namespace ub::detail
