// A float32 has 24 significant bits, and a bfloat16 has 8 and the same exponents. So x is exactly high + middle + low,
// where each part is what the ones before have left, rounded to nearest. Of the nine products of the parts of x and y,
// the three smallest come to at most 2^-23 of x * y, and to 2^-27 as a rule, with either sign. The other six are made.
//
// Tensor cores truncate their sums. So the largest product starts from zero, and is added to the accumulator by
// ordinary arithmetic, which rounds. A loop that only adds up products keeps the small terms in a sum of their own
// until it ends. Then a sum of few terms, such as a sparse operand gives, is rounded once, and a long one far less
// often than by fmas.
//
// Where a sum is short, a chain of fmas has hardly any error, and one truncation is too much. There the largest product
// is made twice: the second time from minus its first result, which brings back what was cut off. Two of the three
// smallest are made too, so that even a single term comes out as an fma rounds it. A loop of unknown length gets both
// forms. A narrow result is held to the standard of a tree of sums: its second product starts from minus what the
// accumulator took of the first, which brings back what was rounded away as well. So does a product whose small terms
// have no sum of their own, if there are registers.
//
// A product that is marked `fast` makes just the six, in one sum, and accepts a truncation in each step.
//
// The last bit of a bfloat16 subnormal is worth 2^16 times that of a float32. Both operands are therefore multiplied by
// 2^16 first, and the sum by 2^-32 last. That loses nothing at the small end, and leaves one way to fail: an operand
// past 2^112, a sum past 2^96, an infinity or a NaN all give a result that is not finite. Then scalar arithmetic does
// the work again. It does so too where a result is large, and an exponent: see exponent_limits.hpp.
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <optional>
#include <ranges>
#include <unordered_map>
#include <unordered_set>

#include "analysis/dependence.hpp"
#include "ir/access.hpp"
#include "ir/moved_index.hpp"
#include "ir/rewrite.hpp"
#include "schedule/exponent_limits.hpp"
#include "schedule/retry.hpp"
#include "schedule/schedule.hpp"
#include "target/products.hpp"

namespace hocket {
namespace {

constexpr double kLift = 0x1p16;
constexpr double kMostTermsOfShortSum = 1024;
constexpr std::int64_t kMostColumnsOfNarrowResult = 16;
constexpr std::int64_t kMostDoubleSums = 64;  // of a thread
constexpr std::int64_t kMostTripleSums = 40;

enum Significance : std::uint8_t { High, Middle, Low };
using Parts = std::array<Value*, 3>;

// The small terms.
constexpr auto kCorrections = std::to_array<std::pair<Significance, Significance>>(
    {{High, Low}, {Low, High}, {Middle, Middle}, {High, Middle}, {Middle, High}});

Parts parts_of(Inserter& at, Value* tile) {
  constexpr std::array kNames{"high", "middle", "low"};
  Parts parts{};
  Value* rest = at.mul(tile, at.real(DType::F32, kLift));
  for (const Significance which : {High, Middle, Low}) {
    if (which != High) rest = at.apply(Opcode::Sub, {rest, at.cast(parts[which - 1], DType::F32)});
    parts[which] = at.cast(rest, DType::BF16);
    parts[which]->name = fmt::format("{}{}{}", tile->name, tile->name.empty() ? "" : "_", kNames[which]);
  }
  return parts;
}

bool is_narrow(const Op& product) { return ProductShape(product).n <= kMostColumnsOfNarrowResult; }

struct Carried {
  Loop loop;
  int index;

