#include "ir/builder/futures.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <unordered_set>

#include "ir/access.hpp"
#include "ir/axes.hpp"
#include "ir/rewrite.hpp"

namespace hocket {
namespace {

std::string future_name(const Value* future) {
  return future->name.empty() ? "a future" : fmt::format("the future `{}`", future->name);
}

bool is_reshape_or_permute(const Op& op) { return op.is(Opcode::Reshape) || op.is(Opcode::Permute); }

// Whether a load can do what the op does, at no cost.
bool folds_into_load(const Op& op) {
  const bool converts = op.is(Opcode::Cast) || op.is(Opcode::Bitcast);
  return renamed_axes(op) || (converts && op.operands[0]->dtype() == DType::F32 && op.result()->dtype() == DType::TF32);
}

bool is_load(const Value* future) {
  const Op* op = future->op;
  return op != nullptr && (op->is(Opcode::LoadAsync) || (folds_into_load(*op) && is_future(future)));
}

// The values that control flow hands to others.
Values carried_values(Kernel& kernel) {
  Values carried;
  for (Op* op : all_ops(*kernel.body)) {
    if (!op->is(Opcode::If) && !Loop::matches(*op)) continue;
    for (Value* result : op->results.all()) {
      carried.push_back(result);
      if (Loop::matches(*op)) carried.push_back(Loop(*op).argument(result->index));
    }
  }
  return carried;
}

void spread_kinds(const Values& carried) {
  for (bool changed = true; changed;) {
    changed = false;
    for (Value* value : carried) {
      if (is_future(value) || std::ranges::none_of(incoming(value), is_future)) continue;
      value->type.kind = Kind::Future;
      changed = true;
    }
  }
}

void make_tiles_ready(Op& op) {
  for (int i = 0; i < std::ssize(op.operands); ++i) {
    Value*& operand = op.operands[i];
    const Value* becomes = destination({&op, i});
    if (is_future(operand) || !(op.is(Opcode::Wait) || (becomes != nullptr && is_future(becomes)))) continue;
    operand = Inserter::before(op).value(Opcode::Ready, {operand}, operand->type.with(Kind::Future));
  }
}

// Only a load that goes straight to the put can be copied into the slot. One that was carried is in registers.
void await_carried_items(Op& put) {
  for (Value*& item : put.operands) {
    if (is_future(item) && !is_load(item))
      item = Inserter::before(put).value(Opcode::Wait, {item}, item->type.with(Kind::Tile));
  }
}

// Finds dropped futures. Work in flight is a debt, which a wait, a put or a product that takes it over pays, and which
// control flow hands on. A carried value that is in debt on only some paths is given the benefit of the doubt, since
// a condition may well say on which. Even so, every future has to reach some payment.
class Debts {
 public:
  explicit Debts(Kernel& kernel) : uses_(*kernel.body) {}

  void check(const Value* future, const Location& location) const {
    std::unordered_set<const Value*> seen;
    const bool is_origin = incoming(future).empty();
    if (!owes(future, seen)) return;
    const bool is_never_paid = is_origin && !reaches_payment(future, seen = {});
    if (!is_never_paid && is_covered(future, *future->scope(), true)) return;
    throw Error(ErrorKind::Type, location,
                fmt::format("{} is dropped{}", future_name(future),
                            is_never_paid || uses_.of(future).empty() ? "" : " on some path"),
                is_origin ? "every future must be waited for, put in a channel, or given to mma_async as acc"
                          : "it is still in flight where this loop or branch hands it on; wait for it");
  }

 private:
  bool owes(const Value* future, std::unordered_set<const Value*>& seen) const {
    if (future->made_by(Opcode::Ready) != nullptr) return false;
    if (!seen.insert(future).second) return true;
    Values sources = incoming(future);
    if (future->op != nullptr && Loop::matches(*future->op)) sources = {sources[1]};  // the loop may well run
    return std::ranges::all_of(sources, [&](const Value* source) {
      return owes(source, seen) && !is_covered(source, *source->scope(), false);
    });
  }

  bool reaches_payment(const Value* future, std::unordered_set<const Value*>& seen) const {
    return seen.insert(future).second && std::ranges::any_of(uses_.of(future), [&](const Use& use) {
             const Value* result = destination(use);
             if (result == nullptr || reaches_payment(result, seen)) return true;
             return Loop::matches(*result->op) && reaches_payment(Loop(*result->op).argument(result->index), seen);
           });
  }

