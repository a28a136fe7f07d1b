#include "explicit/loans.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <deque>
#include <map>
#include <optional>
#include <set>
#include <unordered_map>

#include "ir/access.hpp"
#include "ir/axes.hpp"
#include "ir/rewrite.hpp"

namespace hocket {
namespace {

bool is_view(const Op& op) { return renamed_axes(op) && op.result()->type.rank() > 0; }
bool is_on(const Op& op, Opcode opcode, const Value* channel) { return op.is(opcode) && op.operands[0] == channel; }

bool is_factor(const Use& use) { return is_product(*use.op) && use.operand < 2; }

// The get in whose slot a tile lies, or null.
const Op* lender_of(const Value* tile) {
  while (tile->op != nullptr && tile->type.rank() > 0 && is_view(*tile->op)) tile = tile->op->operands[0];
  return tile->type.rank() > 0 ? tile->made_by(Opcode::Get) : nullptr;
}

// Whether a slot of the channel may be returned on the way from one op to a later one within its region.
bool may_return_between(const Op& from, Op* to, const Value* channel) {
  const auto returns = [&](const Op& op) {
    return contains(op, [&](const Op& inner) { return is_on(inner, Opcode::Consumed, channel); });
  };
  for (; to->parent != from.parent; to = to->parent->parent) {
    const Op& outer = *to->parent->parent;
    if (repeats(outer) ? returns(outer) : std::any_of(to->parent->ops.begin(), to->position, returns)) return true;
  }
  return std::any_of(from.position, to->position, returns);
}

// Follows the slots that one role holds of one channel, for as long as their number is the same on every path.
class Ledger {
 public:
  Ledger(Region& role, const Value* channel) : channel_(channel) { walk(role, {}); }

  // The `consumed` that has surely returned the get's slot by the time the op runs, or null.
  [[nodiscard]] const Op* returned(const Op* get, const Op* op) const {
    const auto found = late_reads_.find({get, op});
    return found == late_reads_.end() ? nullptr : found->second;
  }

 private:
  struct State {
    std::optional<std::deque<const Op*>> held = std::deque<const Op*>{};  // oldest first; null for "some get"
    std::map<const Op*, const Op*> returned;                              // for a get, its consumed
    std::map<const Op*, const Op*> read_by;  // for a get, a product that no wait at all has followed
  };

  // By how many slots the op adds to those that are held, if that is the same on every path.
  [[nodiscard]] std::optional<int> balance(const Op& op) const {
    if (op.regions.empty()) return int{is_on(op, Opcode::Get, channel_)} - int{is_on(op, Opcode::Consumed, channel_)};
    std::set<int> sums;
    if (repeats(op)) sums.insert(0);
    for (const auto& region : op.regions) {
      int sum = 0;
      for (const Op& inner : region->ops) {
        const std::optional<int> own = balance(inner);
        if (!own) return std::nullopt;
        sum += *own;
      }
      sums.insert(sum);
    }
    return sums.size() == 1 ? std::optional(*sums.begin()) : std::nullopt;
  }

  State walk(Region& region, State state) {
    for (const Op& op : region.ops) {
      for (const Value* operand : op.operands) {
        const auto found = state.returned.find(lender_of(operand));
        if (found != state.returned.end()) late_reads_[{found->first, &op}] = found->second;
      }
      if (op.is(Opcode::Wait)) state.read_by.clear();
      for (int side = 0; side < 2 && op.is(Opcode::MmaAsync); ++side) state.read_by[lender_of(op.operands[side])] = &op;
      if (state.held && is_on(op, Opcode::Get, channel_)) state.held->push_back(&op);
      if (is_on(op, Opcode::Consumed, channel_)) give_back(op, state);
      if (!op.regions.empty()) state = walk_regions(op, std::move(state));
    }
    return state;
  }

  State walk_regions(const Op& op, State before) {
    if (repeats(op) && !balance(op)) before.held.reset();
    if (repeats(op)) before.read_by.clear();
    State after = walk(op.body(), before);
    const State other = op.is(Opcode::If) ? walk(*op.regions[1], before) : before;
    std::erase_if(after.returned, [&](const auto& entry) { return !other.returned.contains(entry.first); });
    std::erase_if(after.read_by, [&](const auto& entry) { return !other.read_by.contains(entry.first); });
    if (!after.held || !other.held || after.held->size() != other.held->size()) {
      after.held.reset();
    } else if (after.held != other.held) {
      after.held->assign(after.held->size(), nullptr);
    }
    return after;
  }

