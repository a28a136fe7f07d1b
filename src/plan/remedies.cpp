// Which changes of plan answer which fault. A remedy need only be legal: the planner lowers it, and sees if it helps.
#include <fmt/format.h>

#include <algorithm>

#include "allocate/registers.hpp"
#include "ir/access.hpp"
#include "ir/rewrite.hpp"
#include "plan/budget.hpp"
#include "plan/division.hpp"
#include "plan/plan.hpp"
#include "plan/tiles.hpp"
#include "schedule/exchanges.hpp"
#include "schedule/retry.hpp"

namespace hocket {
namespace {

class Remedies {
 public:
  Remedies(const Plan& plan, const Outcome& outcome, const Target& target)
      : plan_(plan), outcome_(outcome), machine_(*outcome.machine), target_(target) {}

  // In each list, what gives up least comes first.
  std::vector<Remedy> to(Fault::Kind fault) && {
    switch (fault) {
      case Fault::Kind::Unproved: break;
      case Fault::Kind::Overflow:
        share_rings();
        retile();
        drop_retry_ring();
        drop_staging();
        drop_relay();
        give_up(&Schedule::exchange, "operands are exchanged through scratch", has_exchange(*outcome_.scheduled));
        give_up(&Schedule::overlap_products, "steps do not overlap", plan_.schedule.specialize);
        break;
      case Fault::Kind::SlowProduct:
        drop_multiplier();
        if (!plan_.schedule.specialize) retile();
        break;
      case Fault::Kind::Unassembled:
      case Fault::Kind::Serialized:
      case Fault::Kind::Spill:
        retile_by(divide_long_rows);
        if (plan_.schedule.batched > 0) offer("loads keep their places", false).batched = 0;
        hold_narrow();
        hold_less();
        drop_blocks();
        drop_warp_hints();
        drop_multiplier();
        give_up(&Schedule::defer_stores, "stores are not deferred", outcome_.has_deferred);
        drop_retry_ring();
        retile_by(cut_tiles_to_fit);
        give_up(&Schedule::rotate, "the loop is not rotated", outcome_.has_rotated);
        give_up(&Schedule::hoist, "products keep their order", outcome_.has_hoisted);
        retile();
        drop_relay();
        break;
      case Fault::Kind::OneSlot:
        share_rings();
        retile_by(cut_tiles_to_fit);
        if (!stores_in_each_step(*outcome_.scheduled)) drop_staging();
        retile();
        break;
      case Fault::Kind::FewBlocks:
        if (!innermost_rings(*outcome_.scheduled).empty()) break;  // a loop gains more from running ahead
        drop_relay();
        drop_multiplier();
        give_up(&Schedule::specialize, "no roles", !all_ops(*outcome_.scheduled->body, Opcode::LoadAsync).empty());
        break;
    }
    return std::move(found_);
  }

 private:
  Schedule& offer(std::string step, bool is_retreat = true) {
    return found_.emplace_back(Remedy{plan_, std::move(step), is_retreat}).plan.schedule;
  }

  void give_up(bool Schedule::* optimization, std::string step, bool is_taken) {
    if (is_taken && plan_.schedule.*optimization) offer(std::move(step)).*optimization = false;
  }

  // Each role beside the consumer takes registers.
  void drop_relay() {
    give_up(&Schedule::prefill, "every load awaits the previous kernel",
            plan_.schedule.specialize && has_role(*outcome_.scheduled, kPrefillerName));
    give_up(&Schedule::relay, "no relay", plan_.schedule.specialize && has_role(*outcome_.scheduled, kRelayName));
  }

  void drop_retry_ring() {
    const auto is_retried = [](const Op* get) { return verdict_behind(*get) != nullptr; };
    give_up(&Schedule::retry_ahead, "a second attempt waits for its loads",
            std::ranges::any_of(all_ops(*outcome_.scheduled->body, Opcode::Get), is_retried));
  }

  void drop_multiplier() {
    give_up(&Schedule::multiplier, "no multiplier", has_role(*outcome_.scheduled, kMultiplierName));
  }

