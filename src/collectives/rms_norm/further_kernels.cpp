#include "collectives/rms_norm/finalize.hpp"
#include "collectives/rms_norm/two_norms.hpp"
#include "protocol/compile.hpp"

namespace ub::detail {

template struct Compiled<FinalizeKernel>;
template struct Compiled<TwoNormsKernel>;

}  // namespace ub::detail