  [[nodiscard]] Value* result() const { return loop.op.results[index]; }
};

// The loops, from the innermost up to `outermost`, that carry the product's result to its accumulator and nowhere else.
std::vector<Carried> carriers_of(const Op& product, const Op& outermost, const Uses& uses) {
  std::vector<Carried> carriers;
  const Value* before = product.operands[2];
  for (const Value* after = product.result(); after->op != &outermost; after = carriers.back().result()) {
    Op* owner = after->scope()->parent;
    if (before->region != after->scope() || owner == nullptr || !Loop::matches(*owner)) break;
    const Loop loop(*owner);
    const int index = before->index - loop.first_argument();
    if (loop.next(index) != after || uses.of(before).size() > 1 || uses.of(after).size() > 1) break;
    carriers.push_back({loop, index});
    before = loop.initial(index);
  }
  return carriers;
}

// Turns the product into another op, which so keeps its users.
void replace_product(Op& product, Opcode opcode, Values operands) {
  product.opcode = opcode;
  product.operands = std::move(operands);
  product.attributes = {};
}

// One chain of fmas through a whole loop would round more than the split products that it stands in for. But exponents
// need the very chain.
void sum_each_step_apart(const Retry& retry, Kernel& kernel) {
  const Memory memory(kernel);
  for (Op* product : all_ops(retry.copy(), Opcode::Mma)) {
    const Uses uses(*kernel.body);
    if (product->operands[0]->dtype() != DType::F32 || carriers_of(*product, *retry.copy().parent, uses).empty() ||
        ExponentLimit(*product, uses, memory).applies())
      continue;
    Inserter at = Inserter::before(*product);
    Values operands = product->operands;
    Value* acc = std::exchange(operands[2], at.broadcast(at.real(DType::F32, 0), product->result()->shape()));
    replace_product(*product, Opcode::Add, {at.value(Opcode::Mma, operands, acc->type), acc});
  }
}

// The products that are split within one op, which is retried as a whole.
struct Group {
  Op* retried;
  std::vector<Op*> products;
  std::unordered_set<const Op*> with_long_sums;
  std::unordered_set<const Op*> with_own_lows;  // their small terms have a sum of their own
};

// A `for` that adds a product up, and the fewest terms that each of its steps adds.
struct Summation {
  Op* loop = nullptr;
  double terms = 0;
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

Summation summation_of(const Op& product, const std::vector<Carried>& carriers, const Facts& facts) {
  Summation found;
  auto terms = static_cast<double>(ProductShape(product).k);
  for (const Carried& carrier : carriers) {
    if (!carrier.loop.op.is(Opcode::For)) continue;
    found = {&carrier.loop.op, terms};
    terms *= std::max(steps_of(carrier.loop.op, facts).first, 1.0);
  }
  return found;
}

// The loop that adds up all the products of the group, if there is one.
Summation summation_of(const Group& group, const Uses& uses, const Facts& facts) {
  std::optional<Summation> common;
  for (const Op* product : group.products) {
    const Summation own = summation_of(*product, carriers_of(*product, *group.retried, uses), facts);
    if (!group.with_own_lows.contains(product) || own.loop != common.value_or(own).loop) return {};
    common = {own.loop, std::min(own.terms, common.value_or(own).terms)};
  }
  return common.value_or(Summation{});
}

// Puts the loop behind a test of its length, beside a copy for when it has more than so many steps.
ValueMap add_copy_for_more_steps(Op& loop, std::int64_t steps) {
  Uses uses(*loop.parent);
  Inserter at = Inserter::before(loop);
  Value* span = at.apply(Opcode::Sub, {loop.operands[1], loop.operands[0]});
  Value* is_long = at.apply(Opcode::Lt, {at.apply(Opcode::Mul, loop.operands[2], steps), span});
  ValueMap copies;
  Op& branch =
      at.branch(is_long, [&] { return clone(loop, at, copies).results.all(); }, [&] { return loop.results.all(); });
  move_before(loop, branch.regions[1]->yield());
  for (const Value* result : loop.results.all()) uses.replace(result, branch.results[result->index]);
  return copies;
}

// A sum counts as short unless it is known to be long, since the form for short ones is exact enough for any.
void separate_long_sums(Group& group, const Kernel& kernel) {
  const Facts facts(kernel);
  const Summation summation = summation_of(group, Uses(*kernel.body), facts);
  const auto all_are_narrow = std::ranges::all_of(group.products, [](const Op* op) { return is_narrow(*op); });
  if (summation.loop == nullptr || all_are_narrow) return;
  const auto [fewest, most] = steps_of(*summation.loop, facts);
  if (most * summation.terms <= kMostTermsOfShortSum) return;
  if (fewest * summation.terms > kMostTermsOfShortSum) {
    group.with_long_sums.insert(group.products.begin(), group.products.end());
    return;
  }
  const ValueMap copies =
      add_copy_for_more_steps(*summation.loop, static_cast<std::int64_t>(kMostTermsOfShortSum / summation.terms));
  for (const Op* product : std::vector(group.products)) {
    const Op* copy = group.products.emplace_back(copies(product->result())->op);
    group.with_long_sums.insert(copy);
    group.with_own_lows.insert(copy);
  }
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

  Value* with_smallest(Value* sum) { return with(Middle, Low, with(Low, Middle, sum)); }

  // What has to be added to the largest product.
  Value* rest(Value* rough) { return with_small(with_largest(at.apply(Opcode::Neg, {rough}))); }

  // And to an accumulator that the largest product has taken from `before` to `after`.
  Value* rest(Value* before, Value* after) {
    return with_small(with_largest(at.mul(at.apply(Opcode::Sub, {before, after}), at.real(DType::F32, kLift * kLift))));
  }
};

Value* unit_at(Inserter& at) { return at.real(DType::F32, 1 / (kLift * kLift)); }
Value* add_lifted(Inserter& at, Value* acc, Value* sum) { return at.apply(Opcode::Fma, {sum, unit_at(at), acc}); }

// A new value that all the carriers carry.
class NewSum {
 public:
  NewSum(const std::vector<Carried>& carriers, Value* initial, const std::string& name) {
    for (const Carried& outer : carriers | std::views::reverse) {
      const int index = outer.loop.add_carried(initial, initial, name);
      if (!own_.empty()) next() = outer.loop.op.results[index];
      initial = own_.emplace_back(outer.loop, index).loop.argument(index);
    }
  }

