#include "lower/ramps.hpp"

#include <algorithm>

namespace hocket {

Value* follow_runs(Thread& thread, const Op& op, const Values& operands, const Layout& layout, const Facts& facts,
                   const std::function<Value*(const Values&)>& apply) {
  for (int axis = 0; axis < layout.rank(); ++axis) {
    const auto is_ramp = [&](const Value* x) { return facts.of(x).along(axis).aligned() > 1; };
    if (std::ranges::none_of(op.operands, is_ramp)) continue;
    const auto of_firsts = [&](std::int64_t run) {
      const Layout starts = layout.run_starts(axis, run);
      Values firsts;
      for (Value* operand : operands) firsts.push_back(thread.pick(operand, layout, starts));
      return thread.pick(apply(firsts), starts, layout);
    };
    const auto low_bits = [&](std::int64_t mask) {
      return thread.list(op.result()->dtype(), layout.registers(),
                         [&](std::int64_t r) { return layout.coordinates(Owner::Register, r)[axis] & mask; });
    };
    const Fact::Along along = facts.of(op.result()).along(axis);
    const std::int64_t held = layout.thread_run(axis);
    if (const std::int64_t run = std::min(along.constant, held); run > 1) return of_firsts(run);
    if (const std::int64_t mask = op.is(Opcode::And) ? constant_integer(op.operands[1]).value_or(0) : 0;
        mask > 0 && mask < std::min(facts.of(op.operands[0]).along(axis).aligned(), held))
      return low_bits(mask);
    if (const std::int64_t run = std::min(along.rising, held); run > 1 && op.is(Opcode::Mod))
      return thread.add(of_firsts(run), low_bits(run - 1));
  }
  return apply(operands);
}

}  // namespace hocket