  void drop_staging() {
    const auto has = [&](Opcode opcode) { return !all_ops(*machine_.body, opcode).empty(); };
    if (has(Opcode::TmaStore)) return give_up(&Schedule::stage_stores, "stores do not use TMA", true);
    const auto is_scratch = [](const Op* buffer) { return buffer->result()->name == "scratch"; };
    give_up(&Schedule::stage_stores, "stores do not pass through shared memory",
            has(Opcode::StoreGlobal) && !all_mmas(*plan_.program->body).empty() &&
                std::ranges::any_of(all_ops(*machine_.body, Opcode::Buffer), is_scratch));
  }

  void share_rings() {
    if (plan_.schedule.specialize && has_rings_in_several_loops(*outcome_.scheduled))
      offer("loops that follow each other share their rings", false).share_rings = true;
  }

  void hold_narrow() {
    if (may_widen_again(plan_, machine_))
      offer("tiles wait for reductions in their narrow dtype", false).widen_again = true;
  }

  // By as many registers as are lacking; or, where only ptxas finds a fault, by all of them.
  void hold_less() {
    if (outcome_.held_registers == 0) return;
    std::int64_t lacking = 0;
    for (const Op* role : all_ops(*machine_.body, Opcode::Role))
      lacking = std::max(lacking, registers_needed(*role).registers - register_budget(machine_, *role));
    const std::int64_t most = lacking > 0 ? std::max<std::int64_t>(outcome_.held_registers - lacking, 0) : 0;
    offer("an operand is read from its slot in each step", false).most_held = static_cast<int>(most);
  }

  // Blocks that share an SM do not trade registers, so every warp gets what the neediest does.
  void drop_blocks() {
    std::int64_t needed = 0;
    for (const Op* role : all_ops(*machine_.body, Opcode::Role))
      needed = std::max(needed, registers_needed(*role).registers);
    const auto warps = static_cast<int>(machine_.attributes.integer("warps"));
    auto blocks = static_cast<int>(machine_.attributes.integer("blocks_per_sm")) - 1;
    while (blocks > 1 && entry_registers(warps, blocks) < needed) --blocks;
    if (blocks == 0) return;
    Schedule& fewer = offer(fmt::format("an SM holds {} block{}", blocks, blocks > 1 ? "s" : ""));
    fewer.blocks_per_sm = blocks;
    fewer.crowds_sm = false;
  }

  void drop_warp_hints() {
    if (is_explicit(*plan_.program)) return;
    const Schedule own = first_plan(plan_.program, target_, WarpHints::Ignored).schedule;
    if (own.warps != plan_.schedule.warps || own.ping_pong != plan_.schedule.ping_pong)
      offer(fmt::format("{} warps compute together", own.warps)) = own;
  }

  void retile_by(std::optional<Remedy> (*propose)(const Plan&, const Target&)) {
    if (is_explicit(*plan_.program)) return;
    if (std::optional<Remedy> remedy = propose(plan_, target_)) found_.push_back(std::move(*remedy));
  }

  void retile() {
    retile_by(swap_prepared_operands);
    retile_by(cut_tiles);
  }

  const Plan& plan_;
  const Outcome& outcome_;
  const Kernel& machine_;
  const Target& target_;
  std::vector<Remedy> found_;
};

}  // namespace

std::vector<Remedy> remedies_for(const Fault& fault, const Plan& plan, const Outcome& outcome, const Target& target) {
  return Remedies(plan, outcome, target).to(fault.kind);
}

// Beside products, the instructions that it costs are not to spare.
bool may_widen_again(const Plan& plan, const Kernel& machine) {
  return !plan.schedule.widen_again && tensor_core_products(*plan.program).empty() && widens_tiles(machine);
}

Remedy last_resort(Plan plan) {
  plan.schedule.specialize = plan.schedule.overlap_products = plan.schedule.split_float32 = false;
  return {std::move(plan), "no roles"};
}

}  // namespace hocket
