// The half of the verifier that knows what each op means.
#pragma once

#include <string_view>

#include "ir/kernel.hpp"

namespace hocket {

// Checks the types, regions and attribute values of one op. Ops of machine IR alone have no rules here.
//
// Needs: the op agrees with the op table, its operands are defined, and its regions end in yields.
void verify_typing(const Op& op, Levels level);

[[noreturn]] void reject(const Op& op, std::string_view rule);

}  // namespace hocket
