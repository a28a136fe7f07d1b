// What the arithmetic that makes a float says of its size.
#pragma once

#include "ir/kernel.hpp"

namespace hocket {

// Whether each element is NaN or at most 1 in size, up to the error of an exponential.
bool is_at_most_one(const Value* value);

// Whether each element is NaN or at least about 2^-100, as `1 + exp(x)` and `maximum(x, 1e-10)` of f32 are.
bool is_far_from_zero(const Value* value);

// Whether each element is an integer's value, and so 0 or from 1 to 2^64 in size.
bool is_from_integer(const Value* value);

}  // namespace hocket
