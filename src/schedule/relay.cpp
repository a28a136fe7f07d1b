#include "schedule/relay.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <unordered_set>

#include "analysis/contiguity.hpp"
#include "analysis/dependence.hpp"
#include "analysis/recompute.hpp"
#include "ir/axes.hpp"
#include "ir/nibbles.hpp"
#include "ir/rewrite.hpp"
#include "schedule/exchanges.hpp"
#include "schedule/futures.hpp"
#include "schedule/hand_overs.hpp"
#include "schedule/schedule.hpp"
#include "target/products.hpp"

namespace hocket {
namespace {

constexpr int kSummedAxis = 0;  // of a right operand

std::vector<Op*> wide_products(Kernel& kernel, const Schedule& schedule, const Target& target) {
  std::vector<Op*> products = all_mmas(*kernel.body);
  std::erase_if(products, [&](const Op* op) {
    return op->result()->type.rank() != 2 ||
           plan_product(target, ProductShape(*op), schedule.warps).unit->right != Storage::Shared;
  });
  return products;
}

// Lane t of a quad holds columns 8a + 2t + e of a result. Along the axis, moves each to where that lane holds a left
// operand of this dtype: to 4t + 2a + e for 8 bits, and to 8a + 4e + t for 32.
Value* regroup(Inserter& at, Value* tile, int axis, DType dtype) {
  const Shape lowest = bit_width(dtype) == 8 ? Shape{2, 4, 2} : Shape{4, 2, 1};
  Shape digits = tile->shape();
  digits[axis] /= lowest[0] * lowest[1] * lowest[2];
  digits.insert(digits.begin() + axis + 1, lowest.begin(), lowest.end());
  Ints order{0, 1, 2, 3, 4};
  std::swap(order[axis + 1], order[axis + 2]);
  return at.reshape(at.permute(at.reshape(tile, digits), order), tile->shape());
}

// Products of one region whose right operands are computed from the same deliveries or together, and the ops that
// compute those. A product with scales can take nothing from registers, so any of its other operands may go along.
class RightOperands {
 public:
  explicit RightOperands(std::vector<Use> given) : operands(std::move(given)), products{operands[0].op} {
    for (const auto& [product, operand] : operands) {
      const std::vector<const Op*> slice = backward_slice({product->operands[operand]}).ops;
      ops_.insert(slice.begin(), slice.end());
    }
  }

  bool absorb(const RightOperands& other) {
    const auto is_shared = [&](const Op* op) { return is_delivered(op) && ops_.contains(op); };
    if (other.products[0]->parent != products[0]->parent) return false;
    if (std::ranges::none_of(other.ops_, is_shared) && !is_made_along(other)) return false;
    products.insert(products.end(), other.products.begin(), other.products.end());
    operands.insert(operands.end(), other.operands.begin(), other.operands.end());
    ops_.insert(other.ops_.begin(), other.ops_.end());
    return true;
  }

  // Whether another role could take the ops over: nothing else needs the tiles that they get from channels, nor what
  // they add up in an order of their own, and the rest may be computed twice.
  bool can_move(const Kernel& kernel, const Memory& memory, const Uses& uses) {
    return std::ranges::any_of(ops_, is_delivered) && std::ranges::all_of(ops_, [&](const Op* op) {
             const bool combines = op->is(Opcode::Reduce) || op->is(Opcode::Scan);
             return may_recompute(*op, memory) || is_ticket(kernel, *op) ||
                    ((is_delivered(op) || combines) && stays_within(*op, uses));
           });
  }

  // A small tile that is reduced from those deliveries alone before the first product goes along.
  void adopt_summaries(const Uses& uses) {
    std::unordered_set<const Op*> earlier;
    for (auto op = products[0]->parent->ops.begin(); op != products[0]->position; ++op) earlier.insert(&*op);
    for (Op& op : products[0]->parent->ops) {
      if (!earlier.contains(&op) || ops_.contains(&op) || !op.is(Opcode::Reduce) || op.results.size() != 1) continue;
      const std::vector<const Op*> slice = backward_slice({op.result()}).ops;
      const auto is_foreign = [&](const Op* each) { return is_delivered(each) && !ops_.contains(each); };
      const auto is_early = [&](const Use& use) { return earlier.contains(use.op); };
      if (op.result()->type.size() > kRelayThreads || std::ranges::none_of(slice, is_delivered) ||
          std::ranges::any_of(slice, is_foreign) || std::ranges::any_of(uses.of(op.result()), is_early))
        continue;
      ops_.insert(slice.begin(), slice.end());
      visited_.insert(summaries.emplace_back(op.result())->op);
    }
  }

