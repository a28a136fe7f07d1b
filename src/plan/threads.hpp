// The threads of a kernel that has no roles.
#pragma once

#include "schedule/schedule.hpp"

namespace hocket {

// How many warps it has, and how many loads each thread starts together.
Schedule threads_for(const Kernel& kernel);

}  // namespace hocket
