#include "lower/context.hpp"

#include <algorithm>

#include "lower/casts.hpp"
#include "lower/quotients.hpp"
#include "lower/ramps.hpp"

namespace hocket {
namespace {

constexpr int kDeepestRedoing = 8;

// As the mask of a loop's steps does, if they divide its length.
bool always_holds(const Op& test, const Facts& facts) {
  if ((!test.is(Opcode::Lt) && !test.is(Opcode::Le)) || !is_index(test.operands[0]->dtype())) return false;
  const std::int64_t most = facts.of(test.operands[0]).max;
  const std::int64_t least = facts.of(test.operands[1]).min;
  return test.is(Opcode::Lt) ? most < least : most <= least;
}

}  // namespace

Value* KernelContext::declare_buffer(const std::string& name, std::int64_t slots, std::int64_t slot_bytes,
                                     std::int64_t alignment) {
  const std::int64_t padded = (slot_bytes + alignment - 1) / alignment * alignment;
  Value* buffer = declarations.value(Opcode::Buffer, {}, Type::of(Kind::Buffer),
                                     {{"slots", slots}, {"slot_bytes", padded}, {"alignment", alignment}});
  buffer->name = name;
  return buffer;
}

Value* KernelContext::declare_barriers(const std::string& name, std::int64_t slots, std::int64_t arrivals) {
  Value* ring =
      declarations.value(Opcode::Barriers, {}, Type::of(Kind::Buffer), {{"slots", slots}, {"arrivals", arrivals}});
  ring->name = name;
  return ring;
}

// Its base is known only once the kernel is allocated its columns.
Value* KernelContext::declare_columns(const std::string& name, std::int64_t slots, std::int64_t columns) {
  Value* ring = declarations.value(Opcode::TensorBuffer, {declarations.i32(0)}, Type::of(Kind::Buffer),
                                   {{"slots", slots}, {"columns", columns}, {"offset", tensor_columns}});
  ring->name = name;
  tensor_columns += slots * columns;
  return ring;
}

RoleContext::RoleContext(KernelContext& kernel, const Thread& thread, LayoutAssignment layouts, bool is_follower)
    : kernel(kernel), thread(thread), layouts(std::move(layouts)), is_follower(is_follower) {
  for (const Value* parameter : kernel.source.body->arguments.all()) {
    set(parameter, kernel.machine.body->arguments[parameter->index]);
  }
}

void RoleContext::set(const Value* value, Value* registers) {
  if (registers->name.empty() && registers->made_by(Opcode::Constant) == nullptr) registers->name = value->name;
  versions_[value] = {{layouts.of(value), registers}};
}

const SharedTile* RoleContext::borrowed(const Value* value) const {
  const auto found = borrowed_.find(value);
  return found == borrowed_.end() ? nullptr : &found->second;
}

void RoleContext::forget_reads() {
  constexpr std::int64_t kMostKeptRegisters = 32;
  for (const auto& [tile, place] : borrowed_)
    std::erase_if(versions_[tile], [](const Version& read) { return read.layout.registers() > kMostKeptRegisters; });
}

Value* RoleContext::get(const Value* value, const Layout& layout) {
  if (value->type.rank() == 0) return versions_.at(value)[0].registers;
  for (const Version& version : versions_[value]) {
    if (version.layout == layout && version.registers->scope()->encloses(&thread.region())) return version.registers;
  }
  Value* registers = derive(value, layout);
  versions_[value].push_back({layout, registers});
  return registers;
}

Values RoleContext::get(const Values& values, const Layout& layout) {
  Values registers;
  for (const Value* value : values) registers.push_back(get(value, layout));
  return registers;
}

bool RoleContext::is_at_hand(const Value* value, const Layout& layout) const {
  return layouts.is_recomputable(value) || borrowed(value) != nullptr || layouts.of(value).same_threads(layout);
}

// A broadcast is redone, since converting its operand is cheaper, and so are offsets and masks that are made of some.
// But a slot may have been returned since.
bool RoleContext::is_redone(const Value* value, int depth) const {
  if (value->type.rank() == 0 || layouts.is_recomputable(value)) return true;
  const Op* op = value->op;
  if (op != nullptr && op->is(Opcode::Broadcast)) return borrowed(op->operands[0]) == nullptr;
  return op != nullptr && op->has(kElementwise) && !is_float(value->dtype()) && depth > 0 &&
         std::ranges::all_of(op->operands, [&](const Value* x) { return is_redone(x, depth - 1); });
}

Value* RoleContext::derive(const Value* value, const Layout& layout) {
  if (const SharedTile* tile = borrowed(value)) return read_shared(thread, *tile, layout);
  if (is_redone(value, kDeepestRedoing)) return compute(*value->op, layout);
  const Version home = versions_.at(value)[0];
  return convert(home.registers, home.layout, layout);
}

Value* RoleContext::compute(const Op& op, const Layout& layout) {
  if (op.has(kElementwise)) {
    if (op.result()->type.rank() > 0 && always_holds(op, kernel.facts)) return thread.boolean(true);
    return follow_runs(thread, op, get(op.operands, layout), layout, kernel.facts,
                       [&](const Values& operands) { return compute_elementwise(op, operands); });
  }
  if (op.is(Opcode::Iota)) return thread.coordinates(layout, 0);
  if (op.is(Opcode::Table)) {
    Value* places = thread.coordinates(layout, 0);
    Value* table = thread.table(op.result()->dtype(), op.attributes.ints("values"));
    return thread.value(Opcode::Take, {table, places}, places->type.with(table->dtype()));
  }
  const Value* x = op.operands[0];
  const std::optional<Layout> wanted = operand_layout(op, layout);
  if (!wanted) return pass_through_shared(get(x, layouts.of(x)), layouts.of(x), layout);
  Value* registers = get(x, *wanted);
  return op.is(Opcode::Broadcast) ? thread.pick(registers, *wanted, layout) : registers;
}

Value* RoleContext::compute_elementwise(const Op& op, Values operands) {
  if (op.attributes.has("traps_past")) {
    Value* most = thread.constant(op.result()->dtype(), op.attributes.integer("traps_past"));
    thread.op(Opcode::TrapIf, {thread.apply(Opcode::Lt, {most, operands[0]})});
  }
  if (op.is(Opcode::Assume) || op.is(Opcode::Copy)) return operands[0];
  if (op.is(Opcode::Cast)) {
    if (Value* halves = cast_integers_to_halves(thread, op, operands[0], kernel.facts.of(op.operands[0])))
      return halves;
  }
  if (Value* quotient = divide_untested(thread, op, operands)) return quotient;

  // Rounding toward minus infinity costs instructions that unsigned division does without.
  const bool divides = op.is(Opcode::FloorDiv) || op.is(Opcode::Mod) || op.is(Opcode::CeilDiv);
  const DType dtype = op.result()->dtype();
  if (!divides || (dtype != DType::I32 && dtype != DType::I64) ||
      !std::ranges::all_of(op.operands, [&](const Value* x) { return kernel.facts.nonnegative(x); })) {
    return thread.map(op, operands);
  }
  for (Value*& operand : operands) operand = thread.cast(operand, dtype == DType::I32 ? DType::U32 : DType::U64);
  if (op.is(Opcode::CeilDiv)) operands[0] = thread.add(operands[0], thread.apply(Opcode::Sub, operands[1], 1));
  return thread.cast(thread.apply(op.is(Opcode::Mod) ? Opcode::Mod : Opcode::FloorDiv, operands), dtype);
}

std::string quoted_name(const Value* value) { return value->name.empty() ? "a tile" : "`" + value->name + "`"; }

}  // namespace hocket
