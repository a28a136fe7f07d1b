// A float32 has 24 significant bits, and a bfloat16 has 8 and the same exponents. So x is exactly high + middle + low,
// where each part is what the ones before have left, rounded to nearest. Of the nine products of the parts of x and y,
// the three smallest come to at most 2^-23 of x * y, and to 2^-27 as a rule, with either sign. The other six are made.
//
// Tensor cores truncate their sums. So the largest product starts from zero, and is added to the accumulator by
// ordinary arithmetic, which rounds. The small terms have a sum of their own until the loop ends. A long and dense sum
// then errs far less than a chain of fmas. No split is as good for every sum, so only long ones are split, and are
// audited as they run: see split_audit.hpp. Short ones, those that fail, and those that look as if they would,
// are summed in float64.
//
// A product that is marked `fast` makes the six in one sum, at any length, and with no audit.
//
// The last bit of a bfloat16 subnormal is worth 2^16 times that of a float32. Operands are therefore multiplied by
// 2^16 first, which loses nothing at the small end. At the other, it gives a result that is not finite, as an infinity
// or a NaN does, and then too the work is done again. An audit sees where the right operand is that small, and so
// spares the relay its share.
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <optional>

#include "analysis/dependence.hpp"
#include "analysis/exponents.hpp"
#include "analysis/upper_bounds.hpp"
#include "ir/access.hpp"
#include "ir/moved_index.hpp"
#include "ir/rewrite.hpp"
#include "schedule/carriers.hpp"
#include "schedule/glance.hpp"
#include "schedule/relay.hpp"
#include "schedule/retry.hpp"
#include "schedule/schedule.hpp"
#include "schedule/split_audit.hpp"
#include "target/products.hpp"

namespace hocket {
namespace {

constexpr double kLift = 0x1p16;
constexpr std::int64_t kMostDoubleSums = 64;  // of a thread
constexpr std::int64_t kMostTripleSums = 40;
constexpr std::int64_t kHalfStep = 16;  // columns, of which each half of a product has a multiple

enum Significance : std::uint8_t { High, Middle, Low };
using Parts = std::array<Value*, 3>;

// The small terms, from the smallest. The relay writes parts in the order of their uses, which is that of their making.
constexpr auto kCorrections = std::to_array<std::pair<Significance, Significance>>(
    {{Middle, Middle}, {High, Low}, {Low, High}, {High, Middle}, {Middle, High}});

Parts parts_of(Inserter& at, const Value* tile, Value* rest) {
  constexpr std::array kNames{"high", "middle", "low"};
  Parts parts{};
  for (const Significance which : {High, Middle, Low}) {
    if (which != High) rest = at.apply(Opcode::Sub, {rest, at.cast(parts[which - 1], DType::F32)});
    parts[which] = at.cast(rest, DType::BF16);
    parts[which]->name = fmt::format("{}{}{}", tile->name, tile->name.empty() ? "" : "_", kNames[which]);
  }
  return parts;
}

bool is_fast(const Op& product) { return product.attributes.has("fast"); }

void leave_whole(Op& product, const Target& target) {
  product.attributes.erase("split");
  product.attributes.set_flag("wide", target.has(kWideMmaSync));
}

// ---- Long sums

// The loops that add the product up, and can be run again.
Carriers summing_loops(Op& product, const Uses& uses) { return carriers_of(product, uses, &retried_with(product)); }

// The outermost `for` among those, and the fewest terms that each of its steps adds.
struct Summation {
  Op* loop = nullptr;
  double terms = 0;
  double fewest_steps = 0;
  double most_steps = 0;

