#include <fmt/format.h>

#include <algorithm>

#include "allocate/registers.hpp"
#include "ir/access.hpp"
#include "ir/rewrite.hpp"
#include "target/products.hpp"

namespace hocket {
namespace {

constexpr std::int64_t kMostRegisters = 240;
constexpr std::int64_t kFewestRegisters = 24;
constexpr std::int64_t kFewestToCopy = 56;
constexpr std::int64_t kFewRegisters = 2;
constexpr std::int64_t kFewCopies = 8;
constexpr std::int64_t kRegistersInReserve = 8;  // of a role that multiplies, beyond the count
constexpr std::int64_t kPlenty = 64;             // more of them: its sums are then small
constexpr std::int64_t kEnoughForOrder = 40;     // of a thread that also works out an uneven order of blocks

bool multiplies(const Op& role) { return contains(role, holds_sums); }

// Such a role needs few registers, since the operands of tcgen05 lie in uniform ones.
bool only_issues_products(const Op& role) {
  return role.attributes.has("single_thread") && contains(role, [](const Op& op) { return op.is(Opcode::TensorMma); });
}

// Budgets that the user has set may leave too few registers for a role.
void check_budget(const Op& role, std::int64_t budget) {
  std::int64_t needed = kFewestRegisters;
  for (const Op* product : all_ops(role.body(), Opcode::Wgmma)) {
    needed = std::max(needed, (product->attributes.integer("n") / 2) + kRegistersBesideInstruction);
  }
  if (budget >= needed) return;
  throw Error(ErrorKind::Value, role.location,
              fmt::format("role `{}` needs at least {} registers a thread, but has {}", role.attributes.text("name"),
                          needed, std::max<std::int64_t>(budget, 0)),
              "change the roles' `registers`, or leave them to the compiler");
}

// Whether no thread ever has more than a few numbers of a tile, as where all but some vectors go by TMA.
bool handles_little(const Op& role) {
  const auto is_large = [](const Value* x) { return registers_of(x) > kFewRegisters; };
  return !contains(role, [&](const Op& op) { return std::ranges::any_of(op.results.all(), is_large); });
}

// Such offsets take two registers each, and ptxas keeps them rather than make them again.
bool multiplies_by_wide_stride(const Op& op) {
  return op.is(Opcode::Mul) && op.result()->dtype() == DType::I64 && registers_of(op.result()) > kFewRegisters &&
         std::ranges::none_of(op.operands, [](const Value* x) { return constant_integer(x).has_value(); });
}

// How many copies a thread starts, if all that it does is to look up a few rows and to copy them. Otherwise 0.
std::int64_t plain_copies(const Op& role) {
  std::int64_t copies = 0;
  for (const Op* op : all_ops(role.body())) {
    const bool reads_tile =
        op->is(Opcode::LoadMatrices) || (op->is(Opcode::LoadShared) && op->result()->type.size() > 1);
    if (reads_tile || op->attributes.has("checked")) return 0;
    if (op->is(Opcode::LoadGlobal) && registers_of(op->result()) > kFewCopies) return 0;
    copies += op->is(Opcode::CopyAsync) ? op->attributes.integer("count") : 0;
  }
  return copies;
}

bool gathers_little(const Op& role) {
  const std::int64_t copies = plain_copies(role);
  return copies > 0 && copies <= kFewCopies && !contains(role, multiplies_by_wide_stride);
}

// Beside sums in tensor memory there are registers to spare, also for a role that only passes tiles through them.
bool computes_tiles(const Op& role) {
  const bool is_roomy = std::ranges::count(role.parent->ops, Opcode::TensorBuffer, &Op::opcode) > 0;
  return contains(role, [&](const Op& op) {
    const bool loads =
        op.is(Opcode::LoadShared) || op.is(Opcode::LoadMatrices) || (is_roomy && op.is(Opcode::LoadGlobal));
    return loads && !op.result()->type.is_scalar();
  });
}

// What a role that does not multiply gets by with. One that computes tiles gets what the products can spare.
std::int64_t frugal_budget(const Op& role, int entry, std::int64_t spare) {
  if (role.attributes.has("single_thread") || (entry > 128 && handles_little(role))) return entry > 128 ? 40 : 32;
  if (gathers_little(role)) return entry > 128 || std::ranges::any_of(role.parent->ops, only_issues_products) ? 40 : 56;
  const std::int64_t least = entry > 128 ? 88 : kFewestToCopy;
  return computes_tiles(role) ? std::clamp<std::int64_t>(spare / role.attributes.integer("warps") / 8 * 8, least, 96)
                              : least;
}

std::int64_t share_of(std::int64_t pool, std::int64_t warps) { return std::min(pool / warps / 8 * 8, kMostRegisters); }

// Whether the role works out in 64 bits where the boxes of its loads lie, or sends the boxes of each warp of another.
// That takes more than a few scalars.
bool has_many_places(const Op& role) {
  constexpr std::size_t kFewBoxes = 16;
  const auto is_shifted = [](const Op* load) { return load->operands[0]->op->attributes.has("shifted"); };
  return std::ranges::any_of(all_ops(role.body(), Opcode::TmaLoad), is_shifted) ||
         all_ops(role.body(), Opcode::TmaStore).size() > kFewBoxes;
}

// A role may spill a few scalars with the `least` registers. That is better than products that do not fit. Gives what
// the pool gains.
std::int64_t squeeze(Op& role, std::int64_t least, const std::vector<Op*>& roles, std::int64_t pool,
                     std::int64_t computing_warps) {
  std::int64_t needed = 0;
  for (const Op* other : roles)
    needed = multiplies(*other) ? std::max(needed, registers_needed(*other).registers) : needed;
  const std::int64_t gain = (role.attributes.integer("registers") - least) * role.attributes.integer("warps");
  const std::int64_t share = share_of(pool, computing_warps);
  const bool is_short = has_many_places(role) ? needed > share : needed + kRegistersInReserve >= share;
  const bool is_worth_it = only_issues_products(role) || is_short;
  if (!is_worth_it || share_of(pool + gain, computing_warps) == share) return 0;
  role.attributes.set("registers", least);
  return gain;
}

// What the roles that compute cannot use keeps such a role from spilling. Gives what the pool loses.
std::int64_t top_up(Op& role, std::int64_t unused, std::int64_t entry) {
  constexpr std::int64_t kAmple = 64;
  const std::int64_t gain = std::min(kAmple, entry) - role.attributes.integer("registers");
  const std::int64_t cost = gain * role.attributes.integer("warps");
  if (cost > unused) return 0;
  role.attributes.set("registers", role.attributes.integer("registers") + gain);
  return cost;
}

}  // namespace

void trade_registers(Kernel& machine, const Target& target) {
  const std::vector<Op*> roles = all_ops(*machine.body, Opcode::Role);
  const auto warps = static_cast<int>(machine.attributes.integer("warps"));
  const int entry = entry_registers(warps);
  const bool is_wanted =
      std::ranges::any_of(roles, [](const Op* role) { return role->attributes.has("registers") || multiplies(*role); });
  if (!target.features.setmaxnreg || !is_wanted || roles.size() == 1 || entry > kMostRegisters ||
      machine.attributes.integer("blocks_per_sm", 1) > 1 || machine.attributes.has("lean_producers") ||
      machine.attributes.has("no_trades")) {
    for (Op* role : roles) role->attributes.erase("registers");
    return;
  }

  std::int64_t pool = std::int64_t{entry} * warps;
  std::int64_t spare = pool;
  for (const Op* role : roles) {
    const std::int64_t needed =
        multiplies(*role) ? (registers_needed(*role).registers + kRegistersInReserve + 7) / 8 * 8
        : computes_tiles(*role) && !role->attributes.has("single_thread") && !gathers_little(*role)
            ? 0
            : frugal_budget(*role, entry, 0);
    spare -= needed * role->attributes.integer("warps");
  }
  std::int64_t computing_warps = 0;
  std::vector<Op*> lone_threads;
  std::vector<Op*> copiers;
  const bool any_multiplies = std::ranges::any_of(roles, [](const Op* role) { return multiplies(*role); });
  for (Op* role : roles) {
    Attributes& own = role->attributes;
    if (!own.has("registers") && (any_multiplies ? multiplies(*role) : !own.has("single_thread"))) {
      computing_warps += own.integer("warps");
      continue;
    }
    if (!own.has("registers") && own.has("single_thread")) lone_threads.push_back(role);
    const std::int64_t frugal = frugal_budget(*role, entry, spare);
    if (!own.has("registers") && frugal > kFewestToCopy && plain_copies(*role) > 0) copiers.push_back(role);
    own.set("registers", own.integer("registers", std::min<std::int64_t>(frugal, entry)));
    pool -= own.integer("registers") * own.integer("warps");
  }
  if (computing_warps == warps) return;
  std::ranges::stable_partition(lone_threads, [](const Op* role) { return !only_issues_products(*role); });
  if (!lone_threads.empty() && computing_warps > 0) {
    Op& last = *lone_threads.back();
    const bool has_plenty = only_issues_products(last) && spare > kPlenty * computing_warps;
    pool += has_plenty ? -top_up(last, spare, kEnoughForOrder)
                       : squeeze(last, kFewestRegisters, roles, pool, computing_warps);
  }
  if (!copiers.empty() && computing_warps > 0)
    pool += squeeze(*copiers.back(), kFewestToCopy, roles, pool, computing_warps);
  for (Op* role : lone_threads) pool -= top_up(*role, pool - (kMostRegisters * computing_warps), entry);
  if (pool < 0) {
    throw Error(ErrorKind::Value, roles.back()->location,
                fmt::format("the roles' budgets come to {} registers, but a block of {} warps has {}",
                            ((std::int64_t{entry} * warps) - pool) * kLanes, warps, entry * warps * kLanes),
                fmt::format("they may average {} a thread", entry));
  }

  machine.attributes.set("entry_registers", entry);
  for (Op* role : roles) {
    if (!role->attributes.has("registers")) {
      role->attributes.set("registers", share_of(pool, computing_warps));
    }
    const std::int64_t count = role->attributes.integer("registers");
    check_budget(*role, count);
    Op& change = Inserter::at_start(role->body(), role->location).op(Opcode::SetRegisters, {}, {}, {{"count", count}});
    change.attributes.set_flag("grow", count > entry);
  }
}

}  // namespace hocket
