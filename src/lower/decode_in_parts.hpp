// Lets a thread decode one part of a left operand while tensor cores multiply the part before.
//
// An operand that is unpacked from narrower elements takes about as long to make as to multiply, and four times the
// registers that its bytes do. So a wgmma that reads one goes a few instructions at a time, each part with its own
// arithmetic and its own commit. Two parts are in flight at most, and the others are still packed.
//
// Needs: machine IR with no dead code. Later waits count the product as one group, and so wait for no less than they
// did.
#pragma once

#include "ir/kernel.hpp"

namespace hocket {

void decode_in_parts(Kernel& machine);

}  // namespace hocket