  [[nodiscard]] bool may_be_long() const { return most_steps * terms > kMostTermsOfShortSum; }
  [[nodiscard]] bool may_be_short() const { return fewest_steps * terms <= kMostTermsOfShortSum; }
};

// The fewest steps that a `for` takes, and the most.
std::pair<double, double> steps_of(const Op& loop, const Facts& facts) {
  const auto steps = [](std::int64_t start, std::int64_t stop, std::int64_t step) {
    return std::ceil((static_cast<double>(stop) - static_cast<double>(start)) /
                     static_cast<double>(std::max<std::int64_t>(step, 1)));
  };
  const Fact& start = facts.of(loop.operands[0]);
  const Fact& stop = facts.of(loop.operands[1]);
  const Fact& step = facts.of(loop.operands[2]);
  return {steps(start.max, stop.min, step.max), steps(start.min, stop.max, step.min)};
}

Summation summation_of(Op& product, const Uses& uses, const Facts& facts) {
  Summation found;
  auto terms = static_cast<double>(ProductShape(product).k);
  for (const Carrier& carrier : summing_loops(product, uses)) {
    if (!carrier.loop.op.is(Opcode::For)) continue;
    const auto [fewest, most] = steps_of(carrier.loop.op, facts);
    found = {&carrier.loop.op, terms, fewest, most};
    terms *= std::max(fewest, 1.0);
  }
  return found;
}

// A step that does more than to add up products has no registers for a second sum.
bool only_adds_up(Region& step, const Uses& uses) {
  return std::ranges::all_of(all_mmas(step),
                             [&](Op* op) { return !is_fast(*op) && !summing_loops(*op, uses).empty(); });
}

bool is_worth_splitting(Op& product, const Target& target, const Uses& uses, const Facts& facts) {
  const ProductShape shape(product);
  const ProductUnit& unit = target.best_unit();
  const bool fills_unit =
      shape.k >= unit.k_bytes / byte_width(DType::BF16) && (2 * shape.m > unit.m || shape.n % unit.m == 0);
  if (!unit.splits_float32 || shape.batch > 1 || !fills_unit || reaches_exponent(product.result(), uses)) return false;
  return is_fast(product) || (std::min(shape.m, shape.n) >= kNarrowestSplit && only_adds_up(*product.parent, uses) &&
                              summation_of(product, uses, facts).may_be_long());
}

// That the sum is short, if a launch can tell.
std::optional<Guard> guard_for_short(const Summation& sum, const Facts& facts) {
  const std::optional<std::int64_t> step = constant_integer(sum.loop->operands[2]);
  const std::optional<Formula> stop = exact_formula(sum.loop->operands[1], facts);
  if (!sum.may_be_short() || !is_zero(sum.loop->operands[0]) || !step || !stop) return std::nullopt;
  return Guard{
      .value = *stop, .most = *step * static_cast<std::int64_t>(kMostTermsOfShortSum / sum.terms), .picks_code = true};
}

// ---- Splitting

Value* before_turning(Value* tile) {
  return tile->made_by(Opcode::Permute) != nullptr ? before_turning(tile->op->operands[0]) : tile;
}

// Those of a loaded tile get a load of their own, so that no role has to hold the others.
Value* columns_of(Inserter at, Value* tile, std::int64_t first, std::int64_t count, int axis = 1) {
  if (count == tile->shape()[axis]) return tile;
  if (const Op* permute = tile->made_by(Opcode::Permute)) {
    const Ints& order = permute->attributes.ints("axes");
    return at.permute(columns_of(at, permute->operands[0], first, count, static_cast<int>(order[axis])), order);
  }
  Type type = tile->type;
  type.shape[axis] = count;
  const auto has_tiles = [](const Op& load) {
    return std::any_of(load.operands.begin() + 1, load.operands.end(), [](Value* x) { return x->type.rank() > 0; });
  };
  if (Op* load = tile->made_by(Opcode::Load); load != nullptr && !has_tiles(*load) && Access(*load).is_weak()) {
    Inserter there = Inserter::before(*load);
    Values operands = load->operands;
    for (int k = 0; k < Access(*load).rank(); ++k) {
      if (Access(*load).tile_axis(k) == axis) operands[1 + k] = moved_index(there, Access(*load), k, there.i32(first));
    }
    Value* part = there.value(Opcode::Load, operands, type, load->attributes);
    part->name = tile->name;
    return part;
  }
  return at.value(Opcode::Slice, {tile}, type, {{"axis", axis}, {"start", first}});
}

// One product of parts, which is lifted.
struct Terms {
  Parts left;
  Parts right;
  Inserter at;

