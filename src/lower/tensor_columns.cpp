#include "lower/tensor_columns.hpp"

#include <algorithm>
#include <unordered_set>

#include "analysis/accumulators.hpp"
#include "ir/axes.hpp"
#include "lower/tensor_access.hpp"
#include "target/tensor_memory.hpp"

namespace hocket {
namespace {

// One try at a role's columns.
class Dealer {
 public:
  explicit Dealer(const Accumulators& accumulators) : accumulators_(accumulators) {}

  RoleColumns deal(const std::vector<Accumulator>& kept, const std::vector<Op*>& products,
                   const std::vector<Op*>& with_left) && {
    for (const Accumulator& accumulator : kept) {
      const Op& first = *accumulator.products[0];
      const std::int64_t column = take(accumulators_.span_of(accumulator), columns_of_sum(ProductShape(first)));
      for (const Value* future : accumulator.values) dealt_.futures[future] = {column, &first};
      for (const Op* product : accumulator.products) dealt_.sums[product] = column;
    }
    for (const Op* product : products) {
      if (!dealt_.sums.contains(product))
        dealt_.sums[product] = take(accumulators_.span_of(*product), columns_of_sum(ProductShape(*product)));
      if (product->is(Opcode::MmaScaled))
        dealt_.scales[product] = take(accumulators_.span_of(*product), columns_of_scales(*product));
    }
    for (const Op* product : with_left) {
      if (!dealt_.lefts.contains(product)) place_left(*product, with_left);
    }
    return std::move(dealt_);
  }

 private:
  struct Tenant {
    Span span;
    std::int64_t first, end;
  };

  // Once for all the products of the region that have this left operand.
  void place_left(const Op& first, std::vector<Op*> products) {
    std::erase_if(products,
                  [&](const Op* op) { return op->parent != first.parent || op->operands[0] != first.operands[0]; });
    Span span = accumulators_.span_of(first);
    for (const Op* product : products) {
      const Span own =
          dealt_.futures.contains(product->result()) ? in_flight(*product) : accumulators_.span_of(*product);
      span = {std::min(span.first, own.first), std::max(span.last, own.last)};
    }
    const bool outlasts_step = span.last > accumulators_.span_of(first.parent->yield()).last;
    const bool follows_wait =
        std::any_of(first.parent->ops.begin(), first.position, [&](const Op& op) { return awaits_kept(op); });
    const std::int64_t column = take(span, columns_of_left(ProductShape(first)));
    for (const Op* product : products) dealt_.lefts[product] = {column, &first, outlasts_step && !follows_wait};
  }

  std::int64_t take(const Span& span, std::int64_t count) {
    std::int64_t first = 0;
    for (const Tenant& other : tenants_) {
      if (other.span.meets(span) && other.first < first + count) first = std::max(first, other.end);
    }
    const Tenant own{span, first, first + count};
    tenants_.insert(std::ranges::upper_bound(tenants_, first, {}, &Tenant::first), own);
    dealt_.count = std::max(dealt_.count, own.end);
    return first;
  }

  [[nodiscard]] bool awaits_kept(const Op& op) const {
    return op.is(Opcode::Wait) && dealt_.futures.contains(op.operands[0]);
  }

  // From the start of the op to the wait that retires its products.
  [[nodiscard]] Span in_flight(const Op& op) const {
    const Span own = accumulators_.span_of(op);
    for (auto wait = op.position; wait != op.parent->ops.end(); ++wait) {
      const Op* source = awaits_kept(*wait) ? wait->operands[0]->op : nullptr;
      if (source != nullptr && accumulators_.span_of(*source).first >= own.first)
        return {own.first, accumulators_.span_of(*wait).last};
    }
    const Op& outer = *op.parent->parent;
    return outer.is(Opcode::Role) ? Span{own.first, accumulators_.span_of(op.parent->yield()).last} : in_flight(outer);
  }

