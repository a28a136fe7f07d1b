#include "explicit/admit.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <optional>

#include "analysis/memory.hpp"
#include "explicit/loans.hpp"
#include "ir/access.hpp"
#include "ir/builder/typing.hpp"
#include "ir/rewrite.hpp"
#include "target/target.hpp"

namespace hocket {
namespace {

constexpr std::size_t kMostRoles = kMaxWarps / kWarpsPerGroup;

const Op* role_around(const Op& op) {
  const Op* outer = &op;
  while (outer != nullptr && !outer->is(Opcode::Role)) outer = outer->parent->parent;
  return outer;
}

std::string role_name(const Op& op) { return fmt::format("role `{}`", role_around(op)->attributes.text("name")); }

// ---- Roles

void check_warps(const std::vector<Op*>& roles) {
  std::map<std::string_view, const Op*> named;
  std::int64_t warps = 0;
  for (const Op* role : roles) {
    const auto [earlier, is_new] = named.emplace(role->attributes.text("name"), role);
    if (!is_new) {
      throw Error(ErrorKind::Value, role->location,
                  fmt::format("there is already a {}, at {}", role_name(*role), earlier->second->location.brief()),
                  "give each role its own name");
    }
    const std::int64_t own = role->attributes.integer("warps");
    if (roles.size() > 1 && own % kWarpsPerGroup != 0) {
      throw Error(ErrorKind::Value, role->location, "beside other roles, a role takes whole warp groups",
                  "a warp group is 4 warps; use warp_groups=");
    }
    warps += own;
    if (warps > kMaxWarps) {
      throw Error(ErrorKind::UnsupportedFeature, role->location,
                  fmt::format("with {}, the roles have {} warp groups, but a block can have {}", role_name(*role),
                              warps / kWarpsPerGroup, kMostRoles));
    }
  }
}

void check_common_code(Kernel& kernel) {
  const Memory memory(kernel);
  for (const Op* op : all_ops(*kernel.body)) {
    const bool may_repeat = op->is(Opcode::Blocks) || op->is(Opcode::Assert) || op->is(Opcode::AwaitPreviousGrid);
    if (role_around(*op) != nullptr || may_repeat) continue;
    if (must_run(*op)) {
      throw Error(ErrorKind::Syntax, op->location, fmt::format("this {} is outside every role", op->name()),
                  "every role runs the code around it, so move this into one of them");
    }
    if (op->has(kReads) && memory.may_be_written(*op)) {
      throw Error(ErrorKind::Syntax, op->location,
                  fmt::format("this loads from {} outside every role, but the kernel may write that array",
                              array_name(kernel, *op)),
                  "the roles might see different values; load it in one role, and send it through a channel");
    }
  }
}

// A role at the top of the kernel, which runs the whole program but for the other roles.
void hoist_role(Kernel& kernel, const std::vector<Op*>& program, const Attributes& attributes,
                const Location& location) {
  Region& body = add_role(kernel, program, attributes, location);
  for (Op* inner : all_ops(body, Opcode::Role)) {
    std::list<Op>& ops = inner->body().ops;
    while (inner->attributes == attributes && ops.size() > 1) move_before(ops.front(), *inner);
    inner->erase();
  }
}

void gather_roles(Kernel& kernel) {
  const std::vector<Op*> roles = all_ops(*kernel.body, Opcode::Role);
  check_warps(roles);
  if (!roles.empty()) check_common_code(kernel);
  std::vector<Op*> program;
  for (Op& op : kernel.body->ops) {
    if (!op.is(Opcode::Channel) && !op.is(Opcode::Yield)) program.push_back(&op);
  }
  if (roles.empty()) hoist_role(kernel, program, {{"name", "main"}, {"warps", kWarpsPerGroup}}, kernel.location);
  for (const Op* role : roles) hoist_role(kernel, program, role->attributes, role->location);
  for (Op* op : program) op->erase();
  remove_unobservable_code(kernel);
}

// ---- Block loops

void check_block_loop(Op& role, const Op& model) {
  const std::vector<Op*> loops = all_ops(role.body(), Opcode::Blocks);
  const char* help = "in a persistent kernel every role has one such loop, and all have the same order";
  if (loops.empty()) {
    throw Error(ErrorKind::Syntax, role.location,
                fmt::format("{} has no loop over ct.blocks(), unlike {}", role_name(role), role_name(model)), help);
  }
  if (loops.size() > 1) {
    throw Error(ErrorKind::Syntax, loops[1]->location, role_name(role) + " loops over ct.blocks() twice", help);
  }
  if (loops[0]->attributes != model.attributes) {
    throw Error(ErrorKind::Value, loops[0]->location,
                "this loop takes the blocks in another order than that at " + model.location.brief(), help);
  }
}

// Within a block loop, `bid` is the logical block.
void bind_block_ids(Kernel& kernel) {
  const std::vector<Op*> loops = all_ops(*kernel.body, Opcode::Blocks);
  if (loops.empty()) return;
  for (Op* role : all_ops(*kernel.body, Opcode::Role)) check_block_loop(*role, *loops[0]);
  Uses uses(*kernel.body);
  for (const Op* loop : loops) {
    for (Op* id : all_ops(loop->body(), Opcode::BlockId)) {
      Value* coordinate = loop->body().arguments[id->attributes.integer("axis")];
      if (coordinate->name.empty()) coordinate->name = id->result()->name;
      uses.replace(id->result(), coordinate);
      id->erase();
    }
  }
  if (const std::vector<Op*> strays = all_ops(*kernel.body, Opcode::BlockId); !strays.empty()) {
    throw Error(ErrorKind::Syntax, strays[0]->location, "ct.bid() is outside the loop over ct.blocks()",
                "in a persistent kernel there is a current block only inside that loop");
  }
}

// ---- Turns

constexpr const char* kTurnHelp = "take_turn() and pass_turn() must alternate on every path, as in `with ct.turn():`";

// The take_turn that has yet to be passed on, or null; nothing if paths disagree.
using Turn = std::optional<const Op*>;

bool is_turn(const Op& op) { return op.is(Opcode::TakeTurn) || op.is(Opcode::PassTurn); }

Turn follow_turns(const Region& region, Turn turn) {
  for (const Op& op : region.ops) {
    if (is_turn(op)) {
      if (turn && (*turn == nullptr) != op.is(Opcode::TakeTurn)) {
        throw Error(ErrorKind::Protocol, op.location,
                    *turn == nullptr
                        ? "this passes on a turn that the role has not taken"
                        : fmt::format("this takes a turn while that of {} lasts", (*turn)->location.brief()),
                    kTurnHelp);
      }
      turn = op.is(Opcode::TakeTurn) ? &op : nullptr;
    } else if (contains(op, is_turn)) {
      // A later step of a loop may start as the first does not.
      const Turn one = follow_turns(op.body(), op.is(Opcode::If) ? turn : std::nullopt);
      if (!op.is(Opcode::If) && one) follow_turns(op.body(), one);
      const Turn other = op.is(Opcode::If) ? follow_turns(*op.regions[1], turn) : turn;
      turn = one && other && (*one == nullptr) == (*other == nullptr) ? one : std::nullopt;
    }
  }
  return turn;
}

void check_turns(const Op& role) {
  if (const Op* open = follow_turns(role.body(), nullptr).value_or(nullptr)) {
    throw Error(ErrorKind::Protocol, open->location, "the role ends without passing on this turn", kTurnHelp);
  }
}

// ---- Channels

std::string items_of(const Op& put) {
  std::vector<std::string> items;
  for (std::size_t i = 1; i < put.operands.size(); ++i) {
    Value tile{.type = put.operands[i]->type.with(Kind::Tile)};
    items.push_back(describe(&tile));
  }
  return items.empty() ? "nothing" : fmt::format("{}", fmt::join(items, " and "));
}

void check_put(const Op& put, const Op& first) {
  const std::string channel = channel_name(put.operands[0]);
  if (role_around(put) != role_around(first)) {
    throw Error(ErrorKind::Protocol, put.location,
                fmt::format("{} fills {}, but so does {}, at {}", role_name(put), channel, role_name(first),
                            first.location.brief()),
                "a channel has one writer; give each role its own");
  }
  if (items_of(put) != items_of(first)) {
    throw Error(ErrorKind::Type, put.location,
                fmt::format("this puts {} in {}, but the put() at {} gives it {}", items_of(put), channel,
                            first.location.brief(), items_of(first)),
                "every slot of a channel holds the same dtypes and shapes");
  }
}

// A slot is free after a fixed number of warps have returned it, whichever role they belong to.
void check_skip(const Op& skip, const Op& first, const Op* get) {
  const std::string channel = channel_name(skip.operands[0]);
  if (get == nullptr) {
    throw Error(ErrorKind::Protocol, skip.location,
                fmt::format("this skips a slot of {}, but {} never gets one", channel, role_name(skip)),
                "a role that does not read a channel has nothing to skip");
  }
  if (role_around(skip)->attributes.integer("warps") != role_around(first)->attributes.integer("warps")) {
    throw Error(ErrorKind::Protocol, skip.location,
                fmt::format("{} shares the slots of {} with {}, which has another number of warps", role_name(skip),
                            channel, role_name(first)),
                "roles that skip slots of one channel must be of one size");
  }
}

void check_channel(const std::vector<Use>& uses) {
  const auto find = [&](Opcode opcode, const Op* role) -> const Op* {
    const auto found = std::ranges::find_if(
        uses, [&](const Use& use) { return use.op->is(opcode) && (role == nullptr || role_around(*use.op) == role); });
    return found == uses.end() ? nullptr : found->op;
  };
  for (const Use& use : uses) {
    const Op& op = *use.op;
    const std::string channel = channel_name(op.operands[0]);
    if (op.is(Opcode::Put)) check_put(op, *find(Opcode::Put, nullptr));
    if (op.is(Opcode::Put) && find(Opcode::Get, nullptr) == nullptr) {
      throw Error(ErrorKind::Protocol, op.location, fmt::format("no role gets what this puts in {}", channel),
                  "the role would wait for ever once the channel is full");
    }
    if (op.is(Opcode::Consumed) && find(Opcode::Get, role_around(op)) == nullptr) {
      throw Error(ErrorKind::Protocol, op.location,
                  fmt::format("this returns a slot of {}, but {} never borrows one", channel, role_name(op)),
                  "each consumed() needs a get() before it, in the same role");
    }
    if (op.is(Opcode::Skip)) check_skip(op, *find(Opcode::Skip, nullptr), find(Opcode::Get, role_around(op)));
  }
}

}  // namespace

void admit(Kernel& kernel) {
  gather_roles(kernel);
  bind_block_ids(kernel);
  for (const Op* role : all_ops(*kernel.body, Opcode::Role)) check_turns(*role);
  const Uses uses(*kernel.body);
  for (const Op* channel : all_ops(*kernel.body, Opcode::Channel)) check_channel(uses.of(channel->result()));
  guard_loans(kernel);
  for (const Op* channel : all_ops(*kernel.body, Opcode::Channel)) {  // for the report, which gives no lines
    std::string& name = channel->result()->name;
    if (name.empty()) name = fmt::format("line_{}", channel->location.line);
  }
}

}  // namespace hocket