  // Whether every path through the region pays, or else hands on. Two branches that each do so on one side count,
  // since that is what an early exit becomes.
  [[nodiscard]] bool is_covered(const Value* future, const Region& region, bool or_hands_on) const {
    std::unordered_set<const Op*> branches;
    for (const Use& use : uses_.of(future)) {
      const Op* outer = ancestor_in(region, use.op);
      if (outer == nullptr || (!or_hands_on && destination(use) != nullptr)) continue;
      if (!outer->is(Opcode::If)) return true;
      branches.insert(outer);
    }
    if (branches.size() != 1) return !branches.empty();
    return std::ranges::all_of((*branches.begin())->regions,
                               [&](const auto& side) { return is_covered(future, *side, or_hands_on); });
  }

  Uses uses_;
};

void refuse_dropped(Kernel& kernel, const Values& carried) {
  const Debts debts(kernel);
  for (const Op* op : all_ops(*kernel.body)) {
    if (op->regions.empty() && op->results.size() == 1 && is_future(op->result())) {
      debts.check(op->result(), op->location);
    }
  }
  for (const Value* value : carried) {
    if (is_future(value)) debts.check(value, (value->op != nullptr ? value->op : value->region->parent)->location);
  }
}

void refuse_taken_over(const Op& product, const Uses& uses) {
  const Value* future = product.operands[2];
  bool is_taken = false;
  for (const Use& use : uses.of(future)) {
    const bool needs_tile = use.op->is(Opcode::Wait) ? use.op->results.size() > 0 : destination(use) == nullptr;
    if (is_taken && needs_tile && product.parent->encloses(use.op->parent)) {
      throw Error(ErrorKind::Type, use.op->location,
                  fmt::format("this needs the tile of {}, but the product at {} has taken that over",
                              future_name(future), product.location.brief()),
                  "use that product's future; a wait for this one only says that it is complete");
    }
    is_taken = is_taken || use.op == &product;
  }
}

// The same load, as tf32 or with the axes of its tile renamed.
void fold_into_load(Op& op) {
  const Op& load = *op.operands[0]->op;
  Values operands = load.operands;
  Ints axes = load.attributes.ints("axes");
  if (const std::optional<Ints> renamed = renamed_axes(op)) {
    Inserter at = Inserter::before(op);
    for (Value*& operand : operands) {
      if (operand->type.rank() == 0) continue;
      operand = at.value(op.opcode, {operand}, operand->type.with(op.result()->shape()), op.attributes);
    }
    for (std::int64_t& axis : axes) axis = axis < 0 ? -1 : (*renamed)[axis];
  }
  const bool keeps_bits = op.is(Opcode::Bitcast) || load.attributes.has("bitcast");
  op.opcode = Opcode::LoadAsync;
  op.operands = std::move(operands);
  op.location = load.location;
  op.attributes = load.attributes;
  op.attributes.set("axes", axes);
  op.attributes.set_flag("bitcast", keeps_bits);
}

}  // namespace

void refuse_unawaited_operands(const Op& op) {
  if (op.is(Opcode::Wait) || op.is(Opcode::Yield)) return;
  for (int i = 0; i < std::ssize(op.operands); ++i) {
    const Value* operand = op.operands[i];
    if (!is_future(operand) || (op.is(Opcode::MmaAsync) && i == 2)) continue;
    if (Loop::matches(op) && i >= std::ssize(op.operands) - op.results.size()) continue;
    if (op.is(Opcode::Put) ? operand->made_by(Opcode::MmaAsync) == nullptr : is_load(operand) && folds_into_load(op))
      continue;
    const char* help = "its wait() gives the tile";
    if (op.is(Opcode::Put)) help = "put() takes the futures of loads; wait() gives the tile of a product";
    if (is_reshape_or_permute(op))
      help = "before its wait(), only a load can be permuted, or gain or lose axes of extent 1";
    if (op.is(Opcode::Cast) || op.is(Opcode::Bitcast))
      help = "its wait() gives the tile; before that, only a load of float32 can become tfloat32";
    throw Error(ErrorKind::Type, op.location, fmt::format("this reads {} without waiting for it", future_name(operand)),
                help);
  }
}

void settle_futures(Kernel& kernel) {
  const Values carried = carried_values(kernel);
  spread_kinds(carried);
  for (Op* op : all_ops(*kernel.body)) {
    refuse_unawaited_operands(*op);
    make_tiles_ready(*op);
    if (op->is(Opcode::Put)) await_carried_items(*op);
  }
  refuse_dropped(kernel, carried);
  for (Op* op : all_ops(*kernel.body)) {
    if (folds_into_load(*op) && is_future(op->result())) fold_into_load(*op);
  }
  remove_unobservable_code(kernel);

  const Uses uses(*kernel.body);
  for (Op* wait : all_ops(*kernel.body, Opcode::Wait)) {
    if (uses.of(wait->result()).empty()) wait->results.erase(0);
  }
  for (const Op* product : all_ops(*kernel.body, Opcode::MmaAsync)) {
    if (is_future(product->operands[2])) refuse_taken_over(*product, uses);
  }
}

}  // namespace hocket