  void give_back(const Op& consumed, State& state) const {
    if (!state.held) return;
    if (state.held->empty()) {
      throw Error(ErrorKind::Protocol, consumed.location,
                  fmt::format("this returns a slot of {}, but none is borrowed", channel_name(channel_)),
                  "each consumed() needs a get() before it, in the same role");
    }
    const Op* get = state.held->front();
    state.held->pop_front();
    if (get == nullptr) return;
    if (state.read_by.contains(get)) {
      throw Error(ErrorKind::Protocol, consumed.location,
                  fmt::format("this returns a slot of {} while the product at {} may still be reading it",
                              channel_name(channel_), state.read_by.at(get)->location.brief()),
                  "wait for the product first");
    }
    state.returned[get] = &consumed;
  }

  const Value* channel_;
  std::map<std::pair<const Op*, const Op*>, const Op*> late_reads_;
};

Value* copy_at(Inserter at, Value* tile, bool is_guard) {
  Value* copy = at.value(Opcode::Copy, {tile}, tile->type);
  copy->op->attributes.set_flag("guard", is_guard);
  return copy;
}

void guard_reads(Value* tile, const Op& get, const Ledger& ledger, const Uses& uses) {
  const Value* channel = get.operands[0];
  Value* copy = nullptr;
  for (const Use& use : uses.of(tile)) {
    Op& reader = *use.op;
    const Op* consumed = ledger.returned(&get, &reader);
    if (consumed != nullptr && tile->op == &get) {
      throw Error(ErrorKind::Protocol, reader.location,
                  fmt::format("this uses {} from the get() at {}, whose slot was returned at {}",
                              tile->name.empty() ? "a tile" : "`" + tile->name + "`", get.location.brief(),
                              consumed->location.brief()),
                  "call consumed() after the last use of the tile, or keep a ct.copy() of it");
    }
    if (tile->op != &get && (is_factor(use) ? consumed != nullptr : may_return_between(*tile->op, &reader, channel))) {
      if (copy == nullptr) copy = copy_at(Inserter::after(*tile->op), tile, false);
      reader.operands[use.operand] = copy;
    } else if (is_view(reader)) {
      guard_reads(reader.result(), get, ledger, uses);
    } else if (!is_factor(use) && !reader.is(Opcode::Copy) && !reader.is(Opcode::Put)) {
      reader.operands[use.operand] = copy_at(Inserter::before(reader), tile, true);
    }
  }
}

// Whether anything would read the tile too late, were it not a copy. A product in flight reads it at any later time.
bool is_needed(const Op& guard, const Value* tile, const Value* channel, const Uses& uses) {
  return std::ranges::any_of(uses.of(tile), [&](const Use& use) {
    if (is_view(*use.op)) return is_needed(guard, use.op->result(), channel, uses);
    return (is_factor(use) && use.op->is(Opcode::MmaAsync)) || may_return_between(guard, use.op, channel);
  });
}

// A guard that stays is an ordinary copy, so it can stand for a later one of the same tile, and the other way round.
void share_copies(Kernel& kernel) {
  Uses uses(*kernel.body);
  std::vector<const Op*> kept;
  for (const Op* copy : all_ops(*kernel.body, Opcode::Copy)) {
    const auto earlier = std::ranges::find_if(kept, [&](const Op* other) {
      return other->operands == copy->operands && other->parent->encloses(copy->parent);
    });
    if (earlier == kept.end()) {
      kept.push_back(copy);
    } else {
      uses.replace(copy->result(), (*earlier)->result());
    }
  }
  remove_dead_code(kernel);
}

}  // namespace

void guard_loans(Kernel& kernel) {
  for (const Op* role : all_ops(*kernel.body, Opcode::Role)) {
    const Uses uses(role->body());
    const std::vector<Op*> gets = all_ops(role->body(), Opcode::Get);
    std::unordered_map<const Value*, Ledger> ledgers;
    for (const Op* get : gets) ledgers.try_emplace(get->operands[0], role->body(), get->operands[0]);
    for (const Op* get : gets) {
      for (Value* item : get->results.all()) {
        if (item->type.rank() > 0) guard_reads(item, *get, ledgers.at(get->operands[0]), uses);
      }
    }
  }
}

void remove_idle_guards(Kernel& kernel) {
  Uses uses(*kernel.body);
  for (Op* copy : all_ops(*kernel.body, Opcode::Copy)) {
    if (!copy->attributes.has("guard")) continue;
    copy->attributes.erase("guard");
    const Op* get = lender_of(copy->operands[0]);
    if (get == nullptr || !is_needed(*copy, copy->result(), get->operands[0], uses)) {
      uses.replace(copy->result(), copy->operands[0]);
    }
  }
  remove_dead_code(kernel);
  share_copies(kernel);
}

std::string channel_name(const Value* channel) {
  return channel->name.empty() ? "the channel at " + channel->op->location.brief() : "channel `" + channel->name + "`";
}

}  // namespace hocket
