#include "collectives/rms_norm/local_norm.hpp"
#include "protocol/compile.hpp"

namespace ub::detail {

template struct Compiled<LocalNormKernel>;

}  // namespace ub::detail
