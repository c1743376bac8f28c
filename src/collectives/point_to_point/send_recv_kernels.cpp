#include "collectives/point_to_point/kernel.hpp"
#include "protocol/compile.hpp"

namespace ub::detail {

template struct Compiled<SendRecvKernel>;

}  // namespace ub::detail