  // A producer fills its rings in the order of the program, and stops at a full one. These loads have further to go
  // than the others of their step, and so should not stand behind them.
  void load_first() const {
    Region& step = *products[0]->parent;
    const auto other =
        std::ranges::find_if(step.ops, [&](const Op& op) { return op.is(Opcode::LoadAsync) && !ops_.contains(&op); });
    Values tiles;
    for (const Op* op : ops_) {
      if (is_delivered(op)) tiles.push_back(op->result());
    }
    const std::vector<const Op*> slice = backward_slice(tiles).ops;
    std::vector<Op*> moved;
    bool is_barred = false;
    for (auto op = other; op != step.ops.end(); ++op) {
      is_barred |= !op->regions.empty() || (must_run(*op) && !is_delivered(&*op) && !op->is(Opcode::LoadAsync));
      if (std::ranges::count(slice, &*op) == 0) continue;
      if (is_barred) return;
      moved.push_back(&*op);
    }
    for (Op* op : moved) move_before(*op, *other);
  }

  std::vector<Use> operands;
  std::vector<Op*> products;
  Values summaries;

 private:
  static bool is_delivered(const Op* op) { return awaits(*op, Opcode::LoadAsync); }

  // Whether they meet the same left operand, and are there by the first product. One slot then saves a fence and a
  // wait.
  [[nodiscard]] bool is_made_along(const RightOperands& other) const {
    const auto is_same_left = [&](const Op* own) { return own->operands[0] == other.products[0]->operands[0]; };
    const auto is_late = [&](const Op& op) { return other.ops_.contains(&op) && !op.is(Opcode::Permute); };
    return std::ranges::any_of(products, is_same_left) &&
           std::none_of(products[0]->position, other.products[0]->position, is_late);
  }

  bool stays_within(const Op& op, const Uses& uses) {
    if (op.parent != products[0]->parent || op.results.size() != 1 || op.is(Opcode::If) || Loop::matches(op))
      return false;
    return !visited_.insert(&op).second || std::ranges::all_of(uses.of(op.result()), [&](const Use& use) {
      const auto is_it = [&](const Use& own) { return own.op == use.op && own.operand == use.operand; };
      if (std::ranges::count(products, use.op) > 0) return std::ranges::any_of(operands, is_it);
      return ops_.contains(use.op) && stays_within(*use.op, uses);
    });
  }

  std::unordered_set<const Op*> ops_;
  std::unordered_set<const Op*> visited_;
};

// A tile as the relay writes it, with its last axis contiguous.
struct Item {
  Item(const Use& use, const Facts& facts) : tile(use.op->operands[use.operand]) {
    const bool is_scales = use.operand > 2;  // which any load can put in their order
    const int summed = use.operand % 3 == 1 ? kSummedAxis : 1 - kSummedAxis;
    const int inner = axis_in_memory(tile, facts);
    const bool can_lie_across = byte_width(tile->dtype()) == 2 && inner != summed;  // wgmma transposes no others
    is_needed =
        !is_streamed(tile) || is_narrow_float(tile->dtype()) || (!is_scales && !can_lie_across && inner != summed);
    is_turned = turns_operand = summed == kSummedAxis && (!can_lie_across || inner < 0);
    for (; tile->made_by(Opcode::Permute) != nullptr; tile = tile->op->operands[0]) is_turned = !is_turned;
  }

