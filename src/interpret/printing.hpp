// What a print op writes.
#pragma once

#include <string>

#include "interpret/elements.hpp"
#include "ir/kernel.hpp"

namespace hocket::interpreter {

std::string printed_text(const Op& print, const Operands& operands);

}  // namespace hocket::interpreter
