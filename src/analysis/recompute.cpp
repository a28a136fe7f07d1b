#include "analysis/recompute.hpp"

#include "ir/access.hpp"
#include "ir/rewrite.hpp"

namespace hocket {

std::string_view obstacle_to_rereading(const Op& load, const Memory& memory) {
  if (!Access(load).is_weak()) return "it has a memory order";
  if (memory.follows_acquire(load)) return "it may follow an acquire";
  if (memory.may_be_written(load)) return "the kernel writes that array, or one that overlaps it";
  return {};
}

bool is_settled_load(const Kernel& kernel, const Op& op, const Memory& memory) {
  if (!op.is(Opcode::Load) && !op.is(Opcode::LoadAsync)) return false;
  const Value* base = Access(op).view.base();
  return kernel.is_parameter(base) && kernel.promises[base->index].has("settled") &&
         obstacle_to_rereading(op, memory).empty();
}

bool may_recompute(const Op& op, const Memory& memory) {
  if (op.is(Opcode::Load)) return obstacle_to_rereading(op, memory).empty();
  if (exchanges_across_cluster(op)) return false;
  if (!op.is(Opcode::Reduce) && !op.is(Opcode::Scan)) return !is_product(op) && !must_run(op);
  // The order in which floats are combined depends on the layout, and only an op that picks one does not mind.
  return !contains(op, [](const Op& inner) {
    const bool picks = inner.is(Opcode::Min) || inner.is(Opcode::Max) || inner.is(Opcode::Select);
    return inner.has(kElementwise) && is_float(inner.result()->dtype()) && !picks;
  });
}

}  // namespace hocket