  [[nodiscard]] Value* argument() const { return own_.back().loop.argument(own_.back().index); }
  [[nodiscard]] Value*& next() const { return own_.back().loop.next(own_.back().index); }
  [[nodiscard]] Value* result() const { return own_.front().result(); }

 private:
  std::vector<Carried> own_;  // from the outermost
};

class Splitter {
 public:
  Splitter(Kernel& kernel, const Schedule& schedule) : kernel_(kernel), schedule_(schedule) {}

  // Whether there are registers for the small terms. A step that does more than to add up products has none to spare.
  [[nodiscard]] bool has_room_for_lows(const Op& product, const Op& retried, const Uses& uses) const {
    std::int64_t sums = 0;
    for (const Op* other : all_mmas(*product.parent)) {
      if (other->attributes.has("fast") || carriers_of(*other, retried, uses).empty()) return false;
      sums += other->result()->type.size();
    }
    return sums <= kMostDoubleSums * threads() && (!is_large(product) || may_halve(ProductShape(product)));
  }

  // The op becomes the addition to the accumulator, and so keeps its users. Gives what it adds.
  Value* split(Op& product) {
    Terms terms = terms_of(product, product.operands[1]);
    Inserter& at = terms.at;
    Value* acc = product.operands[2];
    if (product.attributes.has("fast")) {
      Value* sum = terms.with_largest(terms.with_small(terms.zeros()));
      replace_product(product, Opcode::Fma, {sum, unit_at(at), acc});
      return sum;
    }
    Value* rough = terms.with_largest(terms.zeros());
    if (is_zero(acc)) {
      Value* sum = at.add(rough, terms.rest(rough));
      replace_product(product, Opcode::Mul, {sum, unit_at(at)});
      return sum;
    }
    Value* near = add_lifted(at, acc, rough);
    const bool is_cramped = is_in_loop(*product.parent) && is_large(product);
    Value* rest = is_cramped ? terms.rest(rough) : terms.rest(acc, near);
    replace_product(product, Opcode::Fma, {rest, unit_at(at), near});
    return rest;
  }

