#include <fmt/format.h>

#include "ir/access.hpp"
#include "ir/builder/nibble_arrays.hpp"
#include "ir/builder/operations.hpp"
#include "ir/rewrite.hpp"

namespace hocket::language {
namespace {

constexpr std::int64_t kMostWarps = 32;
constexpr std::int64_t kMostSlots = 1024;
constexpr std::int64_t kFewestRegisters = 24;  // these two are setmaxnreg's limits
constexpr std::int64_t kMostRegisters = 256;
constexpr std::int64_t kTallestBand = 1024;
constexpr std::int64_t kLargestCluster = 2;  // clusters of 4 leave SMs of an H100 idle

// The innermost op around `op` of which `test` holds, or null.
template <class Test>
const Op* enclosing(const Op& op, Test test) {
  const Op* outer = op.parent->parent;
  while (outer != nullptr && !test(*outer)) outer = outer->parent->parent;
  return outer;
}

void require_range(const Builder& b, std::string_view what, std::int64_t value, std::int64_t low, std::int64_t high) {
  if (value >= low && value <= high) return;
  b.fail(ErrorKind::Value, fmt::format("{} must be from {} to {}, not {}", what, low, high, value));
}

}  // namespace

Op& role(Builder& b, const std::string& name, std::int64_t warps, std::optional<std::int64_t> registers) {
  if (name.empty()) b.fail(ErrorKind::Value, "the name of a role cannot be empty");
  require_range(b, "the number of warps of a role", warps, 1, kMostWarps);
  Op& op = b.op(Opcode::Role, {}, {}, {{"name", name}, {"warps", warps}});
  if (registers) {
    require_range(b, "registers", *registers, kFewestRegisters, kMostRegisters);
    if (*registers % 8 != 0)
      b.fail(ErrorKind::Value, fmt::format("registers must be a multiple of 8, not {}", *registers));
    op.attributes.set("registers", *registers);
  }
  if (const Op* outer = enclosing(op, [](const Op& other) { return other.is(Opcode::Role); })) {
    b.fail(ErrorKind::Syntax, fmt::format("role `{}` is inside role `{}`", name, outer->attributes.text("name")),
           "roles stand side by side");
  }
  b.add_region(op);
  return op;
}

Op& block_loop(Builder& b, const Attributes& order) {
  for (const auto& [name, value] : order) {
    if (name == "band") require_range(b, name, order.integer(name), 1, kTallestBand);
    if (name == "cluster") require_range(b, name, order.integer(name), 1, kLargestCluster);
    if (name.ends_with("_axis") || name.ends_with("_along")) require_range(b, name, order.integer(name), 0, 2);
  }
  if (order.integer("band_axis", 0) == order.integer("sweep_axis", 1)) {
    b.fail(ErrorKind::Value, "band_axis and sweep_axis must differ", "by default they are 0 and 1");
  }
  Op& op = b.op(Opcode::Blocks, {}, {}, order);
  if (const Op* outer = enclosing(op, repeats)) {
    b.fail(ErrorKind::Syntax, fmt::format("ct.blocks() is inside the loop at {}", outer->location.brief()),
           "it must be a role's outermost loop");
  }
  Region& body = b.add_region(op);
  for (int i = 0; i < 4; ++i) body.add_argument(Type::scalar(DType::I32));
  return op;
}

Value* channel(Builder& b, std::int64_t depth) {
  require_range(b, "the depth of a channel", depth, 1, kMostSlots);
  Op& op = b.op(Opcode::Channel, {}, {Type::of(Kind::Channel)}, {{"depth", depth}});
  if (enclosing(op, repeats) != nullptr) {
    b.fail(ErrorKind::Syntax, "a channel cannot be made in a run-time loop", "make it once, before the roles");
  }
  Op* top = &op;
  while (top->parent->parent != nullptr) top = top->parent->parent;
  if (top != &op) move_before(op, *top);
  return op.result();
}

void put(Builder& b, Value* channel, const Values& items) {
  Values operands{channel};
  operands.insert(operands.end(), items.begin(), items.end());
  b.op(Opcode::Put, operands);
}

Values get(Builder& b, Value* channel, const Types& items) { return b.op(Opcode::Get, {channel}, items).results.all(); }

void skip(Builder& b, Value* channel) { b.op(Opcode::Skip, {channel}); }

void consumed(Builder& b, Value* channel) { b.op(Opcode::Consumed, {channel}); }

Value* copy(Builder& b, Value* x) { return b.value(Opcode::Copy, {x}, x->type); }

Value* load_async(Builder& b, const Selection& from, const std::optional<Operand>& padding,
                  const AccessOptions& options) {
  if (holds_nibbles(from.array)) {
    b.type_error("load_async does not take 4-bit elements",
                 "load from the array's as_bytes(), and call unpack_from_bytes on the tile that arrives");
  }
  Op& plain = *load(b, from, padding, options)->op;
  Value* future = b.value(Opcode::LoadAsync, plain.operands, plain.result()->type.with(Kind::Future), plain.attributes);
  plain.erase();
  return future;
}

Value* wait(Builder& b, Value* future) { return b.value(Opcode::Wait, {future}, future->type.with(Kind::Tile)); }

}  // namespace hocket::language
