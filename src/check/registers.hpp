// Checks that no register of a wgmma is touched while the product is in flight.
//
// This concerns one thread alone, so it is a plain dataflow problem on each role's code, over all of its paths.
// A product's result may only be moved, pinned, or accumulated into, until a wait has retired the product and a pin has
// then kept the compiler from moving its readers up. The op that computes a register operand may not run again until
// such a wait. Every batch of products needs a fence after the last pin.
#pragma once

#include "check/check.hpp"

namespace hocket::checker {

Verdict check_registers(const Kernel& machine);

}  // namespace hocket::checker
