#include "schedule/tile_numbers.hpp"

#include <algorithm>

#include "analysis/between_blocks.hpp"
#include "analysis/dependence.hpp"
#include "analysis/recompute.hpp"
#include "ir/access.hpp"
#include "ir/bands.hpp"
#include "ir/rewrite.hpp"

namespace hocket {
namespace {

constexpr std::int64_t kMostColumns = 1 << 24;  // so that the tiles of a band can be counted

bool is_along_first_axis(const Value* value, Opcode query) {
  return value->made_by(query) != nullptr && value->op->attributes.integer("axis") == 0;
}

// Whether it is the same at all times in all blocks, and is known by the time that this op runs.
bool is_settled_before(Value* value, const Op& op, const Memory& memory) {
  return std::ranges::all_of(backward_slice({value}).ops, [&](const Op* each) {
    const bool is_first = std::any_of(op.parent->ops.begin(), op.position, [&](const Op& x) { return &x == each; });
    return is_first && each->regions.empty() && !each->is(Opcode::BlockId) && may_recompute(*each, memory);
  });
}

// Whether the blocks share out the loop's steps, and only memory can show which of them takes which.
bool is_shared_out(const Kernel& kernel, const Op& loop, const Memory& memory) {
  if (!loop.is(Opcode::For) || loop.parent != kernel.body.get() || loop.results.size() > 0) return false;
  const auto has_order = [](const Op& op) { return op.is(Opcode::Print) || op.is(Opcode::Atomic); };
  return is_along_first_axis(loop.operands[2], Opcode::NumBlocks) &&
         is_settled_before(loop.operands[1], loop, memory) && !contains(loop, has_order);
}

// Values that are known before the loop, and whose sizes add up to the length of an axis that holds all that a store's
// view may reach. A slice that moves from step to step needs a stop that does not.
std::optional<Values> reach_of(const ViewParts& view, int axis, const Op& loop, const Memory& memory) {
  const auto is_known = [&](Value* x) { return is_settled_before(x, loop, memory); };
  const auto starts_alike = [&](const Op* store) {
    const ViewParts other = Access(*store).view;
    return axis < other.rank() && other.origin(axis) == view.origin(axis);
  };
  if (is_known(view.origin(axis)) && is_known(view.extent(axis))) {
    if (std::ranges::all_of(all_ops(loop.body(), Opcode::Store), starts_alike)) return Values{view.extent(axis)};
    return Values{view.origin(axis), view.extent(axis)};
  }
  const Op* length = view.extent(axis)->made_by(Opcode::Sub);
  if (length == nullptr || length->operands[1] != view.origin(axis)) return {};
  Value* stop = length->operands[0];
  for (Value* bound : stop->made_by(Opcode::Min) != nullptr ? stop->op->operands : Values{stop}) {
    if (is_known(bound)) return Values{bound};
  }
  return {};
}

// Whether all that the loop may store to is known before it.
bool knows_its_arrays(const Op& loop, const Memory& memory) {
  return std::ranges::all_of(all_ops(loop.body(), Opcode::Store), [&](const Op* store) {
    const ViewParts view = Access(*store).view;
    bool is_known = true;
    for (int k = 0; k < view.rank(); ++k)
      is_known &= reach_of(view, k, loop, memory) && is_settled_before(view.stride(k), loop, memory);
    return is_known;
  });
}

// Whether no such array overlaps itself, which only a launch can tell. Of any two long axes, one must step past the
// other.
Value* are_arrays_apart(const Op& loop, const Memory& memory, Inserter& at) {
  using enum Opcode;
  Value* all = at.boolean(true);
  for (const Op* store : all_ops(loop.body(), Store)) {
    const ViewParts view = Access(*store).view;
    const auto step = [&](int k) { return at.apply(Abs, {at.cast(view.stride(k), DType::I64)}); };
    const auto extent = [&](int k) {
      Value* sum = at.constant(DType::I64, 0);
      for (Value* term : reach_of(view, k, loop, memory).value_or(Values{}))
        sum = at.add(sum, at.apply(Abs, {at.cast(term, DType::I64)}));
      return sum;
    };
    const auto is_short = [&](int k) { return at.apply(Le, extent(k), 1); };
    const auto fits = [&](int k, int outer) {
      return at.apply(Or, {is_short(k), at.apply(Le, {at.mul(step(k), extent(k)), step(outer)})});
    };
    for (int p = 0; p < view.rank(); ++p) {
      all = at.apply(And, {all, at.apply(Or, {is_short(p), at.apply(Ne, step(p), 0)})});
      for (int q = 0; q < p; ++q) all = at.apply(And, {all, at.apply(Or, {fits(p, q), fits(q, p)})});
    }
  }
  return all;
}

// For a positive divisor. With any other, no number moves.
bool has_disjoint_steps(const Kernel& kernel, const TileNumber& tiles) {
  const Kernel copy = clone(kernel);
  const std::vector<Op*> originals = all_ops(*kernel.body);
  const std::vector<Op*> copies = all_ops(*copy.body);
  const auto copy_of = [&](const Op* op) { return copies[std::ranges::find(originals, op) - originals.begin()]; };
  Op& loop = *copy_of(tiles.source);
  Value* divisor = Inserter::before(loop).apply(Opcode::Max, copy_of(tiles.row->op)->operands[1], 1);
  for (const Value* part : {tiles.row, tiles.column}) copy_of(part->op)->operands[1] = divisor;
  return steps_are_disjoint(copy, loop);
}

}  // namespace

std::set<std::int64_t> TileNumber::axes_of(const Op& op) const {
  const auto is_whole = [&](const Op& each) { return &each != row->op && &each != column->op; };
  const Slice slice = backward_slice(op.operands, is_whole);
  std::set<std::int64_t> axes;
  if (slice.values.contains(row) || slice.values.contains(number)) axes.insert(0);
  if (slice.values.contains(column) || slice.values.contains(number)) axes.insert(1);
  return axes;
}

std::optional<TileNumber> find_tile_number(const Kernel& kernel) {
  std::vector<Op*> ids = all_ops(*kernel.body, Opcode::BlockId);
  std::erase_if(ids, [](const Op* id) { return !is_along_first_axis(id->result(), Opcode::BlockId); });
  if (ids.size() != 1 || ids[0]->parent != kernel.body.get()) return {};
  const Uses uses(*kernel.body);
  const Memory memory(kernel);
  TileNumber tiles{ids[0], ids[0]->result(), nullptr, nullptr};
  if (Op* loop = uses.only_user(tiles.number); loop != nullptr) {
    if (loop->operands[0] != tiles.number || !is_shared_out(kernel, *loop, memory)) return {};
    tiles = {loop, loop->body().arguments[0], nullptr, nullptr};
  }
  const Op* first_use = tiles.source->is(Opcode::For) ? tiles.source : nullptr;
  for (const auto& [op, operand] : uses.of(tiles.number)) {
    if (first_use == nullptr) first_use = ancestor_in(*kernel.body, op);
    if (op->is(Opcode::FloorDiv) && operand == 0) tiles.row = op->result();
    if (op->is(Opcode::Mod) && operand == 0) tiles.column = op->result();
  }
  if (tiles.row == nullptr || tiles.column == nullptr || tiles.row->op->operands != tiles.column->op->operands ||
      tiles.row->type != Type::scalar(DType::I32) || !is_settled_before(tiles.row->op->operands[1], *first_use, memory))
    return {};
  if (tiles.source->is(Opcode::For) && !(knows_its_arrays(*tiles.source, memory) && has_disjoint_steps(kernel, tiles)))
    return {};
  return tiles;
}

void renumber_in_bands(const Kernel& kernel, const TileNumber& tiles, std::int64_t band) {
  Op& source = *tiles.source;
  const std::vector<Use> readers = Uses(*source.parent).of(tiles.number);
  const bool is_loop = source.is(Opcode::For);
  Inserter at = Inserter::before(*ancestor_in(is_loop ? source.body() : *source.parent, readers[0].op));
  Value* count = is_loop ? source.operands[1] : at.value(Opcode::NumBlocks, {}, tiles.number->type, {{"axis", 0}});
  if (is_loop) {
    Inserter before = Inserter::before(source);
    count = before.apply(Opcode::Select,
                         {are_arrays_apart(source, Memory(kernel), before), count, before.constant(count->dtype(), 0)});
  }
  Value* across = tiles.row->op->operands[1];
  Value* bounded = at.apply(Opcode::Min, at.apply(Opcode::Max, across, 1), kMostColumns);
  Value* number = at.cast(tiles.number, DType::U32);
  Value* columns = at.cast(bounded, DType::U32);
  Value* rows = at.apply(Opcode::FloorDiv, {at.cast(count, DType::U32), columns});
  const auto [row, column] = place_in_bands(at, number, at.apply(Opcode::Max, rows, 1), columns, band);
  Value* moves = at.apply(Opcode::Lt, {number, at.mul(rows, columns)});
  Value* moved = at.cast(at.apply(Opcode::Select, {moves, at.add(at.mul(row, columns), column), number}), DType::I32);
  moved = at.apply(Opcode::Max, moved, 0);  // which it is, but later passes could not tell
  moved->name = tiles.number->name;
  for (const auto& [op, operand] : readers) op->operands[operand] = moved;
}

}  // namespace hocket