  Value* zeros() { return at.broadcast(at.real(DType::F32, 0), {left[High]->shape()[0], right[High]->shape()[1]}); }
  Value* with(Significance i, Significance j, Value* sum) {
    return at.value(Opcode::Mma, {left[i], right[j], sum}, sum->type);
  }
  Value* with_largest(Value* sum) { return with(High, High, sum); }
  Value* with_small(Value* sum) {
    for (const auto& [i, j] : kCorrections) sum = with(i, j, sum);
    return sum;
  }
};

Value* times(Inserter& at, Value* tile, double factor) { return at.mul(tile, at.real(DType::F32, factor)); }

Value* add_lifted(Inserter& at, Value* sum, Value* terms) {
  return at.apply(Opcode::Fma, {terms, at.real(DType::F32, 1 / kLift), sum});
}

class Splitter {
 public:
  Splitter(Kernel& kernel, const Schedule& schedule) : kernel_(kernel), schedule_(schedule) {}

  // Whether there are registers for the small terms.
  [[nodiscard]] bool has_room_for(const Op& product) const {
    std::int64_t sums = 0;
    for (const Op* other : all_mmas(*product.parent)) sums += other->result()->type.size();
    return sums <= kMostDoubleSums * threads() && (!is_large(product) || may_halve(ProductShape(product)));
  }

  // The op becomes the addition to the accumulator, and so keeps its users. Gives what it adds.
  Value* split_fast(Op& product) {
    Terms terms = terms_of(product, product.operands[1]);
    Value* sum = terms.with_largest(terms.with_small(terms.zeros()));
    product.operands = {sum, terms.at.real(DType::F32, 1 / (kLift * kLift)), product.operands[2]};
    product.opcode = Opcode::Fma;
    product.attributes = {};
    return sum;
  }

  // The carriers get two new sums in place of the product's. Gives the verdict of the audit.
  Value* split_audited(Op& product, const Carriers& carriers) {
    const Carrier& outer = carriers.back();
    Inserter before = Inserter::before(outer.loop.op);
    Inserter after = Inserter::after(outer.loop.op);
    const std::int64_t all = ProductShape(product).n;
    const std::int64_t half = is_large(product) ? (all + kHalfStep) / (2 * kHalfStep) * kHalfStep : all;
    const int inner = std::max(axis_in_memory(before_turning(product.operands[1]), Facts(kernel_)), 0);
    SplitAudit audit(carriers, ProductShape(product).m);
    Values rights;
    for (std::int64_t first = 0; first < all; first += half) {
      rights.push_back(
          columns_of(beside(product.operands[1], product), product.operands[1], first, std::min(half, all - first)));
    }
    for (Value* right : rights) whole(right, false, product);  // both halves are read before either is split
    Values largest;
    for (Value* right : rights) {
      Terms terms = terms_of(product, right);
      largest.push_back(largest_in(terms.at, whole(right, false, product), inner));
    }
    Values totals;
    for (std::int64_t first = all > half ? half : 0; first >= 0; first -= half) {  // the audit then holds up no product
      Terms terms = terms_of(product, rights[first / half]);
      Value* initial = columns_of(before, outer.initial(), first, rights[first / half]->shape()[1]);
      const NewSum high(carriers, initial, "high");
      const NewSum low(carriers, before.broadcast(before.real(DType::F32, 0), initial->shape()), "low");
      if (totals.empty()) audit.add_left(terms.at, terms.left[High]);
      Value* rough = terms.with_largest(terms.zeros());
      low.next() = terms.with_small(low.argument());
      if (first == 0) audit.add_step(terms.at, high.argument(), rough);
      high.next() = add_lifted(terms.at, high.argument(), rough);
      if (first == 0)
        for (Value* each : largest) audit.add_right(terms.at, each);
      totals.insert(totals.begin(), add_lifted(after, high.result(), low.result()));
    }
    Value* total =
        totals.size() == 1 ? totals[0] : after.value(Opcode::Cat, totals, outer.result()->type, {{"axis", 1}});
    Uses(*outer.loop.op.parent).replace(outer.result(), total);
    return audit.verdict(after, total, kLift);
  }

