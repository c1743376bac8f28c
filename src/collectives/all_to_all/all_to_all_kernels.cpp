#include "collectives/all_to_all/all_to_all.hpp"
#include "protocol/compile.hpp"

namespace ub::detail {

template struct Compiled<AllToAllKernel>;

}  // namespace ub::detail
