#include <algorithm>
#include <unordered_set>

#include "ir/rewrite.hpp"
#include "lower/fill_gaps.hpp"
#include "lower/pressure.hpp"

namespace hocket {
namespace {

class Epilogue {
 public:
  Epilogue(Op& loop, Op& wait) : region_(*loop.parent), loop_(loop), wait_(wait) {
    for (auto op = wait.position; op != region_.ops.end(); ++op) later_.insert(&*op);
  }

  // Among them are the divisions that find a block's place, which take hundreds of cycles.
  bool sink_scalars(const Uses& uses) {
    std::unordered_set<const Op*> after_loop;
    for (auto op = std::next(loop_.position); op != region_.ops.end(); ++op) after_loop.insert(&*op);
    std::vector<Op*> sunk;
    for (auto op = std::make_reverse_iterator(loop_.position); op != region_.ops.rend(); ++op) {
      if (!is_arithmetic(*op) || !op->result()->type.is_scalar()) continue;
      const auto is_after = [&](const Use& use) { return after_loop.contains(ancestor_in(region_, use.op)); };
      if (!std::ranges::all_of(uses.of(op->result()), is_after)) continue;
      after_loop.insert(&*op);
      sunk.push_back(&*op);
    }
    for (Op* op : sunk) move_before(*op, *std::next(loop_.position));
    return !sunk.empty();
  }

  // A load passes neither a write nor a sync, which may be there for its sake.
  bool raise_loads(std::int64_t spare_registers) {
    const auto stops = [](const Op& op) {
      return op.has(kWrites) || op.is(Opcode::Sync) || op.is(Opcode::AwaitBarrier) || op.is(Opcode::AwaitPreviousGrid);
    };
    bool any = false;
    for (auto next = std::next(wait_.position); next != region_.ops.end() && !contains(*next, stops);) {
      Op& op = *next++;
      if (!op.is(Opcode::LoadGlobal)) continue;
      if (op.attributes.has("order")) break;
      if (registers_of(op.result()) > spare_registers ||
          !std::ranges::all_of(op.operands, [&](const Value* x) { return can_rise(x); }))
        continue;
      spare_registers -= registers_of(op.result());
      raise(op);
      any = true;
    }
    return any;
  }

 private:
  bool can_rise(const Value* value) {
    const Op* op = value->op;
    if (!later_.contains(op) || free_.contains(op)) return true;
    if (!is_arithmetic(*op) || !std::ranges::all_of(op->operands, [&](const Value* x) { return can_rise(x); }))
      return false;
    return free_.insert(op).second;
  }

  void raise(Op& op) {
    later_.erase(&op);
    for (const Value* operand : op.operands) {
      if (later_.contains(operand->op)) raise(*operand->op);
    }
    move_before(op, wait_);
  }

  Region& region_;
  Op& loop_;
  Op& wait_;
  std::unordered_set<const Op*> later_;  // the wait, and what follows it
  std::unordered_set<const Op*> free_;   // those of them that are known not to depend on it
};

}  // namespace

void prepare_epilogues(Kernel& machine) {
  const Uses uses(*machine.body);
  for (Op* loop : all_ops(*machine.body)) {
    if (!is_loop_of_products(*loop)) continue;
    Op& wait = *std::find_if(std::next(loop->position), loop->parent->yield().position, std::not_fn(is_arithmetic));
    if (!wait.is(Opcode::MmaWait)) continue;
    Epilogue epilogue(*loop, wait);
    const bool sank = epilogue.sink_scalars(uses);
    if (epilogue.raise_loads(spare_registers_after(machine, *loop)) || sank) Inserter::before(wait).op(Opcode::Wall);
  }
}

}  // namespace hocket
