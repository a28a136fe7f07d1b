// The operations that atomics, bulk reductions and warp reductions apply.
#pragma once

#include <cstdint>

#include "emulate/decoder.hpp"

namespace hocket::emulate {

enum class Reduction : uint8_t { Add, Min, Max, And, Or, Xor, Increment, Decrement, Exchange };

Reduction take_reduction(Decoder& decoder);

uint64_t reduce(Reduction reduction, Type type, uint64_t old, uint64_t operand);

}  // namespace hocket::emulate
