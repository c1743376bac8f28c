#pragma once

#include <string>

#include "adapters/torch/operators.hpp"

namespace ub::pytorch {

/// The strings are the keyword-only arguments of the fused call's other operators, without and with
/// a quantisation.
void add_extended_norms(CollectiveOperators& operators, const std::string& options,
                        const std::string& scale_options);

}  // namespace ub::pytorch
