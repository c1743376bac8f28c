#pragma once

#include <string>
#include <vector>

namespace ub::detail {

struct Gpu {
  std::string name;
  std::string uuid;  ///< As nvidia-smi spells it.
  std::size_t memory = 0;
  int major = 0;
  int minor = 0;
  int multiprocessors = 0;
};

struct GpuSurvey {
  std::vector<Gpu> gpus;   ///< By ordinal.
  std::string absence;     ///< Why there are none.
  bool is_broken = false;  ///< There may well be a GPU, but CUDA does not start.
  std::string driver;      ///< Its file and version, if it loaded.
};

/// What this process sees. Creates no context.
const GpuSurvey& survey_gpus();

/// The calling thread's current device, or 0. Creates no context.
int current_gpu();

}  // namespace ub::detail
