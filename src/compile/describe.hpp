// Reads the launch plan and the report off a finished machine kernel.
#pragma once

#include "compile/generate.hpp"
#include "ir/remarks.hpp"

namespace hocket {

// Everything but the CUDA text.
Generated describe(const Kernel& machine, Remarks remarks);

}  // namespace hocket