  // The carriers get two new sums in place of the product's. Gives their total.
  Value* split_with_lows(Op& product, const std::vector<Carried>& carriers, bool is_long) {
    const Carried& outer = carriers.back();
    Inserter before = Inserter::before(outer.loop.op);
    Inserter after = Inserter::after(outer.loop.op);
    const std::int64_t all = ProductShape(product).n;
    const std::int64_t count = is_large(product) ? all / 2 : all;
    Values totals;
    for (std::int64_t first = 0; first < all; first += count) {
      Terms terms =
          terms_of(product, columns_of(beside(product.operands[1], product), product.operands[1], first, count));
      Value* initial = columns_of(before, outer.loop.initial(outer.index), first, count);
      const NewSum high(carriers, initial, "high");
      const NewSum low(carriers, before.broadcast(before.real(DType::F32, 0), initial->shape()), "low");
      Value* rough = terms.with_largest(terms.zeros());
      if (is_long) low.next() = terms.with_small(low.argument());
      high.next() = add_lifted(terms.at, high.argument(), rough);
      if (!is_long) {
        Value* rest = is_narrow(product) ? terms.rest(high.argument(), high.next()) : terms.rest(rough);
        low.next() = terms.at.add(low.argument(), terms.with_smallest(rest));
      }
      totals.push_back(add_lifted(after, high.result(), low.result()));
    }
    Value* total =
        totals.size() == 1 ? totals[0] : after.value(Opcode::Cat, totals, outer.result()->type, {{"axis", 1}});
    Uses(*outer.loop.op.parent).replace(outer.result(), total);
    return total;
  }

 private:
  [[nodiscard]] std::int64_t threads() const { return std::int64_t{schedule_.warps} * kLanes; }

  // A thread cannot hold three such tiles. With lows, the product that starts from zero is then made in halves.
  [[nodiscard]] bool is_large(const Op& product) const {
    return product.result()->type.size() > kMostTripleSums * threads();
  }
  [[nodiscard]] bool may_halve(const ProductShape& shape) const {
    return shape.m % (kMmaSync.m * schedule_.warps) == 0 && shape.n % (2 * kMostColumnsOfNarrowResult) == 0;
  }

  // In the region that makes the tile.
  static Inserter beside(const Value* tile, Op& product) {
    Inserter at = Inserter::before(*ancestor_in(*tile->scope(), &product));
    at.location = product.location;
    return at;
  }

  Terms terms_of(Op& product, Value* right) {
    return {parts(product.operands[0], product), parts(right, product), Inserter::before(product)};
  }