 private:
  [[nodiscard]] std::int64_t threads() const { return std::int64_t{schedule_.warps} * kLanes; }

  // A thread cannot hold three such tiles. The product that starts from zero is then made in halves.
  [[nodiscard]] bool is_large(const Op& product) const {
    return product.result()->type.size() > kMostTripleSums * threads();
  }
  [[nodiscard]] bool may_halve(const ProductShape& shape) const {
    return shape.m % (kMmaSync.m * schedule_.warps) == 0 && shape.n % kHalfStep == 0;
  }

  // In the region that makes the tile.
  static Inserter beside(const Value* tile, Op& product) {
    Inserter at = Inserter::before(*ancestor_in(*tile->scope(), &product));
    at.location = product.location;
    return at;
  }

  Terms terms_of(Op& product, Value* right) {
    return {parts(product.operands[0], true, product), parts(right, is_fast(product), product),
            Inserter::before(product)};
  }

  // The tile in registers, the way round that it was made.
  Value* whole(Value* tile, bool is_lifted, Op& product) {
    tile = before_turning(tile);
    Inserter at = beside(tile, product);
    Value*& known = wholes_[{tile, is_lifted}];
    if (known == nullptr) known = is_lifted ? times(at, tile, kLift) : at.apply(Opcode::Copy, {tile});
    return known;
  }

  // A tile is split once, in the region that makes it, however many products take it and whichever way round.
  Parts parts(Value* tile, bool is_lifted, Op& product) {
    if (const auto known = parts_.find({tile, is_lifted}); known != parts_.end()) return known->second;
    Inserter at = beside(tile, product);
    if (const Op* permute = tile->made_by(Opcode::Permute)) {
      Parts turned = parts(permute->operands[0], is_lifted, product);
      for (Value*& part : turned) part = at.permute(part, permute->attributes.ints("axes"));
      return parts_[{tile, is_lifted}] = turned;
    }
    Parts made = parts_of(at, tile, whole(tile, is_lifted, product));
    bool is_invariant = false;
    for (const Region* region = product.parent; region != tile->scope(); region = region->parent->parent)
      is_invariant |= Loop::matches(*region->parent);
    if (is_invariant && schedule_.cluster == 1 && !schedule_.ping_pong) pass_through_shared_memory(at, made);
    return parts_[{tile, is_lifted}] = made;
  }

  // Parts that a whole loop reads would take half again as many registers as their tile.
  void pass_through_shared_memory(Inserter& at, Parts& parts) {
    Value* channel = Inserter::at_start(*kernel_.body, at.location)
                         .value(Opcode::Channel, {}, Type::of(Kind::Channel), {{"depth", 1}});
    channel->name = "parts";
    Op& put = at.op(Opcode::Put, {channel});
    Op& get = at.op(Opcode::Get, {channel});
    for (Value*& part : parts) {
      put.operands.push_back(part);
      part = get.add_result(part->type, part->name);
    }
  }

