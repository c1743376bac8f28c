#pragma once

#include <map>
#include <string>

#include <userbuffers/options.hpp>

namespace ub::pytorch {

/// From the members' names, and values that are spelt as in the environment variables.
ManagerOptions parse_options(const std::map<std::string, std::string>& texts);

}  // namespace ub::pytorch