  // A tile is split once, in the region that makes it, however many products take it and whichever way round.
  Parts parts(Value* tile, Op& product) {
    if (const auto known = parts_.find(tile); known != parts_.end()) return known->second;
    Inserter at = beside(tile, product);
    if (const Op* permute = tile->made_by(Opcode::Permute)) {
      Parts turned = parts(permute->operands[0], product);
      for (Value*& part : turned) part = at.permute(part, permute->attributes.ints("axes"));
      return parts_[tile] = turned;
    }
    Parts made = parts_of(at, tile);
    bool is_invariant = false;
    for (const Region* region = product.parent; region != tile->scope(); region = region->parent->parent)
      is_invariant |= Loop::matches(*region->parent);
    if (is_invariant && schedule_.cluster == 1 && !schedule_.ping_pong) pass_through_shared_memory(at, made);
    return parts_[tile] = made;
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
  std::unordered_map<const Value*, Parts> parts_;
};

// Says whether the product is split, and if not, why.
bool announce(const Op& product, const ExponentLimit& limit, const Schedule& schedule, const Target& target,
              Remarks& remarks) {
  const ProductShape shape(product);
  if (shape.is_split && schedule.split_float32 && suits_tensor_cores(shape) && limit.is_testable()) {
    remarks.chose(product.location,
                  fmt::format("float32 is split into three bfloat16, for the tensor cores; if they give a number that "
                              "is not finite{}, the work is done again without them",
                              limit.applies() ? ", or is large for an exponent" : ""));
    return true;
  }
  std::string reason = obstacle_to_splitting(shape, target);
  if (reason.empty() && !limit.is_testable())
    reason = "float32 is split for tensor cores only if nothing but scalars scales it on its way to an exponential";
  if (reason.empty()) {
    reason = !shape.is_split ? "float32 is split for tensor cores only in a kernel that the compiler schedules"
             : !schedule.split_float32 ? "there is no room to split float32 for tensor cores"
                                       : plan_product(target, shape, schedule.warps).reason;
  }
  explain_unit(product, {.reason = reason + "; tensor cores take tfloat32 as it is"}, remarks);
  return false;
}

// Gives the tiles that show whether the results can be trusted.
Values split_group(Group& group, Splitter& splitter, Kernel& kernel) {
  const Uses before(*kernel.body);
  for (const Op* product : group.products) {
    if (splitter.has_room_for_lows(*product, *group.retried, before)) group.with_own_lows.insert(product);
  }
  separate_long_sums(group, kernel);

  const Uses uses(*kernel.body);
  const Memory memory(kernel);
  std::vector<std::vector<Carried>> carriers;
  Values witnesses;
  for (Op* product : group.products) {
    const std::vector<Carried>& own = carriers.emplace_back(carriers_of(*product, *group.retried, uses));
    const ExponentLimit limit(*product, uses, memory);
    witnesses.push_back(limit.applies() ? limit.witness(own.empty() ? product->result() : own.back().result())
                                        : nullptr);
  }
  for (std::size_t i = 0; i < witnesses.size(); ++i) {
    Op& product = *group.products[i];
    Value* sum = group.with_own_lows.contains(&product)
                     ? splitter.split_with_lows(product, carriers[i], group.with_long_sums.contains(&product))
                     : splitter.split(product);
    if (witnesses[i] == nullptr) witnesses[i] = sum;
  }
  return witnesses;
}

}  // namespace

void permit_splits(Kernel& kernel, const Target& target) {
  const Uses uses(*kernel.body);
  const Memory memory(kernel);
  for (Op* product : all_ops(*kernel.body, Opcode::Mma)) {
    if (product->operands[0]->dtype() != DType::F32) continue;
    product->attributes.set_flag("split", obstacle_to_splitting(ProductShape(*product), target).empty() &&
                                              ExponentLimit(*product, uses, memory).is_testable());
  }
}

void split_float32(Kernel& kernel, const Schedule& schedule, const Target& target, Remarks& remarks) {
  kernel.level = kTemporal;
  std::vector<Op*> products = all_ops(*kernel.body);
  std::erase_if(products, [](const Op* op) { return !is_product(*op) || op->operands[0]->dtype() != DType::F32; });
  if (products.empty()) return;

  const Uses uses(*kernel.body);
  const Memory memory(kernel);
  std::vector<Group> groups;
  for (Op* op : products) {
    const bool is_split = announce(*op, ExponentLimit(*op, uses, memory), schedule, target, remarks);
    op->attributes.erase("split");
    if (!is_split) continue;
    Op* retried = &retried_with(*op);
    if (groups.empty() || groups.back().retried != retried) groups.push_back({retried, {}, {}, {}});
    groups.back().products.push_back(op);
  }
  if (groups.empty()) return;

  std::vector<Retry> retries;
  for (const Group& group : groups) retries.emplace_back(*group.retried, memory);
  for (const Retry& retry : retries) sum_each_step_apart(retry, kernel);
  Splitter splitter(kernel, schedule);
  for (std::size_t i = 0; i < groups.size(); ++i) retries[i].unless_finite(split_group(groups[i], splitter, kernel));
  remove_dead_code(kernel);
}

}  // namespace hocket
