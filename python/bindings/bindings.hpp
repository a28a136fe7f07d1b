// The parts of hocket._core. Each file of this folder defines one, and module.cpp calls them in order.
#pragma once

#include <nanobind/nanobind.h>

namespace hocket {

namespace nb = nanobind;

// Kernel and DType, which the other parts take and return.
void bind_ir(nb::module_& module);

}  // namespace hocket
