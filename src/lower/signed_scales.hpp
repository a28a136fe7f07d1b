// An e4m3 scale has a sign, which tensor cores ignore.
#pragma once

#include <functional>

#include "lower/thread.hpp"

namespace hocket {

// Adds a product to the registers of a sum, with these registers of the left operand's scales and of the right's.
using ScaledProduct = std::function<Value*(Value* sum, const Values& scales)>;

// That product, for scales of any sign. A warp that holds a negative one multiplies four times, once for each pair of
// signs, with 0 for the scales of the other sign. Any other warp pays only for the test.
Value* with_signs_of_scales(Thread& thread, Value* sum, const Values& scales, const ScaledProduct& multiply);

}  // namespace hocket
