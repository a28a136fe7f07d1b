#include "check/projections.hpp"

#include <algorithm>
#include <set>

#include "analysis/sharing.hpp"
#include "check/relevance.hpp"
#include "ir/rewrite.hpp"

namespace hocket::checker {
namespace {

constexpr int kLastNamedBarrier = 15;

bool reaches_other_block(const Op& op) { return op.is(Opcode::StoreAsync) || op.is(Opcode::ArriveAt); }

std::set<const Op*> rings_named_by(const Op& op) {
  std::set<const Op*> rings;
  for (const Value* operand : op.operands) {
    if (operand->type.kind == Kind::Slot || operand->type.kind == Kind::Buffer) rings.insert(&ring_of(operand));
  }
  return rings;
}

// The buffers and barriers that other blocks reach.
class RemoteRings {
 public:
  explicit RemoteRings(const Kernel& machine) {
    for (const Op* op : all_ops(*machine.body)) {
      if (reaches_other_block(*op)) rings_.merge(rings_named_by(*op));
    }
  }

  [[nodiscard]] bool serve(const Op& op) const {
    return op.regions.empty() && !op.is(Opcode::Yield) &&
           std::ranges::any_of(rings_named_by(op), [&](const Op* ring) { return rings_.contains(ring); });
  }
  [[nodiscard]] bool suffice(const Op& op) const { return std::ranges::includes(rings_, rings_named_by(op)); }
  [[nodiscard]] bool are_awaited(const Op& op) const { return op.is(Opcode::AwaitBarrier) && serve(op); }

 private:
  std::set<const Op*> rings_;
};

Kernel exchanges_alone(const Kernel& machine) {
  Kernel part = clone(machine);
  const RemoteRings remote(part);
  std::set<const Op*> wanted;
  std::set<const Value*> cursors;
  std::set<const Region*> waiting;
  for (Op* op : all_ops(*part.body)) {
    if (!remote.serve(*op)) continue;
    wanted.insert(op);
    cursors.insert(op->operands.back());
    if (remote.are_awaited(*op)) waiting.insert(op->parent);
    if (op->is(Opcode::StoreAsync)) op->operands[2] = Inserter::before(*op).constant(op->operands[2]->dtype(), 0);
  }
  keep_only(*part.body, [&](const Op& op) {
    switch (op.opcode) {
      case Opcode::Advance: return cursors.contains(op.operands[0]);
      case Opcode::SyncWarp: return waiting.contains(op.parent);
      case Opcode::Fence: return op.attributes.text("of") == "barriers";
      case Opcode::SyncCluster:
      case Opcode::SignalCluster:
      case Opcode::AwaitCluster: return true;
      default: return wanted.contains(&op);
    }
  });
  return part;
}

// Whether the exchanges, and what steers them, read nothing that the rest of the kernel writes.
bool stands_alone(const Kernel& exchanges, const Kernel& machine) {
  std::set<std::int64_t> written;
  for (const Op* op : all_ops(*machine.body)) {
    if (writes_global(*op)) written.merge(classes_touched(machine, *op));
  }
  const RemoteRings remote(exchanges);
  return std::ranges::all_of(all_ops(*exchanges.body), [&](const Op* op) {
    const auto is_written = [&](std::int64_t id) { return written.contains(id); };
    return remote.suffice(*op) && std::ranges::none_of(classes_touched(exchanges, *op), is_written);
  });
}

// With `warps`, so many meet in place of each wait for other blocks.
Kernel one_rank(const Kernel& machine, std::int64_t warps = 0) {
  Kernel part = clone(machine);
  const RemoteRings remote(part);
  Value* number = part.add_parameter(Type::scalar(DType::I32), "rank", {{"nonnegative", 1}});
  Value* rank = Inserter::at_start(*part.body).apply(Opcode::Min, number, machine.attributes.integer("ranks") - 1);
  part.attributes.erase("cluster");
  Uses uses(*part.body);
  for (Op* op : all_ops(*part.body)) {
    if (op->is(Opcode::ClusterRank)) {
      uses.replace(op->result(), rank);
    } else {
      op->attributes.erase("cluster");
    }
    if (warps > 0 && remote.are_awaited(*op))
      Inserter::before(*op).op(Opcode::Sync, {}, {}, {{"barrier", kLastNamedBarrier}, {"warps", warps}});
    if (op->is(Opcode::LoadShared) && remote.serve(*op)) op->operands[1] = number;  // it reads who knows what
    if (remote.serve(*op) && op->has(kEffect) && !op->is(Opcode::InitBarriers)) op->erase();
  }
  return part;
}

}  // namespace

std::vector<Kernel> projections_of(const Kernel& machine) {
  const auto acts_for_peer = [](const Op* op) { return op->is(Opcode::Multicast) || op->attributes.has("group"); };
  if (!machine.attributes.has("ranks") || std::ranges::any_of(all_ops(*machine.body), acts_for_peer)) return {};
  const RemoteRings remote(machine);
  std::vector<Op*> roles = all_ops(*machine.body, Opcode::Role);
  std::erase_if(roles,
                [&](const Op* role) { return !contains(*role, [&](const Op& op) { return remote.serve(op); }); });
  Kernel exchanges = exchanges_alone(machine);
  if (roles.size() > 1 || !stands_alone(exchanges, machine)) return {};

  std::vector<Kernel> parts;
  parts.push_back(std::move(exchanges));
  parts.push_back(one_rank(machine));
  if (!roles.empty()) parts.push_back(one_rank(machine, roles[0]->attributes.integer("warps")));
  return parts;
}

}  // namespace hocket::checker
