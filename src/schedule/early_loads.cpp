#include <fmt/format.h>

#include <algorithm>
#include <unordered_set>

#include "analysis/dependence.hpp"
#include "analysis/memory.hpp"
#include "ir/access.hpp"
#include "ir/axes.hpp"
#include "ir/rewrite.hpp"
#include "schedule/futures.hpp"
#include "schedule/schedule.hpp"
#include "target/products.hpp"

namespace hocket {
namespace {

constexpr std::int64_t kSmallestVectorBytes = 128;

bool is_in_loop(const Op& op) {
  const Op* outer = op.parent->parent;
  return outer != nullptr && (Loop::matches(*outer) || is_in_loop(*outer));
}

std::int64_t long_axes(const Value* tile) {
  return std::ranges::count_if(tile->shape(), [](std::int64_t extent) { return extent > 1; });
}

// The loads that reach the operands of tensor-core products through elementwise ops, rearrangements and control flow.
// A vector is worth a place in a slot only if each step of a loop would have to wait for it, and then it is even if it
// only meets the product's result.
std::unordered_set<const Op*> operand_loads(Kernel& kernel) {
  Values addresses;
  for (const Op* load : all_ops(*kernel.body, Opcode::Load))
    addresses.insert(addresses.end(), load->operands.begin(), load->operands.end());
  const Slice addressing = backward_slice(addresses);  // the producer reads these for itself

  Values pending;
  for (const Op* product : all_ops(*kernel.body, Opcode::Mma)) {
    if (!suits_tensor_cores(ProductShape(*product))) continue;
    pending.insert(pending.end(), product->operands.begin(), product->operands.begin() + 2);
    for (const Op& op : product->parent->ops) {
      if (op.is(Opcode::Load) && long_axes(op.result()) == 1 && !addressing.values.contains(op.result()))
        pending.push_back(op.result());
    }
  }
  std::unordered_set<const Value*> seen;
  std::unordered_set<const Op*> loads;
  while (!pending.empty()) {
    const Value* value = pending.back();
    pending.pop_back();
    if (value->type.rank() == 0 || !seen.insert(value).second) continue;
    for (Value* source : incoming(value)) pending.push_back(source);
    const Op* op = value->op;
    if (op == nullptr) continue;
    if (op->is(Opcode::Load)) {
      if (long_axes(value) > 1 || (is_in_loop(*op) && value->type.bytes() >= kSmallestVectorBytes)) loads.insert(op);
    } else if (op->has(kElementwise) || op->is(Opcode::Reshape) || op->is(Opcode::Permute) ||
               op->is(Opcode::Broadcast)) {
      pending.insert(pending.end(), op->operands.begin(), op->operands.end());
    }
  }
  return loads;
}

bool outlives_region(const Value* tile, const Uses& uses) {
  return std::ranges::any_of(uses.of(tile), [&](const Use& use) {
    if (renamed_axes(*use.op)) return outlives_region(use.op->result(), uses);
    return use.op->is(Opcode::Yield) && use.op->parent->encloses(tile->scope());
  });
}

// Roles with different warps would add up a tile of floats in different orders.
bool may_round_differently(const Op& op) {
  if ((!op.is(Opcode::Reduce) && !op.is(Opcode::Scan)) || !is_float(op.result()->dtype())) return false;
  return contains(op, [](const Op& inner) { return inner.is(Opcode::Add) || inner.is(Opcode::Mul); });
}

class Obstacles {
 public:
  Obstacles(Kernel& kernel, const std::unordered_set<const Op*>& candidates)
      : memory_(kernel), uses_(*kernel.body), candidates_(candidates) {}

  // Why the load cannot run ahead in another role; empty if it can.
  [[nodiscard]] std::string to(const Op& load) const {
    if (std::string reason = to_reading(load); !reason.empty()) return reason;
    if (outlives_region(load.result(), uses_)) return "the tile is carried out of its loop or branch";
    Values roots = controls_of(load);
    roots.insert(roots.end(), load.operands.begin(), load.operands.end());
    for (const Op* op : backward_slice(roots).ops) {
      const bool is_private =
          op->is(Opcode::Mma) || op->is(Opcode::Atomic) || candidates_.contains(op) || may_round_differently(*op);
      if (is_private || (op->is(Opcode::Load) && !to_reading(*op).empty())) {
        return fmt::format("where or whether it loads depends on the {} at {}", op->name(), op->location.brief());
      }
    }
    return {};
  }

 private:
  [[nodiscard]] std::string to_reading(const Op& load) const {
    if (!Access(load).is_weak()) return "it has a memory order";
    if (memory_.follows_acquire(load)) return "it may follow an acquire";
    if (memory_.may_be_written(load)) return "the kernel writes that array, or one that overlaps it";
    return {};
  }

  Memory memory_;
  Uses uses_;
  const std::unordered_set<const Op*>& candidates_;
};

}  // namespace

void start_loads_early(Kernel& kernel, Remarks& remarks) {
  kernel.level = kTemporal;
  const std::unordered_set<const Op*> candidates = operand_loads(kernel);
  const Obstacles obstacles(kernel, candidates);
  std::vector<Op*> early;
  for (Op* load : all_ops(*kernel.body, Opcode::Load)) {
    if (!candidates.contains(load)) continue;
    const std::string reason = obstacles.to(*load);
    if (reason.empty()) {
      early.push_back(load);
    } else {
      remarks.fell_back(load->location,
                        fmt::format("the load from {} does not run ahead: {}", array_name(kernel, *load), reason));
    }
  }
  for (Op* load : early) make_asynchronous(*load, Opcode::LoadAsync);
}

}  // namespace hocket
