// For a rewrite that takes a part of an access.
#pragma once

#include "ir/access.hpp"
#include "ir/inserter.hpp"

namespace hocket {

// The index, along an axis of the view, that lies so much further on. One that wraps lay past every extent of its
// dtype, and stays out of range.
inline Value* moved_index(Inserter& at, const Access& access, int axis, Value* distance) {
  const DType dtype = access.view.extent(axis)->dtype() == DType::I64 ? DType::I64 : access.index(axis)->dtype();
  return at.add(at.cast(access.index(axis), dtype), at.cast(distance, dtype));
}

}  // namespace hocket
