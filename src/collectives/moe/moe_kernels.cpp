#include "collectives/moe/combine.hpp"
#include "collectives/moe/dispatch.hpp"
#include "protocol/compile.hpp"

namespace ub::detail {

template struct Compiled<DispatchKernel>;
template struct Compiled<CombineKernel>;

}  // namespace ub::detail
