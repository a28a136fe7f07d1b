// What the instructions with a member mask share.
#pragma once

#include "emulate/machine.hpp"

namespace hocket::emulate {

// Warp::gather, for the lanes that a mask operand names.
bool gather_members(Warp& warp, Row mask);

}  // namespace hocket::emulate