  const Accumulators& accumulators_;
  RoleColumns dealt_;
  std::vector<Tenant> tenants_;  // by their first columns
};

bool uses_tensor_memory(const Op& op) { return op.is(Opcode::LoadTensor) || op.is(Opcode::TensorMma); }

// Their warps meet, so that the first can free the columns.
void free_after(KernelContext& kernel, std::vector<Op*> roles, Value* base, const Attributes& columns) {
  std::erase_if(roles, [](const Op* role) { return !contains(*role, uses_tensor_memory); });
  std::int64_t warps = 0;
  for (const Op* role : roles) warps += role->attributes.integer("warps");
  const int barrier = kernel.named_barriers++;
  for (const Op* role : roles) {
    Thread thread(Inserter::before(role->body().yield()), static_cast<int>(role->attributes.integer("first_warp")),
                  static_cast<int>(warps), barrier);
    if (role->attributes.has("single_thread")) thread.op(Opcode::SyncWarp);
    meet_across_fences(thread);
    if (role == roles[0])
      thread.when(thread.apply(Opcode::Eq, thread.warp(), 0),
                  [&] { thread.op(Opcode::FreeTensor, {base}, {}, columns); });
  }
}

}  // namespace

RoleColumns deal_columns(KernelContext& kernel, Region& role, int warps) {
  const Target& target = kernel.target;
  std::vector<Op*> products = all_ops(role);
  std::erase_if(products, [&](Op* op) { return !is_product(*op) || !follow_in_tensor_memory({op}, target, warps); });
  if (products.empty()) return {};
  std::vector<Op*> with_left = products;
  std::erase_if(with_left, [&](const Op* product) {
    const ProductShape shape(*product);
    return is_borrowed(product->operands[0]) || product->is(Opcode::MmaScaled) ||
           !takes_left_from_tensor_memory(plan_product(target, shape, warps));
  });

  const Accumulators accumulators(role);
  std::vector<Accumulator> kept = accumulators.of_futures();
  std::erase_if(kept, [&](const Accumulator& each) { return !follow_in_tensor_memory(each.products, target, warps); });
  std::ranges::stable_partition(kept, [](const Accumulator& each) {
    return std::ranges::any_of(each.values, [](const Value* future) { return future->region != nullptr; });
  });
  const auto deal = [&](const std::vector<Accumulator>& some) {
    return Dealer(accumulators).deal(some, products, with_left);
  };
  const auto fits = [&](const std::vector<Accumulator>& some) {
    return kernel.tensor_columns + deal(some).count <= kTensorColumns;
  };
  if (fits(kept)) return deal(kept);

  const auto give_up = [&](const Op* product, const std::string& what) {
    kernel.remarks.fell_back(product->location, what + ": tensor memory is full");
  };
  for (; !with_left.empty() && !fits({}); with_left.pop_back())
    give_up(with_left.back(), "the left operand of this product goes through shared memory");
  if (!fits({})) {
    give_up(products[0], "this role's products do not use " + std::string(target.best_unit().name));
    kernel.machine.attributes.set("crowded_out", std::ssize(products));
    return {.is_crowded_out = true};
  }
  std::vector<Accumulator> some;
  for (const Accumulator& next : kept) {
    some.push_back(next);
    if (fits(some)) continue;
    give_up(next.products[0], "this product is waited for at once");
    some.pop_back();
  }
  return deal(some);
}

void allocate_columns(KernelContext& kernel, int warps) {
  if (kernel.tensor_columns == 0) return;
  Kernel& machine = kernel.machine;
  machine.attributes.set("used_columns", kernel.tensor_columns);
  machine.attributes.set("tensor_columns", columns_to_allocate(kernel.tensor_columns));
  const Attributes columns{{"columns", columns_to_allocate(kernel.tensor_columns)}};

  Thread thread(Inserter::at_start(*machine.body, machine.location), 0, warps, 0);
  Value* word = kernel.declare_buffer("tensor_base", 1, kCellBytes, 16);
  move_before(*word->op, machine.body->ops.front());
  Value* slot = thread.slot({word});
  thread.when(thread.apply(Opcode::Eq, thread.warp(), 0),
              [&] { thread.op(Opcode::AllocateTensor, {slot}, {}, columns); });
  meet_across_fences(thread);
  Value* base = thread.value(Opcode::TensorBase, {slot}, Type::scalar(DType::I32));
  base->name = "first_column";
  for (Op* buffer : all_ops(*machine.body, Opcode::TensorBuffer)) buffer->operands[0] = base;
  free_after(kernel, all_ops(*machine.body, Opcode::Role), base, columns);
}

}  // namespace hocket
