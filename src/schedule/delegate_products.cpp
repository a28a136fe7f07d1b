#include <algorithm>
#include <unordered_set>

#include "analysis/accumulators.hpp"
#include "analysis/contiguity.hpp"
#include "analysis/dependence.hpp"
#include "analysis/recompute.hpp"
#include "schedule/futures.hpp"
#include "schedule/schedule.hpp"
#include "target/tensor_memory.hpp"

namespace hocket {
namespace {

// The axis along which a streamed tile will lie in its slot, or -1 if that is hard to tell.
int axis_in_slot(const Value* tile, const Facts& facts) {
  const Op& op = *tile->op;
  if (const std::optional<Ints> renamed = renamed_axes(op)) {
    const int axis = axis_in_slot(op.operands[0], facts);
    return axis < 0 ? -1 : static_cast<int>((*renamed)[axis]);
  }
  const int axis = awaits(op, Opcode::LoadAsync) ? contiguity_of(Access(*op.operands[0]->op), facts).axis : -1;
  return axis >= 0 ? axis : tile->type.rank() - 1;
}

class Delegation {
 public:
  Delegation(Kernel& kernel, const Schedule& schedule, const Target& target)
      : kernel_(kernel),
        schedule_(schedule),
        target_(target),
        facts_(kernel),
        memory_(kernel),
        accumulators_(*kernel.body),
        uses_(*kernel.body) {}

  // Last first, so that a sum is met as a whole before its parts are.
  void find_sums() {
    const std::vector<Op*> ops = all_ops(*kernel_.body);
    std::vector<Value*> totals;
    for (const Op* op : ops) {
      for (Value* result : op->results.all()) {
        if (result->type.rank() > 1 && (is_mma(*op) || !op->regions.empty())) totals.push_back(result);
      }
    }
    std::ranges::stable_sort(totals, std::greater{},
                             [&](const Value* x) { return accumulators_.span_of(*x->op).last; });
    for (Value* total : totals) consider(total);
  }

  void explain(Remarks& remarks) const {
    for (Op* product : all_mmas(*kernel_.body)) {
      if (taken_.contains(product) || !follow_in_tensor_memory({product}, target_, schedule_.warps)) continue;
      std::string_view reason = obstacle_to(*product);
      if (reason.empty())
        reason = crowded_out_.contains(product) ? "tensor memory has no room for another ring"
                                                : "its sum does not start from zero, or is used between products";
      remarks.chose(product->location, "the consumer issues this product: " + std::string(reason));
    }
  }

  void route() {
    for (const auto& [total, ring] : sums_) {
      Value*& channel = rings_[ring].channel;
      if (channel == nullptr) {
        channel = Inserter::at_start(*kernel_.body, total->op->location)
                      .value(Opcode::Channel, {}, Type::of(Kind::Channel), {{"depth", 1}, {"sums", 1}});
        channel->name = total->name.empty() ? "sum" : total->name;
      }
      Inserter at = Inserter::before(first_user(total));
      Value* borrowed = at.op(Opcode::Get, {channel}).add_result(total->type);
      Value* copy = at.value(Opcode::Copy, {borrowed}, total->type);
      copy->name = total->name;
      uses_.replace(total, copy);
      Inserter::after(*total->op).op(Opcode::Put, {channel, total});
    }
  }

 private:
  // Sums of one type share a ring, unless one is made while another is.
  struct Ring {
    Type type;
    std::vector<Span> holds;
    Value* channel = nullptr;
  };

  [[nodiscard]] Op& first_user(const Value* total) const {
    return *ancestor_in(*total->scope(), uses_.of(total)[0].op);
  }

  // Why one thread of another role cannot issue the product. Empty if it can.
  [[nodiscard]] std::string_view obstacle_to(const Op& product) const {
    const auto is_read_in_place = [&](int side) {
      const Value* operand = product.operands[side];
      if (!is_streamed(operand)) return false;
      const int from_last = operand->type.rank() - 1 - axis_in_slot(operand, facts_);
      return from_last == side || (from_last == 1 - side && byte_width(operand->dtype()) == 2);
    };
    if (!std::all_of(product.operands.begin() + 3, product.operands.end(), is_streamed) || !is_read_in_place(0) ||
        !is_read_in_place(1))
      return "it needs an operand from its registers";
    const Slice controls = backward_slice(controls_of(product));
    if (std::ranges::any_of(controls.values, [](const Value* x) { return x->type.rank() > 0; }) ||
        !std::ranges::all_of(controls.ops, [&](const Op* op) { return may_recompute(*op, memory_); }))
      return "no other role can tell when it runs";
    return {};
  }

  void consider(Value* total) {
    const std::optional<Accumulator> sum = accumulators_.from_zero(total);
    if (!sum || uses_.of(total).empty() || !follow_in_tensor_memory(sum->products, target_, schedule_.warps) ||
        !std::ranges::all_of(sum->products, [&](const Op* product) {
          return is_mma(*product) && !taken_.contains(product) && obstacle_to(*product).empty();
        }))
      return;
    const Span hold{accumulators_.span_of(*ancestor_in(*total->scope(), sum->products[0])).first,
                    accumulators_.span_of(first_user(total)).first};
    auto ring = std::ranges::find_if(rings_, [&](const Ring& each) {
      return each.type == total->type &&
             std::ranges::none_of(each.holds, [&](const Span& other) { return other.meets(hold); });
    });
    if (ring == rings_.end()) {
      std::int64_t columns = columns_of_sum(ProductShape(*sum->products[0]));
      for (const Op* product : sum->products) columns += 2 * columns_of_scales(*product);
      if (columns > free_columns_) return crowded_out_.insert(sum->products.begin(), sum->products.end());
      free_columns_ -= columns;
      ring = rings_.insert(ring, {total->type, {}});
    }
    ring->holds.push_back(hold);
    taken_.insert(sum->products.begin(), sum->products.end());
    sums_.emplace_back(total, ring - rings_.begin());
  }

  Kernel& kernel_;
  const Schedule& schedule_;
  const Target& target_;
  const Facts facts_;
  const Memory memory_;
  const Accumulators accumulators_;
  Uses uses_;
  std::int64_t free_columns_ = kTensorColumns;
  std::unordered_set<const Op*> taken_;
  std::unordered_set<const Op*> crowded_out_;
  std::vector<Ring> rings_;
  std::vector<std::pair<Value*, std::size_t>> sums_;  // each with the number of its ring
};

}  // namespace

void delegate_products(Kernel& kernel, const Schedule& schedule, const Target& target, Remarks& remarks) {
  kernel.level = kTemporal;
  if (!target.has_tensor_memory()) return;
  Delegation delegation(kernel, schedule, target);
  delegation.find_sums();
  delegation.explain(remarks);
  delegation.route();
}

std::unordered_set<const Op*> delegated_products(Kernel& kernel) {
  std::vector<Op*> puts = all_ops(*kernel.body, Opcode::Put);
  std::erase_if(puts, [](const Op* put) { return !put->operands[0]->op->attributes.has("sums"); });
  std::unordered_set<const Op*> products;
  if (puts.empty()) return products;
  const Accumulators accumulators(*kernel.body);
  for (const Op* put : puts) {
    const Accumulator sum = accumulators.from_zero(put->operands[1]).value();
    products.insert(sum.products.begin(), sum.products.end());
  }
  return products;
}

}  // namespace hocket
