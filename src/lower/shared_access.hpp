// Moving tiles between registers and shared memory.
#pragma once

#include "layout/shared_layout.hpp"
#include "lower/thread.hpp"

namespace hocket {

struct SharedTile {
  Value* slot;
  Value* offset;  // in bytes, within the slot
  SharedLayout layout;
};

// The offset, before the swizzle, of the element at these coordinates.
Value* unswizzled_offset(Thread& thread, const SharedTile& tile, const Values& coordinates);

// The offset of each of this thread's elements, for the part of the tile that starts at `origin`.
Value* shared_offsets(Thread& thread, const SharedTile& tile, const Layout& layout, const Ints& origin = {});

Value* read_shared(Thread& thread, const SharedTile& tile, const Layout& layout, const Ints& origin = {});

// Only threads for which `acts` holds write. If the layout spans a warp, that must be the same for all its lanes.
void write_shared(Thread& thread, const SharedTile& tile, Value* registers, const Layout& layout, Value* acts,
                  bool has_stmatrix);

}  // namespace hocket
