#pragma once

#include <map>
#include <string>

#include <userbuffers/bootstrap.hpp>
#include <userbuffers/options.hpp>

namespace ub::pytorch {

/// The members' names, and values that are spelt as in the environment variables.
using OptionTexts = std::map<std::string, std::string>;

/// Collective, so that one rank's bad value is an error on all.
ManagerOptions parse_options(const OptionTexts& texts, const Bootstrap& bootstrap);

}  // namespace ub::pytorch
