// Prints machine IR as CUDA C++, op for op. It decides nothing.
//
// The text needs no header. It keeps the user's names, and a #line before each statement carries the user's lines into
// the PTX. The same IR always gives the same bytes.
#pragma once

#include <string>

#include "ir/kernel.hpp"

namespace hocket {

// Needs: shared memory is planned.
std::string emit_cuda(const Kernel& machine, bool bounded_waits);

std::string entry_name(const Kernel& kernel);

}  // namespace hocket
