#include "lower/tensor_sums.hpp"

#include <algorithm>

#include "layout/fragments.hpp"
#include "lower/descriptors.hpp"
#include "lower/products.hpp"
#include "lower/scaling.hpp"
#include "lower/tensor_scales.hpp"
#include "target/tensor_memory.hpp"

namespace hocket {

TensorSums::TensorSums(RoleContext& role, RoleColumns columns)
    : role_(role), thread_(role.thread), columns_(std::move(columns)) {
  if (columns_.count > 0) buffer_ = role.kernel.declare_columns("cells", 1, columns_.count);
  for (const auto& [future, sum] : columns_.futures) role.in_tensor_memory.insert(future);
  for (const auto& [product, column] : columns_.sums) {
    const bool is_halved = thread_.warps() == 2 * kWarpsPerGroup && role.layouts.plan(*product).down == 2 &&
                           tensor_rows(ProductShape(*product)) == kTensorLanes;
    has_own_lanes_ &= thread_.warps() == kWarpsPerGroup || is_halved;
  }
}

bool TensorSums::lower(const Op& op) {
  if (columns_.sums.contains(&op)) {
    multiply(op);
  } else if (op.is(Opcode::Ready) && is_kept(op.result())) {
    make_ready(op);
  } else if (op.is(Opcode::Wait) && is_kept(op.operands[0])) {
    wait(op);
  } else if (scalings_.contains(&op)) {
    scale(op, *scalings_.at(&op));
  } else {
    return false;
  }
  return true;
}

void TensorSums::enter(const Region& region) {
  has_met_ = false;
  commit_for_waits(region, nullptr);
}

void TensorSums::after(const Op& op) {
  has_met_ &= op.regions.empty();
  if (std::ranges::any_of(op.results.all(), [&](const Value* result) { return is_kept(result); }))
    commit_for_waits(*op.parent, &op);
}

Layout TensorSums::layout_of(const Op& product) const {
  return accumulator_layout(ProductShape(product), role_.layouts.plan(product));
}

// Whether only the last product has touched the sum, so that the other warps have nothing to finish first.
bool TensorSums::follows_directly(const Op& product) const {
  const Value* start = product.operands[2];
  return product.is(Opcode::MmaAsync) && is_kept(start) && start->made_by(Opcode::MmaAsync) != nullptr &&
         start->scope() == product.parent && role_.kernel.uses.only_user(start) == &product;
}

void TensorSums::multiply(const Op& product) {
  const ProductShape shape(product);
  const ProductPlan plan = role_.layouts.plan(product);
  if (shape.dtype != DType::F32) explain_unit(product, plan, role_.kernel.remarks);
  const Layout layout = layout_of(product);
  const Value* start = product.operands[2];
  const bool is_in_place = is_kept(start) || scalings_.contains(start->op);
  Value* sum = is_in_place || is_zero(start) ? nullptr : role_.get_all(start, layout);

  TensorOperands operands{.sum = tile_at(columns_.sums.at(&product))};
  const Layout of_left = left_layout(shape, plan, shape.k * byte_width(shape.dtype) / kProductStepBytes);
  const auto place = columns_.lefts.find(&product);
  Value* left = nullptr;
  if (place != columns_.lefts.end() && stored_lefts_.contains(place->second.first)) {
    operands.left = tile_at(place->second.column);
  } else if (place != columns_.lefts.end() && role_.is_at_hand(product.operands[0], of_left)) {
    stored_lefts_.insert(place->second.first);
    role_.kernel.remarks.chose(product.location, "the left operand of this product goes through tensor memory");
    left = role_.get_all(product.operands[0], of_left);
    operands.left = tile_at(place->second.column);
    if (place->second.may_be_in_use) {
      meet();
      await(commit());
    }
  }
  std::optional<SharedScales> scales;
  if (product.is(Opcode::MmaScaled)) scales = place_scales(role_, product);
  const bool is_staged = place_in_shared_memory(role_, product, !operands.left, operands.shared);

  if (sum != nullptr || left != nullptr) before_stores();
  if (sum != nullptr) store_sum(thread_, operands.sum, product, layout, sum);
  if (left != nullptr) store_left(thread_, operands.left.value(), product, of_left, left);
  if (left != nullptr || scales || !follows_directly(product)) meet();
  as_issuer([&] {
    if (scales) operands.scales = copy_scales(thread_, *scales, tile_at(columns_.scales.at(&product)));
    issue_product(thread_, product, plan, operands, thread_.boolean(!is_zero(start)));
  });
  role_.forget_reads();

  // Scratch memory is free for reuse as soon as this returns.
  if (is_staged || !is_kept(product.result())) await(commit());
  if (is_kept(product.result())) return role_.set(product.result(), thread_.boolean(true));
  Value* result = load_sum(thread_, operands.sum, product, layout);
  role_.set(product.result(), role_.convert(result, layout, role_.layouts.at(product)));
}

void TensorSums::make_ready(const Op& ready) {
  const auto [column, product] = columns_.futures.at(ready.result());
  const Layout layout = layout_of(*product);
  Value* registers = role_.get_all(ready.operands[0], layout);
  before_stores();
  store_sum(thread_, tile_at(column), *product, layout, registers);
  if (thread_.has_replicas(layout)) meet();
  role_.set(ready.result(), thread_.boolean(true));
}

void TensorSums::wait(const Op& wait) {
  if (commits_.contains(&wait)) await(commits_.at(&wait));
  if (wait.results.size() == 0 || role_.kernel.uses.of(wait.result()).empty()) return;
  if (const Op* multiply = scaled_in_place(wait)) {
    scalings_[multiply] = &wait;
    return;
  }
  const auto [column, product] = columns_.futures.at(wait.operands[0]);
  const Layout layout = layout_of(*product);
  Value* sum = load_sum(thread_, tile_at(column), *product, layout);
  role_.set(wait.result(), role_.convert(sum, layout, role_.layouts.at(wait)));
}

// The multiply, if the sum is only scaled by factors that are often 1, and then added to in the same columns.
const Op* TensorSums::scaled_in_place(const Op& wait) const {
  const Uses& uses = role_.kernel.uses;
  const Op* multiply = uses.only_user(wait.result());
  const Op* product =
      multiply != nullptr && often_scales_by_one(*multiply) ? uses.only_user(multiply->result()) : nullptr;
  if (product == nullptr || product->parent != wait.parent || !product->is(Opcode::MmaAsync)) return nullptr;
  const Op* first = columns_.futures.at(wait.operands[0]).product;
  const auto writes_it = [&](const Op& op) {
    return std::ranges::any_of(op.results.all(),
                               [&](const Value* x) { return is_kept(x) && columns_.futures.at(x).product == first; });
  };
  const bool goes_on =
      product->operands[2] == multiply->result() && writes_it(*product) &&
      std::none_of(wait.position, product->position, [&](const Op& op) { return contains(op, writes_it); });
  return goes_on && !thread_.has_replicas(layout_of(*first)) ? multiply : nullptr;
}

void TensorSums::scale(const Op& multiply, const Op& wait) {
  const RoleColumns::Sum sum = columns_.futures.at(wait.operands[0]);
  const Layout layout = layout_of(*sum.product);
  const Scaling scaling = factors_unless_one(role_, multiply, layout);
  thread_.when(scaling.is_needed, [&] {
    const TensorTile tile = tile_at(sum.column);
    Value* scaled = thread_.mul(load_sum(thread_, tile, *sum.product, layout), scaling.factors());
    store_sum(thread_, tile, *sum.product, layout, scaled);
  });
}

// Another warp may still be loading what lay in those cells before.
void TensorSums::before_stores() {
  if (!has_own_lanes_) meet();
}

void TensorSums::as_issuer(const std::function<void()>& body) {
  thread_.when(thread_.apply(Opcode::Eq, thread_.warp(), 0), [&] { thread_.when(thread_.elect(), body); });
}

// For the first wait in the region on a future that `source` gives, or that is older than the region.
//
// A barrier tells only odd laps from even ones, so the warps have to meet between one wait and the next commit. They
// do before each chain of products.
void TensorSums::commit_for_waits(const Region& region, const Op* source) {
  const auto wait = std::ranges::find_if(region.ops, [&](const Op& op) {
    if (!op.is(Opcode::Wait) || !is_kept(op.operands[0])) return false;
    const Op* own = op.operands[0]->op;
    return (own != nullptr && own->parent == &region ? own : nullptr) == source;
  });
  if (wait == region.ops.end()) return;
  const auto meets = [&](const Op& op) { return columns_.sums.contains(&op) && !follows_directly(op); };
  auto after_source = region.ops.begin();
  if (source != nullptr) after_source = std::next(source->position);
  if (std::none_of(region.ops.begin(), after_source, meets) && std::none_of(wait, region.ops.end(), meets)) meet();
  commits_[&*wait] = commit();
}

void TensorSums::meet() {
  meet_across_fences(thread_);
  has_met_ = true;
  idle_.insert(idle_.end(), awaited_.begin(), awaited_.end());
  awaited_.clear();
}

// Each barrier's cursor takes a register. So commits share barriers, where a meeting has just shown that they may.
TensorSums::Commit TensorSums::commit() {
  if (idle_.empty() || !has_met_) idle_.push_back(declare_commit());
  const Commit made = idle_.back();
  idle_.pop_back();
  as_issuer([&] { thread_.op(Opcode::TensorCommit, {thread_.slot({made.barriers})}); });
  return made;
}

TensorSums::Commit TensorSums::declare_commit() {
  role_.kernel.declarations.location = thread_.location;
  Value* barriers = role_.kernel.declare_barriers(kProductsDone, 1, 1);
  Value* cursor =
      Inserter::after(*thread_.lane()->op).value(Opcode::Cursor, {}, Type::of(Kind::Cursor), {{"slots", 1}});
  cursor->name = "products_at";
  return {barriers, cursor, has_met_};
}

void TensorSums::await(const Commit& commit) {
  thread_.op(Opcode::AwaitBarrier, {commit.barriers, commit.cursor});
  thread_.op(Opcode::Advance, {commit.cursor});
  fence_after_wait(thread_);
  if (commit.is_shared) awaited_.push_back(commit);
}

}  // namespace hocket
