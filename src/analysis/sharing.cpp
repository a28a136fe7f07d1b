#include "analysis/sharing.hpp"

#include <algorithm>
#include <map>
#include <optional>

#include "analysis/memory.hpp"
#include "ir/access.hpp"
#include "ir/rewrite.hpp"

namespace hocket {
namespace {

enum class Manner : std::uint8_t { Reads, AddsUp, Stores, Updates };

Manner manner_of(const Op& op, const Uses& uses) {
  if (!writes_global(op)) return Manner::Reads;
  if (op.is(Opcode::TmaStore) && op.attributes.has("add")) return Manner::AddsUp;
  if (!op.is(Opcode::Atomic) && !op.is(Opcode::AtomicGlobal)) return Manner::Stores;
  const bool adds_up = op.attributes.text("op") == "add" && op.attributes.text("order") == "relaxed";
  return adds_up && (op.results.size() == 0 || uses.of(op.result()).empty()) ? Manner::AddsUp : Manner::Updates;
}

// The remainder, if the condition is that the round of a block loop is even, or that it is odd.
std::optional<std::int64_t> parity_tested_by(const Value* condition) {
  const Op* test = condition->made_by(Opcode::Eq);
  const Op* low = test != nullptr ? test->operands[0]->op : nullptr;
  if (low == nullptr || (!low->is(Opcode::And) && !low->is(Opcode::Mod))) return {};
  const Value* round = low->operands[0];
  const Op* loop = round->op == nullptr ? round->region->parent : nullptr;
  if (loop == nullptr || !loop->is(Opcode::Blocks) || round != loop->body().arguments[3]) return {};
  if (constant_integer(low->operands[1]) != (low->is(Opcode::And) ? 1 : 2)) return {};
  const std::optional<std::int64_t> remainder = constant_integer(test->operands[1]);
  return remainder == 0 || remainder == 1 ? remainder : std::nullopt;
}

// That of the rounds in which the op runs, or -1.
std::int64_t parity_of(const Op& op) {
  const Op* outer = op.parent->parent;
  if (outer == nullptr) return -1;
  const auto tested = outer->is(Opcode::If) ? parity_tested_by(outer->operands[0]) : std::nullopt;
  return tested ? *tested ^ (op.parent == outer->regions[0].get() ? 0 : 1) : parity_of(*outer);
}

struct User {
  auto operator<=>(const User&) const = default;

  const Op* role;
  Manner manner;
  std::int64_t parity;
};

bool fills_slot(const Op& op, const Uses& uses) {
  if (!op.is(Opcode::LoadAsync)) return op.is(Opcode::TmaLoad) || op.is(Opcode::Multicast) || op.is(Opcode::CopyAsync);
  return std::ranges::all_of(uses.of(op.result()), [](const Use& use) { return use.op->is(Opcode::Put); });
}

}  // namespace

std::set<std::int64_t> classes_touched(const Kernel& kernel, const Op& op) {
  switch (op.opcode) {
    case Opcode::LoadGlobal:
    case Opcode::StoreGlobal:
    case Opcode::AtomicGlobal: return alias_classes(kernel, op.operands[0]);
    case Opcode::CopyAsync: return alias_classes(kernel, op.operands[2]);
    case Opcode::TmaLoad:
    case Opcode::Multicast:
    case Opcode::TmaStore: return alias_classes(kernel, op.operands[0]->op->operands[0]);
    default: return Access::matches(op) ? alias_classes(kernel, Access(op).view.base()) : std::set<std::int64_t>{};
  }
}

bool writes_global(const Op& op) {
  return op.is(Opcode::StoreGlobal) || op.is(Opcode::AtomicGlobal) || op.is(Opcode::TmaStore) ||
         (Access::matches(op) && op.has(kWrites));
}

Sharing::Sharing(const Kernel& kernel) {
  const std::vector<Op*> roles = all_ops(*kernel.body, Opcode::Role);
  any_ = std::ranges::any_of(all_ops(*kernel.body), [](const Op* op) { return acquires(*op) || releases(*op); });
  if (roles.size() < 2) return;
  const Uses uses(*kernel.body);
  std::map<std::int64_t, std::set<User>> users;  // of each class
  std::set<const Op*> releasing;
  for (const Op* role : roles) {
    for (const Op* op : all_ops(role->body())) {
      for (const std::int64_t id : classes_touched(kernel, *op))
        users[id].insert({role, manner_of(*op, uses), parity_of(*op)});
      if (releases(*op)) releasing.insert(role);
    }
  }
  for (const Op* role : roles) {
    for (const Op* op : all_ops(role->body())) {
      const auto conflicts = [&](const User& other) {
        const Manner manner = manner_of(*op, uses);
        if (other.role == role) return false;
        if (other.manner != manner || manner == Manner::Updates) return true;
        if (manner != Manner::Stores) return false;
        const bool alternate = kernel.attributes.has("alternates") || other.parity == 1 - parity_of(*op);
        alternates_ |= alternate;
        return !alternate;
      };
      for (const std::int64_t id : classes_touched(kernel, *op)) {
        if (releasing.size() == releasing.count(role) && std::ranges::none_of(users[id], conflicts)) continue;
        any_ = true;
        if (!fills_slot(*op, uses)) published_.insert(op);
      }
    }
  }
}

}  // namespace hocket
