#include "lower/thread.hpp"

#include <algorithm>

#include "target/target.hpp"

namespace hocket {
namespace {

Ints tabulate(std::int64_t count, const std::function<std::int64_t(std::int64_t)>& element) {
  Ints values(count);
  for (std::int64_t i = 0; i < count; ++i) values[i] = element(i);
  return values;
}

}  // namespace

Thread::Thread(const Inserter& at, int first_warp, int warps, int barrier)
    : Inserter(at),
      warps_(warps),
      barrier_(barrier),
      lane_(value(Opcode::Lane, {}, Type::scalar(DType::I32))),
      warp_(warps == 1 ? i32(0) : value(Opcode::Warp, {}, Type::scalar(DType::I32), {{"first", first_warp}})) {
  lane_->name = "lane";
  if (warps > 1) warp_->name = "warp";
}

Type Thread::registers(DType dtype, std::int64_t count) {
  return Type::tile(dtype, count == 1 ? Shape{} : Shape{count});
}

Value* Thread::list(DType dtype, std::int64_t count, const std::function<std::int64_t(std::int64_t)>& element) {
  Ints values = tabulate(count, element);
  if (std::ranges::count(values, values[0]) == count) return constant(dtype, values[0]);
  return table(dtype, std::move(values));
}

Value* Thread::take(Value* x, std::int64_t count, const std::function<std::int64_t(std::int64_t)>& index) {
  if (x->type.rank() == 0) return x;
  if (const Op* splat = x->made_by(Opcode::Broadcast)) return splat->operands[0];
  if (const Op* inner = x->made_by(Opcode::Take);
      inner != nullptr && inner->operands[1]->op->attributes.has("values")) {
    const Ints& first = inner->operands[1]->op->attributes.ints("values");
    return take(inner->operands[0], count, [&](std::int64_t i) { return first[index(i)]; });
  }
  const Ints indices = tabulate(count, index);
  if (indices == tabulate(x->type.size(), std::identity{})) return x;
  Value* where = list(DType::I32, count, [&](std::int64_t i) { return indices[i]; });
  return value(Opcode::Take, {x, where}, where->type.with(x->dtype()));
}

Value* Thread::join(const Values& parts) {
  if (parts.size() == 1) return parts[0];
  std::int64_t count = 0;
  for (const Value* part : parts) count += part->type.size();
  return value(Opcode::Join, parts, registers(parts[0]->dtype(), count));
}

Value* Thread::map(const Op& op, const Values& operands) {
  Type type = op.result()->type.with(Shape{});
  for (const Value* operand : operands) {
    if (operand->type.rank() > 0) type.shape = operand->shape();
  }
  return value(op.opcode, operands, type, op.attributes);
}

Value* Thread::pick(Value* x, const Layout& from, const Layout& to, const Ints& origin) {
  if (from == to && origin.empty()) return x;
  return take(x, to.registers(), [&](std::int64_t i) {
    Ints at = to.coordinates(Owner::Register, i);
    for (std::size_t axis = 0; axis < origin.size(); ++axis) at[axis] += origin[axis];
    return from.holder(Owner::Register, at);
  });
}

Value* Thread::digit_of(const Digit& digit) {
  const bool of_lane = digit.owner == Owner::Lane;
  Value* above = apply(Opcode::FloorDiv, of_lane ? lane_ : warp_, digit.stride);
  return digit.stride * digit.size >= (of_lane ? kLanes : warps_) ? above : apply(Opcode::Mod, above, digit.size);
}

// Digits that are neighbours both in their owner's number and in the sum are taken together.
Value* Thread::weighted_sum(std::vector<PlacedDigit> digits) {
  std::ranges::sort(digits, {}, &PlacedDigit::weight);
  Value* sum = i32(0);
  for (auto next = digits.begin(); next != digits.end();) {
    PlacedDigit run = *next++;
    while (next != digits.end() && next->owner == run.owner && next->stride == run.stride * run.size &&
           next->weight == run.weight * run.size) {
      run.size *= next++->size;
    }
    sum = add(apply(Opcode::Mul, digit_of(run), run.weight), sum);
  }
  return sum;
}

Value* Thread::own_coordinate(const Layout& layout, int axis) {
  std::vector<PlacedDigit> digits = layout.digits();
  std::erase_if(digits, [&](const PlacedDigit& digit) {
    return digit.axis != axis || (digit.owner != Owner::Lane && digit.owner != Owner::Warp);
  });
  return weighted_sum(std::move(digits));
}

Value* Thread::register_coordinates(const Layout& layout, int axis, DType dtype) {
  return list(dtype, layout.registers(), [&](std::int64_t i) { return layout.coordinates(Owner::Register, i)[axis]; });
}

Value* Thread::coordinates(const Layout& layout, int axis) {
  return add(own_coordinate(layout, axis), register_coordinates(layout, axis));
}

Value* Thread::is_first(const Layout& layout, Owner owner) {
  if (layout.count(owner) == (owner == Owner::Lane ? kLanes : warps_)) return boolean(true);
  std::vector<PlacedDigit> digits = layout.digits();
  std::erase_if(digits, [&](const PlacedDigit& digit) { return digit.owner != owner; });
  for (PlacedDigit& digit : digits) digit.weight = digit.stride;
  return apply(Opcode::Eq, {owner == Owner::Lane ? lane_ : warp_, weighted_sum(std::move(digits))});
}

bool Thread::has_replicas(const Layout& layout) const {
  return layout.count(Owner::Lane) * layout.count(Owner::Warp) < std::int64_t{kLanes} * warps_;
}

Op& Thread::sync() {
  return warps_ == 1 ? op(Opcode::SyncWarp) : op(Opcode::Sync, {}, {}, {{"barrier", barrier_}, {"warps", warps_}});
}

void Thread::arrive_for_warp(Value* barrier, std::int64_t blocks) {
  if (blocks == 1) return when(apply(Opcode::Eq, lane_, 0), [&] { op(Opcode::Arrive, {barrier}); });
  when(apply(Opcode::Lt, lane_, blocks), [&] { op(Opcode::ArriveAt, {barrier, lane_}); });
}

Value* Thread::cursor(const Value* ring, const std::string& name) {
  Value* made = value(Opcode::Cursor, {}, Type::of(Kind::Cursor), {{"slots", ring->op->attributes.integer("slots")}});
  made->name = name;
  return made;
}

}  // namespace hocket
