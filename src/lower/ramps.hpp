// Arithmetic on integers that count up through a thread's registers from a round number.
//
// The C++ compiler is not told that the number is round. So it cannot see that `x / 24` or `x < 96` is the same in
// eight registers, and would repeat whatever follows from that; nor that `x % 24` counts up too, and that `x & 3` is a
// constant in each.
#pragma once

#include <functional>

#include "analysis/facts.hpp"
#include "lower/thread.hpp"

namespace hocket {

// The op's result, given the registers of its operands. `apply` makes it for some of them, element by element.
Value* follow_runs(Thread& thread, const Op& op, const Values& operands, const Layout& layout, const Facts& facts,
                   const std::function<Value*(const Values&)>& apply);

}  // namespace hocket
