#include "lower/turns.hpp"

namespace hocket {
namespace {

const Op* sync_within_turn(Region& role) {
  bool inside = false;
  for (const Op* op : all_ops(role)) {
    if (op->is(Opcode::Sync) && inside) return op;
    inside = op->is(Opcode::AwaitSignal) || (inside && !op->is(Opcode::Signal));
  }
  return nullptr;
}

}  // namespace

Turns::Turns(RoleContext& role, Region& body) : role_(role) {
  Thread& thread = role.thread;
  if (thread.warps() <= kWarpsPerGroup || all_ops(body, Opcode::TakeTurn).empty()) return;
  groups_ = thread.warps() / kWarpsPerGroup;
  first_barrier_ = std::exchange(role.kernel.named_barriers, role.kernel.named_barriers + groups_);
  group_ = thread.apply(Opcode::FloorDiv, thread.warp(), kWarpsPerGroup);
  group_->name = "group";
  thread.when(thread.apply(Opcode::Eq, group_, groups_ - 1), [&] { pass(); });
}

void Turns::take() {
  if (groups_ > 1) meet(Opcode::AwaitSignal, group_);
}

void Turns::pass() {
  Thread& thread = role_.thread;
  if (groups_ > 1) meet(Opcode::Signal, thread.apply(Opcode::Mod, thread.apply(Opcode::Add, group_, 1), groups_));
}

void Turns::meet(Opcode side, Value* group) {
  Thread& thread = role_.thread;
  thread.op(side, {thread.apply(Opcode::Add, group, first_barrier_)}, {}, {{"warps", 2 * kWarpsPerGroup}});
}

void Turns::finish() {
  if (groups_ == 1) return;
  Thread& thread = role_.thread;
  const Op* sync = sync_within_turn(thread.region());
  if (sync == nullptr) return thread.when(thread.apply(Opcode::Eq, group_, 0), [&] { take(); });

  role_.kernel.remarks.fell_back(sync->location, "warp groups do not take turns: within one, they exchange data here");
  for (Op* op : all_ops(thread.region())) {
    if (op->is(Opcode::Signal) || op->is(Opcode::AwaitSignal)) op->erase();
  }
}

}  // namespace hocket