  Kernel& kernel_;
  const Schedule& schedule_;
  std::map<std::pair<const Value*, bool>, Value*> wholes_;  // by the tile, and whether it is lifted
  std::map<std::pair<const Value*, bool>, Parts> parts_;
};

void announce(const Op& product, const Schedule& schedule, const Target& target, Remarks& remarks) {
  const ProductShape shape(product);
  if (shape.is_split) {
    return remarks.chose(product.location,
                         fmt::format("float32 is split into three bfloat16, for the tensor cores; if {}, the work is "
                                     "done again without a split",
                                     is_fast(product) ? "they give a number that is not finite"
                                                      : "a chain of fmas might have erred less"));
  }
  ProductPlan plan = plan_product(target, shape, schedule.warps);
  if (!shape.is_wide && target.has(kWideMmaSync))
    plan.reason = "here, tensor cores take float32 only with an acc of float64";
  if (!plan.reason.empty()) plan.reason += "; they take tfloat32 as it is";
  explain_unit(product, plan, remarks);
}

// The products that are split within one op, which is retried as a whole.
struct Group {
  Op* retried;
  std::vector<Op*> products;
};

// A fast product needs no more than a chain of fmas, which takes fewer registers.
void prepare_second_attempt(const Retry& retry, const Target& target) {
  for (Op* product : all_ops(retry.copy(), Opcode::Mma)) {
    if (product->attributes.has("split") && !is_fast(*product)) leave_whole(*product, target);
    product->attributes.erase("split");
    product->attributes.set_flag("retry", true);
  }
}

}  // namespace

Guards permit_splits(Kernel& kernel, const Target& target, const GuardPolicy& policy, Remarks& remarks) {
  std::vector<Op*> products = all_ops(*kernel.body, Opcode::Mma);
  std::erase_if(products,
                [](const Op* op) { return op->operands[0]->dtype() != DType::F32 || ProductShape(*op).is_wide; });
  if (products.empty()) return {};
  const Uses uses(*kernel.body);
  const Facts facts(kernel);
  Guards guards;
  const auto is_taken_for_short = [&](Op& product) {
    const auto guard = is_fast(product) ? std::nullopt : guard_for_short(summation_of(product, uses, facts), facts);
    if (!guard || !policy.allows(*guard)) return false;
    remarks.chose(product.location,
                  fmt::format("a launch in which this sum has over {} terms gets other code, which splits float32",
                              kMostTermsOfShortSum));
    if (std::ranges::count(guards, *guard) == 0) guards.push_back(*guard);
    return true;
  };
  for (Op* product : products) {
    if (is_worth_splitting(*product, target, uses, facts) && !is_taken_for_short(*product)) {
      product->attributes.set_flag("split", true);
    } else {
      leave_whole(*product, target);
    }
  }
  return guards;
}

void split_float32(Kernel& kernel, const Schedule& schedule, const Target& target, Remarks& remarks) {
  kernel.level = kTemporal;
  Splitter splitter(kernel, schedule);
  for (Op* op : all_ops(*kernel.body, Opcode::Mma)) {
    const ProductShape shape(*op);
    const bool can_split = schedule.split_float32 && suits_tensor_cores(shape);
    if (!shape.is_split) continue;
    const bool can_audit = splitter.has_room_for(*op) && !summing_loops(*op, Uses(*kernel.body)).empty();
    if (!can_split || !(is_fast(*op) || can_audit)) leave_whole(*op, target);
  }

  std::vector<Group> groups;
  for (Op* op : all_ops(*kernel.body)) {
    if (!is_product(*op) || op->operands[0]->dtype() != DType::F32) continue;
    announce(*op, schedule, target, remarks);
    if (!op->attributes.has("split")) continue;
    Op* retried = &retried_with(*op);
    if (groups.empty() || groups.back().retried != retried) groups.push_back({retried, {}});
    groups.back().products.push_back(op);
  }
  if (groups.empty()) return;

  const Memory memory(kernel);
  std::vector<Retry> retries;
  for (const Group& group : groups) prepare_second_attempt(retries.emplace_back(*group.retried, memory), target);
  for (std::size_t i = 0; i < groups.size(); ++i) {
    Values witnesses;
    const Op& first = *groups[i].products[0];
    const bool may_skip = schedule.retry_ahead && !is_fast(first) && target.has(kWideMmaSync);
    Value* is_hopeless = may_skip ? looks_hopeless(kernel, *groups[i].retried, first, memory) : nullptr;
    for (Op* product : groups[i].products) {
      witnesses.push_back(is_fast(*product) ? splitter.split_fast(*product)
                                            : splitter.split_audited(*product, carriers_of(*product, Uses(*kernel.body),
                                                                                           groups[i].retried)));
    }
    retries[i].unless_finite(witnesses);
    if (is_hopeless != nullptr) retries[i].at_once_if(is_hopeless, *groups[i].retried);
  }
  remove_dead_code(kernel);
}

}  // namespace hocket
