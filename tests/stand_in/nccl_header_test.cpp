// The stand-in declares NCCL's interface by itself. This compares that with nccl.h.

#include <gtest/gtest.h>
#include <nccl.h>

#include <cstddef>
#include <type_traits>
#include <utility>
#include <vector>

#include "adapters/nccl/abi.hpp"

namespace ub::detail::stand_in {
namespace {

/// How each value is passed: its size, and whether it is a pointer.
using Shape = std::vector<std::pair<std::size_t, bool>>;

template <class Returned, class... Parameters>
Shape shape_of(Returned (* /*function*/)(Parameters...)) {
  // NOLINTNEXTLINE(bugprone-sizeof-expression)
  return {{sizeof(Returned), false}, {sizeof(Parameters), std::is_pointer_v<Parameters>}...};
}

template <class Ours, class Theirs>
void expect_alike(const char* name, int& compared) {
  if constexpr (std::is_function_v<Theirs>) {
    EXPECT_EQ(shape_of<>(Ours{}), shape_of<>(static_cast<Theirs*>(nullptr))) << name;
    ++compared;
  }
}

}  // namespace
}  // namespace ub::detail::stand_in

// `::name` finds these only where nccl.h is too old to declare that function.
namespace absent {
#define UB_ABSENT(name, parameters, arguments) extern int nccl##name;
UB_NCCL_FUNCTIONS(UB_ABSENT)
}  // namespace absent
using namespace absent;

namespace ub::detail::stand_in {
namespace {

TEST(NcclAbi, EachFunctionTakesWhatNcclDeclares) {
  int compared = 0;
// NOLINTBEGIN(bugprone-macro-parentheses): they are part of a type
#define UB_COMPARE(name, parameters, arguments) \
  expect_alike<Result(*) parameters, decltype(::nccl##name)>(#name, compared);
  // NOLINTEND(bugprone-macro-parentheses)
  UB_NCCL_FUNCTIONS(UB_COMPARE)
  EXPECT_GE(compared, 26);  // Those of NCCL 2.27.
}

TEST(NcclAbi, TheNumbersAreNccls) {
  using Numbers = std::vector<int>;
  const auto number = [](Result result) { return static_cast<int>(result); };
  EXPECT_EQ(Numbers({number(Result::success), number(Result::system_error),
                     number(Result::invalid_argument), number(Result::invalid_usage),
                     number(Result::remote_error), number(Result::in_progress)}),
            Numbers({ncclSuccess, ncclSystemError, ncclInvalidArgument, ncclInvalidUsage,
                     ncclRemoteError, ncclInProgress}));
  EXPECT_EQ(Numbers({no_color, shrink_abort}), Numbers({NCCL_SPLIT_NOCOLOR, NCCL_SHRINK_ABORT}));
#ifdef NCCL_SUSPEND_MEM
  EXPECT_EQ(suspend_memory, NCCL_SUSPEND_MEM);
#endif
#ifdef NCCL_WIN_REQUIRED_ALIGNMENT  // NCCL 2.27 has no name for it.
  EXPECT_EQ(window_alignment, std::size_t{NCCL_WIN_REQUIRED_ALIGNMENT});
#endif
  // The other tests number types and ops in these orders.
  EXPECT_EQ(Numbers({ncclInt8, ncclUint8, ncclInt32, ncclUint32, ncclInt64, ncclUint64, ncclFloat16,
                     ncclFloat32, ncclFloat64, ncclBfloat16, ncclFloat8e4m3, ncclFloat8e5m2}),
            Numbers({0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11}));
  EXPECT_EQ(Numbers({ncclSum, ncclProd, ncclMax, ncclMin, ncclAvg}), Numbers({0, 1, 2, 3, 4}));
}

TEST(NcclAbi, ACommunicatorsConfigStartsAsNccls) {
#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 29, 0)
  EXPECT_EQ(offsetof(CommConfig, graph_usage_mode), offsetof(ncclConfig_t, graphUsageMode));
  EXPECT_LE(sizeof(CommConfig), sizeof(ncclConfig_t));
#else
  EXPECT_LT(sizeof(ncclConfig_t), sizeof(CommConfig));
#endif
}

TEST(NcclAbi, ACallsConfigStartsAsNccls) {
#ifdef NCCL_COLLCONFIG_INITIALIZER
  const ncclCollConfig_t config = NCCL_COLLCONFIG_INITIALIZER;
  EXPECT_EQ(config.magic, config_magic);
  EXPECT_EQ(offsetof(CallConfig, magic), offsetof(ncclCollConfig_t, magic));
  EXPECT_EQ(offsetof(CallConfig, vendor_options), offsetof(ncclCollConfig_t, ext));
  EXPECT_EQ(offsetof(CallConfig, algorithms), offsetof(ncclCollConfig_t, algSelection));
#else
  GTEST_SKIP() << "this nccl.h has no ncclCollConfig_t";
#endif
}

}  // namespace
}  // namespace ub::detail::stand_in
