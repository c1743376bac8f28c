#pragma once

#include <pybind11/pybind11.h>

namespace ub::pytorch {

/// Adds the class Reader.
void bind_reader(pybind11::module_& module);

}  // namespace ub::pytorch
