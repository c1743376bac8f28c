#include "collectives/all_to_all/all_to_all.hpp"
#include "protocol/compile.hpp"

namespace ub::detail {

template struct Compiled<AllToAllKernel>;
template struct Compiled<AllToAllPacketKernel>;
template struct Compiled<TwoShotAllToAllKernel>;

}  // namespace ub::detail
