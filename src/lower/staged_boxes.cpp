#include "lower/staged_boxes.hpp"

#include <algorithm>
#include <bit>
#include <numeric>
#include <utility>

#include "layout/shared_layout.hpp"

namespace hocket {
namespace {

constexpr std::int64_t kBoxAlignment = 128;
constexpr std::int64_t kRowsOfPattern = 8;  // after which a swizzle starts again

// How many parts from this one on adjoin along the axis, and fit a box. Rows stay a power of two long, for the swizzle.
std::int64_t adjoining(const Staging& staging, const Layout::Parts& parts, std::int64_t first, int axis) {
  const Shape part = parts.within.shape();
  const std::int64_t longest = axis == staging.inner ? kWidestPanel / staging.element : kLongestSideOfBox;
  const std::int64_t most = std::min(
      {parts.origins.registers() - first, staging.bytes / staging.element / product(part), longest / part[axis]});
  Ints next = parts.origins.coordinates(Owner::Register, first);
  std::int64_t found = 1;
  for (; found < most; ++found) {
    next[axis] += part[axis];
    if (parts.origins.coordinates(Owner::Register, first + found) != next) break;
  }
  return axis == staging.inner ? static_cast<std::int64_t>(std::bit_floor(static_cast<std::uint64_t>(found))) : found;
}

std::vector<StagedBox> merged_parts(const Staging& staging, const Layout::Parts& parts) {
  std::vector<StagedBox> boxes;
  for (std::int64_t first = 0, taken = 1; first < parts.origins.registers(); first += std::exchange(taken, 1)) {
    StagedBox box{parts.origins.coordinates(Owner::Register, first), parts.within};
    for (int axis = 0; staging.may_merge && axis < box.within.rank() && taken == 1; ++axis) {
      taken = adjoining(staging, parts, first, axis);
      box.within.append(axis, taken, Owner::Register, box.within.registers());
    }
    boxes.push_back(std::move(box));
  }
  return boxes;
}

}  // namespace

Shape Staging::part_of(const Layout& layout) const {
  Shape part(layout.rank(), 1);
  part[inner] = std::gcd(layout.warp_run(inner), kWidestPanel / element);
  for (int axis = layout.rank() - 1; axis >= 0; --axis) {
    if (axis != inner) part[axis] = std::min(layout.warp_run(axis), bytes / element / product(part));
  }
  return part;
}

std::vector<StagedBuffer> Staging::buffers(const Layout::Parts& parts) const {
  std::vector<StagedBuffer> found;
  std::int64_t end = 0;
  for (StagedBox& box : merged_parts(*this, parts)) {
    const Shape shape = box.within.shape();
    const std::int64_t size = product(shape) * element;
    const std::int64_t alignment = std::max(kBoxAlignment, shape[inner] * element * kRowsOfPattern);
    box.offset = (end + alignment - 1) / alignment * alignment;
    if (found.empty() || box.offset + size > bytes) {
      found.emplace_back();
      box.offset = 0;
    }
    end = box.offset + size;
    found.back().push_back(std::move(box));
  }
  return found;
}

}  // namespace hocket
