// Approximate divisions whose divisor cannot be extreme.
#pragma once

#include "lower/thread.hpp"

namespace hocket {

// The hardware's reciprocal takes and gives no subnormal, so a `full` division tests and scales each divisor first. An
// integer needs none of that, and a float that is far from zero needs no test. Null for any other op.
Value* divide_untested(Thread& thread, const Op& op, const Values& registers);

}  // namespace hocket
