#include "layout/assignment.hpp"

#include <algorithm>
#include <map>
#include <numeric>

#include "analysis/contiguity.hpp"
#include "analysis/dependence.hpp"
#include "ir/axes.hpp"
#include "ir/nibbles.hpp"
#include "ir/rewrite.hpp"
#include "layout/along_axis.hpp"
#include "layout/fragments.hpp"
#include "layout/shared_layout.hpp"
#include "target/tensor_memory.hpp"

namespace hocket {
namespace {

constexpr int kDeepestRecomputation = 32;
constexpr std::int64_t kLineBytes = 128;
constexpr std::int64_t kFewestShared = 8;  // loads of a thread, which a trip through shared memory saves
constexpr std::int64_t kBankBytes = 128;   // of all the banks of shared memory
constexpr double kWorthAnotherRun = 0.85;  // of the cost of the run that suits the first access

bool is_consumer(const Op& op) { return op.is(Opcode::Reduce) || op.is(Opcode::Store); }

// Whether the operand's elements go where the data say, so that its layout has no bearing on the results'.
bool is_reordered(const Op& op, int operand) {
  return operand == 0 && (op.is(Opcode::Sort) || op.is(Opcode::TakeAlong));
}

// Whether each rank of a cluster gets a part of the operand.
bool scatters(const Op& op) {
  return (op.is(Opcode::ReduceScatter) || op.is(Opcode::AllToAll)) && op.attributes.has("axis");
}

// The axis along which the op gives each element a twin right beside it, as where two tiles are interleaved; or -1.
int axis_of_twins(const Op& op) {
  if (!op.is(Opcode::Broadcast) || op.result()->type.size() != 2 * op.operands[0]->type.size()) return -1;
  int axis = op.result()->type.rank() - 1;
  while (op.result()->shape()[axis] == 1) --axis;
  return op.operands[0]->shape()[axis] == 1 ? axis : -1;
}

// The tile that decides what an op costs.
const Type& main_tile(const Op& op) {
  if (is_consumer(op)) return op.operands.back()->type;
  const Values results = op.results.all();
  return (*std::ranges::max_element(results, {}, [](const Value* value) { return value->type.size(); }))->type;
}

Layout plain_layout(const Type& type, int warps) {
  return Layout::blocked(type.shape, type.rank() - 1, type.rank() == 0 ? 1 : 4, warps);
}

// What an access costs for each element, if threads hold runs of this length along the axis. An instruction counts as
// two, and each line of the cache that a warp's touches as one more; or as two, where it stores parts of sectors.
double access_cost(const Op& op, bool in_runs, const Facts& facts, int axis, std::int64_t run) {
  const Access access(op);
  const Contiguity found = contiguity_of(access, facts);
  if (found.nearest >= 0 && found.nearest != axis) return 0;  // it will have a layout of its own
  const std::int64_t repeats = op.is(Opcode::Load) ? facts.of(op.result()).along(axis).constant : 1;
  if (repeats > 1) return 3.0 / static_cast<double>(std::min(run, repeats));
  if (found.is_strided) return 0;  // each lane has a line of its own in any case
  const std::int64_t width = in_runs ? std::min(run, found.widest) : 1;
  const std::int64_t lines = std::max<std::int64_t>(run * byte_width(access.tile().dtype) / 4, 1);
  return static_cast<double>(2 + (op.has(kWrites) && width < run ? 2 * lines : lines)) / static_cast<double>(width);
}

// The period with which accesses treat neighbours differently, as they do the halves of interleaved pairs. A thread
// whose runs are as long knows each element's part when it is compiled, and skips what is for the other parts.
std::int64_t period_along(const std::vector<const Op*>& accesses, int axis, const Facts& facts) {
  Values masks;
  for (const Op* access : accesses) masks.push_back(Access(*access).mask());
  const auto keeps_axes = [](const Op& op) { return op.has(kElementwise) || op.is(Opcode::Broadcast); };
  std::int64_t longest = 1;
  for (const Op* op : backward_slice(masks, keeps_axes).ops) {
    const std::int64_t period = op->is(Opcode::Mod) ? constant_integer(op->operands[1]).value_or(1) : 1;
    if ((period == 2 || period == 4) && facts.of(op->operands[0]).along(axis).aligned() >= period)
      longest = std::max(longest, period);
  }
  return longest;
}

// A thread finds each row of a gather once, so it takes few: lanes share only so much of a row as fills the banks of
// shared memory. Where an index is the same for a run of rows, as a page's number is, it takes those rows.
// `plain` has the rows first, which lie along this axis of the copy's tile.
Layout with_few_rows(const Access& copy, const Facts& facts, const Layout& plain, int row_axis, std::int64_t run,
                     int warps) {
  Shape shape = plain.shape();
  const std::int64_t line = 8 * kBankBytes / bit_width(copy.tile().dtype);
  if (plain.thread_run(1) != run || plain.warp_run(1) < line) return plain;
  std::int64_t same = 0;
  for (int k = 0; k < copy.rank(); ++k) {
    if (copy.index(k)->type.rank() != 2) continue;
    const std::int64_t own = facts.of(copy.index(k)).along(row_axis).constant;
    if (own < shape[0]) same = std::max(same, own);
  }
  if (same == 0) return plain;
  const bool has_rows_to_spare = shape[0] * line % (run * warps * kLanes) == 0 && shape[1] % line == 0;
  const std::int64_t lines = has_rows_to_spare ? shape[1] / line : 1;
  shape[1] /= lines;
  const std::int64_t rows = std::gcd(same, Layout::blocked(shape, 1, run, warps).collapsed(1).registers());
  shape[0] /= rows;
  Layout layout = Layout::blocked(shape, 1, run, warps);
  Layout within = Layout::of_rank(1);
  within.append(0, rows, Owner::Register, layout.registers());
  layout.axes[0].insert(layout.axes[0].begin(), within.axes[0].begin(), within.axes[0].end());
  layout.append(1, lines, Owner::Register, layout.registers());
  return layout.thread_run(1) == run && layout.registers() == plain.registers() ? layout : plain;
}

// Each doubling of the lanes that share a row costs its reduction a shuffle. So a thread takes more of fewer rows, for
// as long as lanes still read a line together.
Layout with_whole_rows(const Layout& plain, int axis, std::int64_t line, int warps) {
  const std::int64_t run = plain.thread_run(axis);
  Layout best = plain;
  for (Shape part = plain.shape(); part[axis] % 2 == 0 && (part[axis] /= 2) >= line;) {
    Layout layout = Layout::blocked(part, axis, run, warps);
    layout.append(axis, plain.shape()[axis] / part[axis], Owner::Register, layout.registers());
    const bool has_fewer_rows = layout.collapsed(axis).registers() < best.collapsed(axis).registers();
    if (has_fewer_rows && layout.thread_run(axis) == run && layout.registers() == plain.registers()) best = layout;
  }
  return best;
}

// An axis along which a load finds one element for long runs, though its addresses are nearest along another; or -1.
// Lanes that lie along it read few places, so that such a load needs no layout of its own.
int axis_of_repeats(const Op& op, const Facts& facts) {
  const int nearest = op.is(Opcode::Load) ? contiguity_of(Access(op), facts).nearest : -1;
  for (int axis = 0; nearest >= 0 && axis < op.result()->type.rank(); ++axis) {
    const std::int64_t run = std::min(op.result()->shape()[axis], facts.of(op.result()).along(axis).constant);
    if (axis != nearest && run >= kLongestRun) return axis;
  }
  return -1;
}

// Where tiles of one shape lie along different axes in memory, those of the rarer axes should be the ones to convert.
void put_commonest_axes_first(std::vector<Op*>& ops, const Facts& facts) {
  const auto way_of = [&](const Op* op) {
    return std::pair(main_tile(*op).shape, Access::matches(*op) ? contiguity_of(Access(*op), facts).nearest : -1);
  };
  std::map<std::pair<Shape, int>, int> votes;
  for (const Op* op : ops) votes[way_of(op)] += axis_of_repeats(*op, facts) < 0 ? 1 : 0;
  std::ranges::stable_partition(ops, [&](const Op* op) {
    const auto [shape, axis] = way_of(op);
    for (int other = 0; other < std::ssize(shape) && axis >= 0; ++other) {
      if (votes[{shape, other}] > votes[{shape, axis}]) return false;
    }
    return true;
  });
}

int warps_beside(const Region& role) {
  std::int64_t warps = 0;
  for (const Op& other : role.parent->parent->ops)
    warps += &other == role.parent ? 0 : other.attributes.integer("warps");
  return std::max(static_cast<int>(warps), kWarpsPerGroup);  // as the scheduler supposed
}

}  // namespace

std::optional<Layout> operand_layout(const Op& op, const Layout& layout) {
  const Shape& shape = op.operands[0]->shape();
  if (op.is(Opcode::Reshape)) return layout.reshaped(shape);
  if (op.is(Opcode::Permute)) return layout.permuted(renamed_axes(op).value_or(Ints{}));
  if (scatters(op)) {  // each thread holds the same places of every rank's part
    Layout whole = layout;
    whole.append(static_cast<int>(op.attributes.integer("axis")), op.attributes.integer("cluster"), Owner::Register,
                 layout.registers());
    return whole;
  }
  if (op.is(Opcode::Broadcast)) return shape.empty() ? Layout{} : layout.collapsed_to(shape);
  return layout;
}

Layout coalesced_layout(const Op& access, const Facts& facts, int warps) {
  const Shape shape = Access(access).tile().shape;
  const Contiguity found = contiguity_of(Access(access), facts);
  // A copy tests its runs only where nothing else has, and an ordered access moves one element at a time.
  const std::int64_t run = access.is(Opcode::LoadAsync) && !found.is_untested ? std::min(found.aligned, found.masked)
                           : Access(access).is_weak()                         ? found.widest
                                                                              : 1;
  const Layout plain = Layout::blocked(shape, found.nearest, run, warps);
  if (!access.is(Opcode::LoadAsync) || shape.size() != 2) return plain;
  const Ints order = found.nearest == 0 ? Ints{1, 0} : Ints{0, 1};
  return with_few_rows(Access(access), facts, plain.permuted(order), static_cast<int>(order[0]), run, warps)
      .permuted(order);
}

bool is_plain_sum(const Op& op, const Uses& uses) {
  if (!op.is(Opcode::Atomic) || op.attributes.text("op") != "add" || op.attributes.text("scope") == "sys") return false;
  return uses.of(op.result()).empty() && op.result()->dtype() != DType::F64;
}

LayoutAssignment::LayoutAssignment(Region& role, int warps, const Target& target, const Facts& facts,
                                   const Layouts& loaded)
    : warps_(warps), other_warps_(warps_beside(role)), target_(target), facts_(facts), uses_(role) {
  std::vector<Op*> accesses;
  std::vector<Op*> products;
  std::vector<Op*> others;
  std::unordered_map<const Value*, int> depths;
  Values left_operands;
  for (Op* op : all_ops(role)) {
    if (op->is(Opcode::Get) && op->results.size() == 1 && loaded.contains(op->result())) {
      assign(op->result(), loaded.at(op->result()));
      continue;
    }
    classify(*op, depths);
    if (op->is(Opcode::Reduce)) {
      const int axis = static_cast<int>(op->attributes.integer("axis"));
      if (int& known = reduced_axes_.try_emplace(op->operands[0]->shape(), axis).first->second; known != axis)
        known = -1;
    }
    if (is_product(*op)) left_operands.push_back(op->operands[0]);
    if (op->results.size() == 0 && !is_consumer(*op)) continue;
    (is_product(*op) ? products : Access::matches(*op) ? accesses : others).push_back(op);
  }
  has_products_ = !products.empty() || !borrowed_.empty();
  fills_slots_ = !all_ops(role, Opcode::LoadAsync).empty();
  products_feed_products_ =
      std::ranges::any_of(backward_slice(left_operands).ops, [](const Op* op) { return is_product(*op); });

  for (const Op* op : accesses) {
    if (op->is(Opcode::LoadAsync)) assign(op->result(), coalesced(*op));
  }
  for (const Op* op : products) {
    const ProductShape shape(*op);
    const std::int64_t steps = shape.k * byte_width(shape.dtype) / kProductStepBytes;
    const ProductPlan chosen = plan(*op);
    // A warp that has an item of the batch to itself is the only reader of both its operands.
    const bool is_private = chosen.layers > 1 && chosen.down * chosen.across == 1;
    for (const int side : {0, 1}) {
      Value* tile = op->operands[side];
      if (is_packed_by_threads(tile) && !is_borrowed(tile)) {
        fragments_.emplace_back(tile, Layout::blocked(tile->shape(), 1 - side, kPaddedElements, warps_));
      } else if (is_private || (side == 0 && (chosen.unit->left == Storage::RegistersOrShared ||
                                              takes_left_from_tensor_memory(chosen)))) {
        fragments_.emplace_back(tile, fragment_layout(*op, side, chosen, steps));
      }
    }
    if (chosen.unit->is_tensor_core() && !chosen.unit->is_asynchronous() && !is_private) add_fragments_of_warps(*op);
  }
  for (const Op* op : products) {
    if (const ProductPlan chosen = plan(*op); chosen.unit->is_tensor_core())
      assign(op->result(), accumulator_layout(ProductShape(*op), chosen));
  }
  spread();
  for (const Op* op : products) offer(*op, plain_layout(op->result()->type, warps_));  // scalar arithmetic takes any
  spread();
  for (const auto& [operand, layout] : fragments_) offer(operand, layout);
  spread();
  anchor_along_axes(others);
  seed(std::move(accesses));
  for (const Op* put : all_ops(role, Opcode::Put)) anchor_items(*put);
  seed(std::move(others));
}

// What is computed from slots alone can be made in any layout. So warps make their own scales, and any operand that no
// other warp needs too.
void LayoutAssignment::add_fragments_of_warps(const Op& product) {
  const ProductShape shape(product);
  const ProductPlan chosen = plan(product);
  const auto add = [&](Value* tile, const Layout& layout) {
    const auto is_computed = [](const Op& op) { return op.has(kElementwise) || is_rearrangement(op); };
    const auto is_free = [&](const Value* x) {
      return x->type.rank() == 0 || is_borrowed(x) || is_recomputable(x) || (x->op != nullptr && is_computed(*x->op));
    };
    if (std::ranges::all_of(backward_slice({tile}, is_computed).values, is_free)) fragments_.emplace_back(tile, layout);
  };
  const std::int64_t steps = shape.k * byte_width(shape.dtype) / kProductStepBytes;
  if (!is_borrowed(product.operands[0]) && chosen.across == 1)
    add(product.operands[0], fragment_layout(product, 0, chosen, steps));
  if (!is_borrowed(product.operands[1]) && chosen.down == 1)
    add(product.operands[1], fragment_layout(product, 1, chosen, steps));
  if (!product.is(Opcode::MmaScaled)) return;
  const std::int64_t blocks = product.operands[3]->shape().back();
  add(product.operands[3], left_scale_layout(shape, chosen, blocks));
  add(product.operands[4], right_scale_layout(shape, chosen, blocks));
}

// On its way to a product in tensor memory, such a tile is written in whole runs: see SharedLayout::padded.
bool LayoutAssignment::is_packed_by_threads(const Value* tile) const {
  return target_.has_tensor_memory() && is_narrow_float(tile->dtype()) && tile->type.rank() == 2;
}

// A computed tile lies in its slot along its last axis.
void LayoutAssignment::anchor_items(const Op& put) {
  for (Value* item : put.operands) {
    const Type& type = item->type;
    if (type.rank() != 2 || type.kind != Kind::Tile) continue;
    const bool in_matrices = bit_width(type.dtype) == 8 && type.shape[0] % 16 == 0 && type.shape[1] % 16 == 0;
    const bool in_words = type.dtype == DType::TF32 && type.shape[0] % kLanes == 0 && type.shape[1] % 4 == 0 &&
                          (is_borrowed(item) || item->made_by(Opcode::Permute) != nullptr);
    // A thread that read more than 16 bytes in a row would meet its neighbours in the banks.
    int widest = byte_width(type.dtype);
    const auto keeps_places = [](const Op& op) { return op.has(kElementwise) || op.is(Opcode::Permute); };
    for (const Value* source : backward_slice({item}, keeps_places).values) {
      if (is_borrowed(source) && source->type.size() == type.size())
        widest = std::max(widest, byte_width(source->dtype()));
    }
    const Layout layout = is_packed_by_threads(item) ? Layout::blocked(type.shape, 1, kPaddedElements, warps_)
                          : in_matrices              ? byte_relay_layout(type.shape, warps_)
                          : in_words                 ? word_relay_layout(type.shape, warps_)
                                                     : Layout::blocked(type.shape, 1, 16 / widest, warps_);
    is_borrowed(item) ? assign(item, layout) : offer(item, layout);
  }
  spread();
}

// The finest cuts come first, since their layouts serve the coarser ones too.
void LayoutAssignment::anchor_along_axes(std::vector<Op*> ops) {
  std::ranges::stable_sort(ops, {}, [](const Op* op) { return is_slice_or_cat(*op) ? granule_of(*op) : kAnyDivisor; });
  for (const Op* op : ops) {
    if (op->is(Opcode::Sort)) offer(op->operands[0], sorting_layout(*op, warps_));
    if (const auto layout = is_slice_or_cat(*op) ? granular_layout(*op, warps_) : std::nullopt) offer(*op, *layout);
    spread();
  }
}

void LayoutAssignment::classify(const Op& op, std::unordered_map<const Value*, int>& depths) {
  if (op.is(Opcode::Get) || (renamed_axes(op) && is_borrowed(op.operands[0]))) {
    for (const Value* result : op.results.all()) {
      if (result->type.rank() > 0) borrowed_.insert(result);
    }
    return;
  }
  const bool is_cheap = op.has(kElementwise) || is_rearrangement(op) || op.is(Opcode::Iota) || op.is(Opcode::Table);
  if (!is_cheap || op.result()->type.rank() == 0) return;
  int depth = 0;
  for (const Value* operand : op.operands) {
    if (operand->type.rank() == 0) continue;
    if (!is_recomputable(operand)) return;
    depth = std::max(depth, depths[operand] + 1);
  }
  if (depth > kDeepestRecomputation) return;
  recomputable_.insert(op.result());
  depths[op.result()] = depth;
}

void LayoutAssignment::seed(std::vector<Op*> ops) {
  if (!has_products_) put_commonest_axes_first(ops, facts_);
  std::ranges::stable_sort(ops, std::greater{}, [](const Op* op) { return main_tile(*op).size(); });
  for (const Op* op : ops) {
    if (Access::matches(*op)) {
      if (is_consumer(*op) ? consumers_.contains(op) : values_.contains(op->result())) continue;
      offer(*op, coalesced_with(*op, ops));
    } else if (is_consumer(*op)) {
      offer(*op, plain_layout(main_tile(*op), warps_));
    } else {
      for (const Value* result : op->results.all()) offer(result, plain_layout(result->type, warps_));
    }
    spread();
  }
}

// The other accesses to tiles of this shape will mostly take the same layout, so its runs should suit them too.
Layout LayoutAssignment::coalesced_with(const Op& access, const std::vector<Op*>& others) const {
  const Layout own = coalesced(access);
  const Shape shape = own.shape();
  if (has_products_ || product(shape) == 1) return own;
  std::vector<const Op*> peers;
  std::ranges::copy_if(others, std::back_inserter(peers), [&](Op* op) { return Access(*op).tile().shape == shape; });
  int axis = contiguity_of(Access(access), facts_).nearest;
  for (auto peer = peers.begin(); peer != peers.end() && axis < 0; ++peer)
    axis = contiguity_of(Access(**peer), facts_).nearest;
  if (axis < 0) return own;

  const auto cost = [&](const Layout& layout) {
    double sum = 0;
    for (const Op* peer : peers)
      sum += access_cost(*peer, Access(*peer).is_weak() || adds_in_runs(*peer), facts_, axis, layout.thread_run(axis));
    return sum;
  };
  const std::int64_t own_run = own.warp_run(axis) > own.thread_run(axis) ? own.thread_run(axis) : 1;
  Layout best =
      contiguity_of(Access(access), facts_).axis == axis ? own : Layout::blocked(shape, axis, own_run, warps_);
  double least = cost(best) * kWorthAnotherRun;
  for (std::int64_t run = std::min(kLongestRun, power_of_two_in(shape[axis])); run >= 1; run /= 2) {
    Layout other = Layout::blocked(shape, axis, run, warps_);
    if (cost(other) < least) std::tie(least, best) = std::pair(cost(other), other);
  }
  if (const std::int64_t period = period_along(peers, axis, facts_); best.thread_run(axis) < period)
    best = Layout::blocked(shape, axis, period, warps_);
  const auto reduced = reduced_axes_.find(shape);
  if (reduced == reduced_axes_.end() || reduced->second != axis) return best;
  return with_whole_rows(best, axis, kLineBytes / byte_width(Access(access).tile().dtype), warps_);
}

void LayoutAssignment::spread() {
  while (!forward_.empty() || !backward_.empty()) {
    const bool ahead = !forward_.empty();
    std::deque<const Value*>& queue = ahead ? forward_ : backward_;
    const Value* value = queue.front();
    queue.pop_front();
    ahead ? flow_forward(value) : flow_back(value);
  }
}

// Whether each thread would gather much of a small tile one element at a time, as many others would too.
bool LayoutAssignment::is_better_shared(const Op& access, const Layout& layout) const {
  const std::int64_t threads = std::int64_t{warps_} * kLanes;
  const auto repeats = [](const Fact::Along& along) { return along.constant > 1 && along.constant < kAnyDivisor; };
  return !has_products_ && !fills_slots_ && access.is(Opcode::Load) && layout.registers() >= kFewestShared &&
         access.result()->type.size() <= threads && contiguity_of(Access(access), facts_).widest == 1 &&
         std::ranges::none_of(facts_.of(access.result()).axes, repeats) && !is_in_loop(*access.parent);
}

void LayoutAssignment::offer(const Value* value, const Layout& layout) {
  if (value->type.rank() == 0 || values_.contains(value) || is_recomputable(value) || is_borrowed(value)) return;
  Op* op = value->op != nullptr ? value->op : value->region->parent;
  if (op->is(Opcode::Reduce)) return;  // its operands decide
  if (Access::matches(*op) && (!is_coalesced(*op, layout, 16) || is_better_shared(*op, layout))) return;
  if (Loop::matches(*op)) {
    const int i = value->index - (value->op != nullptr ? 0 : Loop(*op).first_argument());
    assign(Loop(*op).argument(i), layout);
    assign(op->results[i], layout);
  } else if (op->is(Opcode::Scan) || op->is(Opcode::AllToAll)) {
    for (const Value* result : op->results.all()) assign(result, layout);
  } else {
    assign(value, layout);
  }
}

void LayoutAssignment::offer(const Op& op, const Layout& layout) {
  if (!is_consumer(op)) {
    for (const Value* result : op.results.all()) offer(result, layout);
    return;
  }
  if (!consumers_.emplace(&op, layout).second) return;
  for (const Value* result : op.results.all()) {
    assign(result, layout.collapsed(static_cast<int>(op.attributes.integer("axis"))));
  }
  for (const Value* operand : op.operands) offer(operand, layout);
}

void LayoutAssignment::assign(const Value* value, const Layout& layout) {
  if (value->type.rank() == 0 || values_.contains(value)) return;
  // Narrow elements share registers, so they had better be made in the order in which a product will take them.
  const auto fragment = std::ranges::find_if(fragments_, [&](const auto& entry) {
    return entry.first->type == value->type && entry.second.same_threads(layout);
  });
  values_.emplace(value, fragment != fragments_.end() ? fragment->second : layout);
  forward_.push_back(value);
  backward_.push_back(value);
}

void LayoutAssignment::flow_forward(const Value* value) {
  const Layout layout = values_.at(value);
  for (const Use& use : uses_.of(value)) {
    const Op& op = *use.op;
    if (const Value* next = destination(use)) {
      offer(next, layout);
    } else if (op.is(Opcode::Reshape)) {
      if (const auto reshaped = layout.reshaped(op.result()->shape())) offer(op, *reshaped);
    } else if (scatters(op)) {
      const int axis = static_cast<int>(op.attributes.integer("axis"));
      if (const auto part = layout.shortened(axis, op.results[0]->shape()[axis])) offer(op, *part);
    } else if (op.is(Opcode::Permute)) {
      offer(op, layout.permuted(op.attributes.ints("axes")));
    } else if (is_slice_or_cat(op)) {
      if (const auto across = layout_across(op, layout, op.result(), warps_)) offer(op, *across);
    } else if (has_products_ && axis_of_twins(op) >= 0) {
      Layout paired = layout;
      paired.append(axis_of_twins(op), 2, Owner::Register, layout.registers());
      offer(op, paired);
    } else if (!op.is(Opcode::Broadcast) && !is_product(op) && !is_reordered(op, use.operand)) {
      offer(op, layout);
    }
  }
}

void LayoutAssignment::flow_back(const Value* value) {
  const Layout layout = values_.at(value);
  const Values sources = incoming(value);
  for (const Value* source : sources) offer(source, layout);
  const Op* op = value->op;
  if (!sources.empty() || op->is(Opcode::Reduce)) return;
  if (is_product(*op)) {
    offer(op->operands[2], layout);
  } else if (is_slice_or_cat(*op)) {
    for (const Value* operand : op->operands) {
      if (const auto across = layout_across(*op, layout, operand, warps_)) offer(operand, *across);
    }
  } else if (is_reordered(*op, 0)) {
    if (op->is(Opcode::TakeAlong)) offer(op->operands[1], layout);
  } else if (const auto wanted = operand_layout(*op, layout)) {
    for (const Value* operand : op->operands) offer(operand, *wanted);
  }
}

Layout LayoutAssignment::of(const Value* value) const {
  const auto found = values_.find(value);
  return found != values_.end() ? found->second : plain_layout(value->type, warps_);
}

Layout LayoutAssignment::at(const Op& op) const { return is_consumer(op) ? consumers_.at(&op) : of(op.results[0]); }

ProductPlan LayoutAssignment::plan(const Op& product) const {
  return plan_product(target_, ProductShape(product), warps_, products_feed_products_, other_warps_);
}

Layout LayoutAssignment::coalesced(const Op& access) const {
  if (!adds_in_runs(access)) return coalesced_layout(access, facts_, warps_);
  const Contiguity found = contiguity_of(Access(access), facts_);
  return Layout::blocked(access.result()->shape(), found.axis, found.widest, warps_);
}

bool LayoutAssignment::adds_in_runs(const Op& op) const {
  return target_.features.vector_red && is_plain_sum(op, uses_) && op.attributes.text("order") == "relaxed" &&
         is_float(op.result()->dtype()) && contiguity_of(Access(op), facts_).widest > 1;
}

bool LayoutAssignment::is_coalesced(const Op& access, const Layout& layout, std::int64_t bytes) const {
  const Type tile = Access(access).tile();
  const int axis = contiguity_of(Access(access), facts_).nearest;
  if (axis < 0 || tile.size() <= std::int64_t{warps_} * kLanes) return true;
  if (const int along = axis_of_repeats(access, facts_); !has_products_ && along >= 0) {
    if (layout.warp_run(along) >= kLongestRun) return true;
  }
  // Rows seldom start where sectors do, and L2 is slow to merge parts of those.
  if (!has_products_ && access.has(kWrites))
    bytes = std::clamp<std::int64_t>(kLanes * byte_width(tile.dtype), bytes, kLineBytes);
  return layout.warp_run(axis) >= std::min(bytes / byte_width(tile.dtype), coalesced(access).warp_run(axis));
}

}  // namespace hocket
