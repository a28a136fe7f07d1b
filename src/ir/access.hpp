// Names for the operands of views, memory accesses and loops.
#pragma once

#include "ir/kernel.hpp"

namespace hocket {

struct ViewParts {
  explicit ViewParts(const Value* view) : op(view->op) {}

  [[nodiscard]] int rank() const { return static_cast<int>(op->operands.size() - 1) / 3; }
  [[nodiscard]] Value* base() const { return op->operands[0]; }
  [[nodiscard]] Value* origin(int axis) const { return op->operands[1 + axis]; }
  [[nodiscard]] Value* extent(int axis) const { return op->operands[1 + rank() + axis]; }
  [[nodiscard]] Value* stride(int axis) const { return op->operands[1 + 2 * rank() + axis]; }

  const Op* op;
};

// A load, load_async, store or atomic.
struct Access {
  explicit Access(const Op& op) : op(op), view(op.operands[0]) {}
  static bool matches(const Op& op) { return !op.operands.empty() && op.operands[0]->type.kind == Kind::View; }

  [[nodiscard]] int rank() const { return view.rank(); }
  [[nodiscard]] Value* index(int axis) const { return op.operands[1 + axis]; }
  [[nodiscard]] int tile_axis(int axis) const { return static_cast<int>(op.attributes.ints("axes")[axis]); }
  [[nodiscard]] Value* mask() const { return op.operands[1 + rank()]; }
  [[nodiscard]] Value* value(int which = 0) const { return op.operands[2 + rank() + which]; }  // or a load's padding
  [[nodiscard]] bool is_weak() const { return !op.attributes.has("order"); }
  // Whether it is a load_async that gives f32 as tf32, and whether it rounds to do so.
  [[nodiscard]] bool gives_tf32() const {
    return op.is(Opcode::LoadAsync) && op.operands[0]->dtype() == DType::F32 && op.result()->dtype() == DType::TF32;
  }
  [[nodiscard]] bool rounds() const { return gives_tf32() && !op.attributes.has("bitcast"); }

  // The tile that is moved.
  [[nodiscard]] Type tile() const { return (op.is(Opcode::Store) ? value() : op.result())->type.with(Kind::Tile); }

  const Op& op;
  ViewParts view;
};

// The last operand of a product that need not be whole: the `rows` of an mma_async, or the `needed` of a wgmma.
inline Value* limit_of(const Op& op) {
  const bool has_one =
      op.is(Opcode::MmaAsync) ? op.operands.size() > 3 : op.is(Opcode::Wgmma) && op.operands.size() > 5;
  return has_one ? op.operands.back() : nullptr;
}

// The values that a `for` or a `while` carries. Number i is `initial(i)` on entry, `argument(i)` in the body,
// `next(i)` at the end of the body, and `op.results[i]` afterwards.
struct Loop {
  explicit Loop(Op& op) : op(op) {}
  static bool matches(const Op& op) { return op.is(Opcode::For) || op.is(Opcode::While); }

  [[nodiscard]] int carried() const { return op.results.size(); }
  [[nodiscard]] int first_initial() const { return op.is(Opcode::For) ? 3 : 1; }
  [[nodiscard]] int first_argument() const { return op.is(Opcode::For) ? 1 : 0; }
  [[nodiscard]] int first_next() const { return op.is(Opcode::For) ? 0 : 1; }

  [[nodiscard]] Value*& initial(int i) const { return op.operands[first_initial() + i]; }
  [[nodiscard]] Value* argument(int i) const { return op.body().arguments[first_argument() + i]; }
  [[nodiscard]] Value*& next(int i) const { return op.body().yield().operands[first_next() + i]; }

  int add_carried(Value* initial, Value* next, const std::string& name = {}) const;  // returns its number
  void erase_carried(int i) const;

  Op& op;
};

}  // namespace hocket