  Value* tile;
  bool is_turned;      // the item is the transpose of `tile`
  bool turns_operand;  // and of the operand
  bool is_needed;      // wgmma cannot read the operand where a load leaves it
};

Value* relayed_copy(Inserter at, Value* tile) {
  return at.value(Opcode::Wait, {at.value(Opcode::Ready, {tile}, tile->type.with(Kind::Future))}, tile->type);
}

// Each item is marked once, and those that can be had by the first product stand together, so that they share a slot.
void mark_items(const RightOperands& group, const Facts& facts) {
  const std::vector<Op*>& products = group.products;
  std::unordered_set<const Op*> later;
  for (auto op = products[0]->position; op != products[0]->parent->ops.end(); ++op) later.insert(&*op);
  std::map<std::pair<const Value*, bool>, Value*> relayed;
  for (const Use& use : group.operands) {
    Op* product = use.op;
    Value*& operand = product->operands[use.operand];
    const Item item(use, facts);
    Value*& delivered = relayed[{item.tile, item.is_turned}];
    if (delivered == nullptr) {
      Inserter at = Inserter::before(later.contains(item.tile->op) ? *product : *products[0]);
      delivered = relayed_copy(at, item.is_turned ? at.permute(item.tile, {1, 0}) : item.tile);
      delivered->name = operand->name.empty() ? "operand" : operand->name;
    }
    operand = item.turns_operand ? Inserter::before(*product).permute(delivered, {1, 0}) : delivered;
  }
  for (Value* summary : group.summaries) {
    Uses uses(*products[0]->parent);
    uses.replace(summary, relayed_copy(Inserter::before(*products[0]), summary));
  }
}

}  // namespace

int axis_in_memory(const Value* tile, const Facts& facts) {
  const Op* op = tile->op;
  if (op == nullptr || op->operands.empty()) return -1;
  if (Access::matches(*op)) return contiguity_of(Access(*op), facts).axis;
  const std::optional<Ints> renamed = renamed_axes(*op);
  if (!renamed && !op->has(kElementwise) && !op->is(Opcode::Wait) && !op->is(Opcode::Slice)) return -1;
  const auto source = std::ranges::find_if(op->operands, [](const Value* x) { return x->type.rank() > 0; });
  const int axis = source != op->operands.end() ? axis_in_memory(*source, facts) : -1;
  return renamed && axis >= 0 ? static_cast<int>((*renamed)[axis]) : axis;
}

void regroup_sums(Kernel& kernel, const Schedule& schedule, const Target& target) {
  const Facts facts(kernel);
  for (Op* product : wide_products(kernel, schedule, target)) {
    if (product->is(Opcode::MmaScaled)) continue;  // its blocks have to stay together
    const Op* cast = product->operands[0]->op;
    const DType dtype = product->operands[0]->dtype();
    if (cast == nullptr || !(cast->is(Opcode::Cast) || cast->is(Opcode::Bitcast)) || bit_width(dtype) == 16) continue;
    const auto is_source = [&](const Op* op) {
      return op->is(Opcode::Mma) && op->result()->shape() == cast->result()->shape();
    };
    // Such a result is spread over the warp groups, and passes through shared memory in any order.
    const bool is_exchanged = bit_width(dtype) == 32 && needs_rows_of_others(*product, schedule, target);
    if (is_exchanged || axis_in_memory(product->operands[1], facts) == kSummedAxis ||
        std::ranges::none_of(backward_slice(cast->operands).ops, is_source))
      continue;

    Inserter at = Inserter::before(*cast->position);
    product->operands[0] =
        at.value(cast->opcode, {regroup(at, cast->operands[0], 1, dtype)}, cast->result()->type, cast->attributes);
    product->operands[0]->name = cast->result()->name;
    at = Inserter::before(*product);
    product->operands[1] = regroup(at, product->operands[1], kSummedAxis, dtype);
  }
  remove_dead_code(kernel);
}

void relay_operands(Kernel& kernel, const Schedule& schedule, const Target& target, Remarks& remarks) {
  const Facts facts(kernel);
  const Memory memory(kernel);
  const Uses uses(*kernel.body);
  std::vector<RightOperands> groups;
  for (Op* product : wide_products(kernel, schedule, target)) {
    std::vector<Use> operands{{product, 1}};
    if (product->is(Opcode::MmaScaled)) operands = {{product, 0}, {product, 1}, {product, 3}, {product, 4}};
    std::erase_if(operands, [&](const Use& use) { return !Item(use, facts).is_needed; });
    if (operands.empty()) continue;
    const RightOperands own(std::move(operands));
    if (std::ranges::none_of(groups, [&](RightOperands& group) { return group.absorb(own); })) groups.push_back(own);
  }
  for (RightOperands& group : groups) group.adopt_summaries(uses);
  std::erase_if(groups, [&](RightOperands& group) { return !group.can_move(kernel, memory, uses); });
  for (const RightOperands& group : groups) {
    const std::string what = group.products[0]->is(Opcode::MmaScaled) ? "operands" : "the right operand";
    remarks.chose(group.products[0]->location, "a role of its own prepares " + what + " of this product");
    group.load_first();
    mark_items(group, facts);
  }
  remove_dead_code(kernel);
}

}  // namespace hocket
