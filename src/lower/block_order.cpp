#include "lower/block_order.hpp"

namespace hocket {
namespace {

struct Division {
  Value* quotient;
  Value* remainder;
};

Division divide(Inserter& at, Value* x, Value* y) {
  return {at.apply(Opcode::FloorDiv, {x, y}), at.apply(Opcode::Mod, {x, y})};
}

// Blocks are numbered down the columns of a band, so that those that run together cover a compact patch. Odd bands are
// swept backwards, and so start on data that is still in L2.
std::pair<Value*, Value*> place_in_bands(Inserter& at, Value* number, Value* rows, Value* columns, std::int64_t band) {
  const auto [which, within] = divide(at, number, at.apply(Opcode::Mul, columns, band));
  Value* top = at.apply(Opcode::Mul, which, band);
  const auto [column, row] = divide(at, within, at.apply(Opcode::Min, at.apply(Opcode::Sub, {rows, top}), band));
  Value* mirrored = at.apply(Opcode::Sub, {at.apply(Opcode::Sub, columns, 1), column});
  Value* is_odd = at.apply(Opcode::Ne, at.apply(Opcode::And, which, 1), 0);
  return {at.add(top, row), at.apply(Opcode::Select, {is_odd, mirrored, column})};
}

}  // namespace

void loop_over_blocks(Inserter& at, const Op& blocks, const std::function<void(const Values&)>& body) {
  const Type i32 = Type::scalar(DType::I32);
  Values extents;
  for (int axis = 0; axis < 3; ++axis)
    extents.push_back(at.cast(at.value(Opcode::NumBlocks, {}, i32, {{"axis", axis}}), DType::U32));
  const std::int64_t down = blocks.attributes.integer("band_axis", 0);
  const std::int64_t across = blocks.attributes.integer("sweep_axis", 1);
  const std::int64_t outer = 3 - down - across;
  Value* plane = at.mul(extents[down], extents[across]);
  Value* total = at.cast(at.mul(plane, extents[outer]), DType::I32);

  Value* first = at.value(Opcode::ResidentId, {}, i32);
  at.for_loop(first, total, at.value(Opcode::ResidentCount, {}, i32), {}, [&](const Values& counter) {
    counter[0]->name = "block";
    Values place(3);
    const auto [layer, number] = divide(at, at.cast(counter[0], DType::U32), plane);
    place[outer] = layer;
    if (const std::int64_t band = blocks.attributes.integer("band"); band > 0) {
      std::tie(place[down], place[across]) = place_in_bands(at, number, extents[down], extents[across], band);
    } else {
      const auto [column, row] = divide(at, number, extents[down]);
      std::tie(place[down], place[across]) = std::pair(row, column);
    }
    for (Value*& coordinate : place) coordinate = at.cast(coordinate, DType::I32);
    body(place);
    return Values{};
  });
}

}  // namespace hocket
