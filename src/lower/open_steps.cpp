//     for step:                          open the first step
//       await slots; read scales         for step:
//       multiply; wait          =>         multiply; open the next step, if there is one
//       add                                wait; add
//
// A step keeps its own cursors' moves. They come before its products, so under the last of those each cursor already
// stands at the next step's slot.
#include <algorithm>

#include "allocate/registers.hpp"
#include "ir/access.hpp"
#include "ir/rewrite.hpp"
#include "lower/fill_gaps.hpp"

namespace hocket {
namespace {

constexpr std::int64_t kFewestSlots = 3;  // two are held at once, while another fills
constexpr std::int64_t kMostOpenedRegisters = 8;

// Whether there are several, and each starts from zero, reads only slots, and is waited for before the next one starts.
// With a lone one, a warp group would have to await the next slot too soon.
bool adds_products_by_itself(Region& step) {
  if (all_ops(step, Opcode::Wgmma).size() < 2) return false;
  bool is_in_flight = false;
  for (const Op* op : all_ops(step)) {
    if (op->has(kWrites) || op->attributes.has("order") || op->is(Opcode::Sync)) return false;
    if (op->is(Opcode::MmaWait) && op->parent == &step) is_in_flight &= op->attributes.integer("pending") > 0;
    if (!op->is(Opcode::Wgmma)) continue;
    const bool is_plain = op->parent == &step && op->attributes.has("overwrite") && op->attributes.has("a_form");
    if (!is_plain || std::exchange(is_in_flight, true)) return false;
  }
  return !is_in_flight;
}

// What a step awaits and reads before its first product.
class Opening {
 public:
  explicit Opening(Op& loop) : loop_(loop), step_(loop.body()) {}

  // Says whether all of it can run a step early.
  bool find() {
    Values moved;  // cursors
    const auto is_moved = [&](const Value* x) { return std::ranges::count(moved, x) > 0; };
    auto op = step_.ops.begin();
    for (; !op->is(Opcode::MmaFence); ++op) {
      if (op->is(Opcode::Advance)) {
        moved.push_back(op->operands[0]);
      } else if (op->is(Opcode::AwaitBarrier) || op->is(Opcode::LoadGlobal) || op->is(Opcode::LoadShared) ||
                 (is_arithmetic(*op) && std::ranges::any_of(op->operands, [&](Value* x) { return is_own(x); }))) {
        if (!std::ranges::all_of(op->operands, [&](Value* x) { return can_compute(x); })) return false;
        ops_.push_back(&*op);
      } else if (!is_arithmetic(*op) && !op->is(Opcode::Slot) && !op->is(Opcode::AwaitSignal)) {
        return false;
      }
      if (!op->is(Opcode::AwaitBarrier) && !op->is(Opcode::Slot)) continue;
      if (op->operands.size() < 2 || is_moved(op->operands[1])) return false;
      if (op->operands[0]->op->attributes.integer("slots") < kFewestSlots) return false;
      cursors_.push_back(op->operands[1]);
    }
    const auto moves_again = [&](const Op& later) {
      return contains(later, [&](const Op& x) { return x.is(Opcode::Advance) && is_moved(x.operands[0]); });
    };
    return !cursors_.empty() && std::ranges::all_of(cursors_, is_moved) &&
           std::none_of(op, step_.ops.end(), moves_again);
  }

  void move_early() {
    Uses uses(step_);
    Values opened;
    std::int64_t registers = 0;
    for (const Op* op : ops_) {
      const auto is_later = [&](const Use& use) { return std::ranges::count(ops_, use.op) == 0; };
      if (op->results.size() == 0 || std::ranges::none_of(uses.of(op->result()), is_later)) continue;
      registers += std::max<std::int64_t>(registers_of(opened.emplace_back(op->result())), 1);
    }
    if (registers > kMostOpenedRegisters) return;

    Op& last_wait = *all_ops(step_, Opcode::MmaWait).back();
    const Values firsts = open(Inserter::before(loop_.op), loop_.op.operands[0], opened);
    Inserter at = Inserter::before(last_wait);
    const Values nexts = open(at, at.apply(Opcode::Add, step_.arguments[0], 1), opened);
    at.op(Opcode::Wall);
    for (std::size_t i = 0; i < opened.size(); ++i)
      uses.replace(opened[i], loop_.argument(loop_.add_carried(firsts[i], nexts[i], opened[i]->name)));
    for (auto op = ops_.rbegin(); op != ops_.rend(); ++op) (*op)->erase();
  }

 private:
  [[nodiscard]] bool is_own(const Value* x) const { return std::ranges::count(ops_, x->op) > 0; }

  // Whether it follows from the counter and the cursors, and not from what the loop carries.
  [[nodiscard]] bool can_compute(const Value* x) const {
    if (x->scope() != &step_ || x == step_.arguments[0] || is_own(x)) return true;
    return x->op != nullptr && std::ranges::all_of(x->op->operands, [&](const Value* y) { return can_compute(y); });
  }

  void copy(const Op& op, Inserter& at, ValueMap& copies) const {
    for (Value* operand : op.operands) {
      if (operand->scope() == &step_ && copies(operand) == operand) copy(*operand->op, at, copies);
    }
    clone(op, at, copies);
  }

  // Opens the step with this counter, if the loop has it.
  Values open(Inserter at, Value* counter, const Values& opened) const {
    const auto read = [&] {
      ValueMap copies;
      copies.set(step_.arguments[0], counter);
      for (const Op* op : ops_) copy(*op, at, copies);
      return copies(opened);
    };
    const auto nothing = [&] {
      Values zeros;
      for (const Value* x : opened)
        zeros.push_back(
            at.broadcast(is_float(x->dtype()) ? at.real(x->dtype(), 0) : at.constant(x->dtype(), 0), x->shape()));
      return zeros;
    };
    return at.branch(at.apply(Opcode::Lt, {counter, loop_.op.operands[1]}), read, nothing).results.all();
  }

  Loop loop_;
  Region& step_;
  std::vector<Op*> ops_;
  Values cursors_;
};

}  // namespace

void open_steps_early(Kernel& machine) {
  for (Region* step : steps_of_products(*machine.body)) {
    Op& loop = *step->parent;
    if (!loop.is(Opcode::For) || constant_integer(loop.operands[2]) != 1 || !adds_products_by_itself(*step)) continue;
    if (Opening opening(loop); opening.find()) opening.move_early();
  }
}

}  // namespace hocket
