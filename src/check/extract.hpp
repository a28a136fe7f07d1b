// From machine IR to its protocol.
#pragma once

#include "check/protocol.hpp"

namespace hocket::checker {

// Throws BeyondReach.
Protocol extract(const Kernel& machine, Terms& terms, Effort effort);

}  // namespace hocket::checker
