// Arrays of e2m1, whose elements lie two to a byte along the axis of stride 1.
//
// The language counts their elements, but the IR sees only their bytes. So every executor, and TMA, moves them as it
// does any other bytes, and a product can take a tile still packed.
#pragma once

#include "ir/builder/operations.hpp"

namespace hocket::language {

inline bool holds_nibbles(const Array& array) { return array.base->dtype() == DType::E2M1; }

// The elements in an array of bytes, which has an axis of stride 1.
Array as_nibbles(Builder& b, Array bytes, std::int64_t alias);

Value* load_nibbles(Builder& b, const Selection& from, const std::optional<Operand>& padding,
                    const AccessOptions& options);
void store_nibbles(Builder& b, const Selection& to, Value* tile, const AccessOptions& options);

}  // namespace hocket::language
