// The tensor map for a view, and the coordinates of a box in it.
//
// The host makes a map, so it has only numbers that are known at launch. What the device alone knows of a view goes
// into the coordinates, by two means:
//
// A *shift* moves the box by any multiple of 16 bytes. It takes two more axes, with strides of 16 and 2^34 bytes and
// extents of 2^30, which together reach every address modulo 2^64. It stands for the view's origin, and for the axes
// that the tile does not walk, where the map cannot have them.
//
// A *window* stands for an axis whose extent the host does not know. It is as long as the box. A box with fewer live
// rows starts that much later in the window, so that the window's end clips it, and the shift moves it back.
#pragma once

#include <functional>

#include "analysis/contiguity.hpp"
#include "analysis/lists.hpp"
#include "lower/context.hpp"

namespace hocket {

// Why no map can serve the access, whose tile walks each of its long axes along one axis of the view; empty if one can.
std::string obstacle_to_tensor_map(const KernelContext& kernel, const Access& access, const Contiguity& found);

// Why such a map cannot pad packed 4-bit floats.
std::string obstacle_to_padding(const KernelContext& kernel, const Access& access, const Contiguity& found);

// Whether a box may lie partly before the start of the view's axis k, and partly after.
bool may_straddle_start(const KernelContext& kernel, const Access& access, int k, const Shape& box);

// What becomes of each axis of a view.
struct MapAxes {
  MapAxes(const KernelContext& kernel, const Access& access, int contiguous);

  std::vector<int> mapped;   // the contiguous one, the tile's others from the last, and the rest
  std::vector<int> windows;  // some of those
  std::vector<int> unmapped;
  bool is_shifted = false;
};

class Boxes {
 public:
  // Along `joined_axis` of the tile, a sender may take the boxes of a warp group as one. A window has room for that.
  Boxes(RoleContext& role, const Op& op, const SharedLayout& shared, const Shape& box, int joined_axis = -1);

  [[nodiscard]] Value* map() const { return map_; }

  // The axis of the map that stands for one of the tile.
  [[nodiscard]] std::optional<std::int64_t> axis_of_map(int axis) const;

  // Of the box whose first element has these coordinates in the tile.
  Values coordinates(const std::function<Value*(int axis)>& origin);

 private:
  [[nodiscard]] std::int64_t side(int k) const { return access_.tile_axis(k) < 0 ? 1 : box_[access_.tile_axis(k)]; }
  [[nodiscard]] std::int64_t window(int k) const;
  Value* declare(Value* x);
  void acquire_item(const RecordWord& address);
  Value* wide(const Value* x);
  Value* place_in_window(int k, Value* index, Value*& shift);
  void add_shift(Values& coordinates, Value* shift);
  Value* in_half_bytes(Value* index);
  void pick_item(Values& coordinates);

  RoleContext& role_;
  Access access_;
  Shape box_;
  int joined_axis_;
  MapAxes axes_;
  Value* map_;
  Value* item_ = nullptr;  // of a list
};

}  // namespace hocket
