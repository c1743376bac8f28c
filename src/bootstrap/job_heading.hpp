#pragma once

#include <optional>
#include <string>

#include "bootstrap/group.hpp"

namespace ub::detail {

/// What a rank brings to a job's speed.
struct Equipment {
  std::string gpu_name;  ///< Empty on the host backend.
  std::string gpu_uuid;
  std::optional<int> max_blocks;  ///< If the user has set it.
};

/// The heading of a job's section in a tuning table, such as "8 ranks on 8 x NVIDIA H200". Stored
/// tables are matched by it, so its wording is fixed. Collective.
std::string job_heading(Group& group, const Equipment& own);

}  // namespace ub::detail
