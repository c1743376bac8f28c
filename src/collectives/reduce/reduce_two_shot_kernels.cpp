#include "collectives/reduce/two_shot.hpp"
#include "protocol/compile.hpp"

namespace ub::detail {

template struct Compiled<TwoShotReduceKernel>;
template struct Compiled<UnevenReduceKernel>;

}  // namespace ub::detail
