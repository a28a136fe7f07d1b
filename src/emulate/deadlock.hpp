// Explains a deadlock: who waits for what.
#pragma once

#include <memory>
#include <vector>

#include "emulate/machine.hpp"

namespace hocket::emulate {

// Needs: no warp of these clusters can go on. Empty slots are allowed.
Fault deadlock_among(const std::vector<std::unique_ptr<Cluster>>& clusters);

}  // namespace hocket::emulate
