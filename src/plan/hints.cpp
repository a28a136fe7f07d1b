#include "plan/hints.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <variant>

#include "analysis/memory.hpp"
#include "ir/access.hpp"
#include "ir/rewrite.hpp"
#include "target/products.hpp"

namespace hocket {
namespace {

constexpr std::string_view kPrefix = "schedule_";
constexpr int kWarpsPerSm = 48;  // on the smallest target

struct Hint {
  std::string_view attribute;
  std::variant<std::monostate, int Schedule::*, bool Schedule::*> member;
  std::string_view obstacle;  // why it may not be followed
  int unit = 1;

  [[nodiscard]] std::string_view name() const {
    return attribute.starts_with(kPrefix) ? attribute.substr(kPrefix.size()) : attribute;
  }

  void set(Schedule& schedule, std::int64_t value) const {
    if (const auto* number = std::get_if<int Schedule::*>(&member)) schedule.** number = static_cast<int>(value) * unit;
    if (const auto* flag = std::get_if<bool Schedule::*>(&member)) schedule.** flag = value != 0;
  }

  [[nodiscard]] std::string show(const Schedule& schedule) const {
    if (const auto* flag = std::get_if<bool Schedule::*>(&member)) return schedule.**flag ? "True" : "False";
    return fmt::format("{}", static_cast<double>(schedule.*std::get<int Schedule::*>(member)) / unit);
  }
};

// Of two hints for one member, the later wins.
constexpr auto kHints = std::to_array<Hint>({
    {"num_ctas", &Schedule::ranks, "it takes an axis or a loop of sums that so many blocks of a cluster can share"},
    {"opt_level", {}, "every kernel is fully optimized"},
    {"num_worker_warps", &Schedule::warps},
    {"occupancy", &Schedule::blocks_per_sm},
#define HOCKET_SCHEDULE_FIELD(type, name, most, member, unit, initial, meaning, obstacle) \
  {"schedule_" #name, &Schedule::member, obstacle, unit},
#include "hocket/schedule.def"
#undef HOCKET_SCHEDULE_FIELD
});

// A hint of cuTile's that names no obstacle has that of the field for the same member.
std::string_view obstacle_of(const Hint& hint) {
  if (!hint.obstacle.empty()) return hint.obstacle;
  const auto explains = [&](const Hint& other) { return other.member == hint.member && !other.obstacle.empty(); };
  return std::ranges::find_if(kHints, explains)->obstacle;
}

Schedule with_every_hint(const Kernel& kernel, Schedule schedule) {
  for (const Hint& hint : kHints) {
    if (kernel.attributes.has(hint.attribute)) hint.set(schedule, kernel.attributes.integer(hint.attribute));
  }
  return schedule;
}

bool suits_warps(const Kernel& kernel, const Target& target, const Schedule& chosen, int warps) {
  if (warps + (chosen.specialize ? kWarpsPerGroup : 0) > kMaxWarps) return false;
  return std::ranges::none_of(all_mmas(*kernel.body), [&](const Op* product) {
    const ProductShape shape(*product);
    return plan_product(target, shape, warps).unit->bytes_per_cycle <
           plan_product(target, shape, chosen.warps).unit->bytes_per_cycle;
  });
}

bool suits_ping_pong(const Kernel& kernel, const Target& target) {
  const std::vector<Op*> products = all_mmas(*kernel.body);
  return !products.empty() && std::ranges::all_of(products, [&](const Op* product) {
    return plan_product(target, ProductShape(*product), kWarpsPerGroup).unit->completion == Completion::CommitGroup;
  });
}

// As many as an SM has warps for.
int most_blocks(const Kernel& kernel, const Schedule& schedule) {
  std::int64_t warps = 0;
  for (const Op* role : all_ops(*kernel.body, Opcode::Role)) warps += role->attributes.integer("warps");
  if (warps == 0) warps = schedule.warps + (schedule.specialize ? kWarpsPerGroup : 0);
  return static_cast<int>(kWarpsPerSm / warps);
}

// What the passes have done of all that they were allowed to.
Schedule achieved(Schedule schedule, const Outcome& outcome) {
  const auto carries_product = [](const Op* op) {
    return Loop::matches(*op) &&
           std::ranges::any_of(op->results.all(), [](const Value* x) { return x->type.kind == Kind::Future; });
  };
  Region& body = *outcome.scheduled->body;
  schedule.specialize = all_ops(body, Opcode::Role).size() > 1;
  schedule.persistent = !all_ops(body, Opcode::Blocks).empty();
  schedule.ping_pong = !all_ops(body, Opcode::Skip).empty();
  schedule.warps *= schedule.ping_pong ? 2 : 1;
  schedule.turns = !all_ops(body, Opcode::TakeTurn).empty();
  schedule.blocks_per_sm = static_cast<int>(outcome.scheduled->attributes.integer("blocks_per_sm", 1));
  schedule.max_depth = 0;
  for (const Op* channel : all_ops(body, Opcode::Channel)) {
    schedule.max_depth = std::max(schedule.max_depth, static_cast<int>(channel->attributes.integer("depth")));
  }
  schedule.ranks = static_cast<int>(outcome.machine->attributes.integer("ranks", 1));
  const bool is_split = !all_ops(body, Opcode::ReduceScatter).empty() || !all_ops(body, Opcode::AllToAll).empty();
  schedule.split_k = is_split ? schedule.ranks : 1;
  schedule.cluster = static_cast<int>(outcome.machine->attributes.integer("cluster", 1)) / schedule.ranks;
  schedule.rotate = outcome.has_rotated;
  schedule.overlap_products = outcome.has_rotated || has_role(*outcome.scheduled, kMultiplierName) ||
                              std::ranges::any_of(all_ops(body), carries_product);
  schedule.defer_stores = outcome.has_deferred;
  schedule.prefetch = !all_ops(*outcome.machine->body, Opcode::TmaPrefetch).empty();
  return schedule;
}

}  // namespace

bool has_hints_for_blocks(const Kernel& kernel) {
  using Member = decltype(Hint::member);
  constexpr auto kMembers = std::to_array<Member>({&Schedule::warps, &Schedule::blocks_per_sm, &Schedule::specialize,
                                                   &Schedule::persistent, &Schedule::ping_pong, &Schedule::cluster,
                                                   &Schedule::ranks, &Schedule::split_k, &Schedule::max_depth});
  return std::ranges::any_of(kHints, [&](const Hint& hint) {
    return kernel.attributes.has(hint.attribute) && std::ranges::count(kMembers, hint.member) > 0;
  });
}

int hinted_blocks(const Kernel& kernel) { return with_every_hint(kernel, {}).blocks_per_sm; }

bool draws_numbers(const Kernel& kernel, const Schedule& schedule) {
  return schedule.persistent && Memory(kernel).communication() != nullptr;
}

Schedule apply_hints(const Kernel& kernel, const Target& target, const Schedule& chosen, WarpHints warp_hints) {
  Schedule asked = with_every_hint(kernel, chosen);
  if (warp_hints == WarpHints::Ignored) asked.ping_pong = false;
  if (warp_hints == WarpHints::Ignored || !suits_warps(kernel, target, chosen, asked.warps)) asked.warps = chosen.warps;
  asked.specialize = asked.specialize && chosen.specialize;
  asked.persistent = asked.persistent && Memory(kernel).waiting() == nullptr;
  asked.overlap_products = asked.overlap_products && asked.max_depth > 1;
  asked.cluster = kernel.attributes.has("ranks") ? 1 : std::min(asked.cluster, target.features.largest_cluster);
  asked.ping_pong &=
      std::ranges::none_of(all_ops(*kernel.body), [](const Op* op) { return exchanges_across_cluster(*op); });
  if (draws_numbers(kernel, asked)) {
    asked.cluster = 1;
    asked.ping_pong = false;
  }
  const bool has_loop = asked.persistent || (chosen.ping_pong && !chosen.persistent);
  asked.ping_pong = asked.ping_pong && asked.specialize && has_loop && suits_ping_pong(kernel, target);
  if (asked.ping_pong) {
    asked.warps = kWarpsPerGroup;
    asked.blocks_per_sm = 1;
  } else if (asked.blocks_per_sm > chosen.blocks_per_sm || asked.warps != chosen.warps) {
    asked.blocks_per_sm = std::min(asked.blocks_per_sm, most_blocks(kernel, asked));
  }
  return asked;
}

void explain_hints(const Plan& plan, const Outcome& outcome, Remarks& remarks) {
  const Kernel& scheduled = *outcome.scheduled;
  const Schedule schedule = achieved(plan.schedule, outcome);
  for (const Hint& hint : kHints) {
    if (!scheduled.attributes.has(hint.attribute)) continue;
    const std::int64_t value = scheduled.attributes.integer(hint.attribute);
    const auto ignore = [&](std::string_view reason) {
      remarks.fell_back(scheduled.location, fmt::format("the hint {} is ignored: {}", hint.name(), reason));
    };
    if (std::holds_alternative<std::monostate>(hint.member)) {
      ignore(hint.obstacle);
      continue;
    }
    if (is_explicit(*plan.program) && hint.member != decltype(hint.member){&Schedule::blocks_per_sm}) {
      ignore("the kernel spells out its own schedule");
      continue;
    }
    Schedule asked;
    hint.set(asked, value);
    const std::string given = fmt::format("the hint {}={}", hint.name(), hint.show(asked));
    if (hint.show(asked) == hint.show(schedule)) {
      remarks.chose(scheduled.location, given + " is followed");
    } else {
      remarks.fell_back(scheduled.location,
                        fmt::format("{} is overridden by {}: {}", given, hint.show(schedule), obstacle_of(hint)));
    }
  }
}

}  // namespace hocket
