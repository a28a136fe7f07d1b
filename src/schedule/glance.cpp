#include "schedule/glance.hpp"

#include <algorithm>
#include <cmath>
#include <optional>

#include "analysis/dependence.hpp"
#include "analysis/recompute.hpp"
#include "ir/access.hpp"
#include "ir/rewrite.hpp"
#include "target/products.hpp"

namespace hocket {
namespace {

constexpr std::int64_t kGlancedAtOnce = 1024;  // terms
constexpr std::int64_t kKeptTerms = 256;       // each is the largest of some that lie far apart
constexpr std::int64_t kEnoughTerms = 64;
constexpr std::int64_t kEnoughLargeTerms = 20;
constexpr double kLargeTerm = 0x1p-7;   // of the bound
constexpr double kLeastTerm = 0x1p-62;  // the audit takes squares
constexpr double kGreatestTerm = 0x1p56;

// The load that gives an operand, and the axis of its tile that is summed.
struct Source {
  const Op* load;
  std::int64_t axis;
};

Source source_of(const Value* tile, std::int64_t axis) {
  if (const Op* permute = tile->made_by(Opcode::Permute))
    return source_of(permute->operands[0], permute->attributes.ints("axes")[axis]);
  return {tile->made_by(Opcode::Load), axis};
}

// The loops around a product, as one run of steps.
class Nest {
 public:
  // Nothing unless they count by 1, and those inside the outermost have constant bounds.
  static std::optional<Nest> around(const Op& product, const Op& outermost) {
    Nest nest(outermost);
    for (const Op* loop = &product; loop != &outermost;) {
      loop = loop->parent->parent;
      if (!loop->is(Opcode::For) || constant_integer(loop->operands[2]) != 1) return std::nullopt;
      if (loop == &outermost) return nest;
      const std::optional<std::int64_t> trips = constant_integer(loop->operands[1]);
      if (!is_zero(loop->operands[0]) || trips.value_or(0) < 1) return std::nullopt;
      nest.inner_.emplace_back(loop->body().arguments[0], *trips);
    }
    return std::nullopt;
  }

  // Whether its place follows from the counters by scalar arithmetic.
  [[nodiscard]] bool can_place(const Op& load) const {
    const auto is_inside = [&](const Op& op) { return outermost_->body().encloses(op.parent); };
    return is_inside(load) && std::ranges::all_of(backward_slice(load.operands, is_inside).values, [&](const Value* x) {
             if (x->type.kind == Kind::Tile && x->type.rank() > 0) return false;
             if (!outermost_->body().encloses(x->scope())) return true;
             return x->op != nullptr ? x->op->has(kElementwise) || x->op->is(Opcode::Constant) : x->index == 0;
           });
  }

  [[nodiscard]] Value* steps(Inserter& at) const {
    Value* steps = at.cast(at.apply(Opcode::Sub, {outermost_->operands[1], outermost_->operands[0]}), DType::I32);
    for (const auto& [counter, trips] : inner_) steps = at.apply(Opcode::Mul, steps, trips);
    return steps;
  }

  // The elements at these steps and terms, of the operand's first row or column. They are zero past the last step.
  Value* elements(Inserter& at, const Source& source, Value* step, Value* term) const {
    ValueMap copies;
    Value* outer = step;
    for (const auto& [counter, trips] : inner_) {
      copies.set(counter, at.cast(at.apply(Opcode::Mod, outer, trips), counter->dtype()));
      outer = at.apply(Opcode::FloorDiv, outer, trips);
    }
    Value* start = outermost_->operands[0];
    copies.set(outermost_->body().arguments[0], at.add(at.cast(outer, start->dtype()), start));

    const Access load(*source.load);
    Values operands;
    for (Value* operand : load.op.operands) operands.push_back(copy_of(at, operand, copies));
    for (int k = 0; k < load.rank(); ++k) {
      if (load.tile_axis(k) == source.axis)
        operands[1 + k] = at.add(operands[1 + k], at.cast(term, operands[1 + k]->dtype()));
    }
    Value*& mask = operands[1 + load.rank()];
    mask = at.apply(Opcode::And, {mask, at.apply(Opcode::Lt, {step, steps(at)})});
    operands.back() = at.real(DType::F32, 0);
    return at.value(Opcode::Load, operands, step->type.with(DType::F32), {{"axes", Ints(load.rank(), -1)}});
  }

 private:
  explicit Nest(const Op& outermost) : outermost_(&outermost) {}

  // What follows a counter becomes a tile.
  Value* copy_of(Inserter& at, Value* x, ValueMap& copies) const {
    if (!outermost_->body().encloses(x->scope()) || copies(x) != x) return copies(x);
    Shape shape;
    for (Value* operand : x->op->operands) shape = std::max(shape, copy_of(at, operand, copies)->shape());
    clone(*x->op, at, copies).result()->type.shape = shape;
    return copies(x);
  }

  const Op* outermost_;
  std::vector<std::pair<const Value*, std::int64_t>> inner_;  // counters and their trips, from the innermost
};

}  // namespace

Value* looks_hopeless(const Kernel& kernel, Op& loop, const Op& product, const Memory& memory) {
  const std::optional<Nest> nest = Nest::around(product, loop);
  if (!nest) return nullptr;
  std::vector<Source> sources{source_of(product.operands[0], 1), source_of(product.operands[1], 0)};
  std::erase_if(sources, [&](const Source& source) {
    return source.load == nullptr || !may_recompute(*source.load, memory) || !nest->can_place(*source.load);
  });
  const auto is_prefilled = [&](const Source& source) { return is_settled_load(kernel, *source.load, memory); };
  if (sources.empty() || std::ranges::any_of(sources, is_prefilled)) return nullptr;

  Inserter at = Inserter::before(loop);
  const std::int64_t depth = ProductShape(product).k;
  const Shape shape{kWarpsPerGroup, kGlancedAtOnce / kKeptTerms, kKeptTerms / kWarpsPerGroup};  // no warps meet
  Value* numbers = at.reshape(at.value(Opcode::Iota, {}, Type::tile(DType::I32, {kGlancedAtOnce})), shape);
  Value* zeros = at.broadcast(at.real(DType::F32, 0), {shape[0], 1, shape[2]});
  Value* terms = at.apply(Opcode::Mul, nest->steps(at), depth);
  const auto look = [&](const Values& carried) {  // at the terms, and then at each operand
    Value* number = at.add(numbers, carried[0]);
    Value* step = at.apply(Opcode::FloorDiv, number, depth);
    Value* term = at.apply(Opcode::Mod, number, depth);
    Values sizes(1);
    for (const Source& source : sources)
      sizes.push_back(at.apply(Opcode::Abs, {nest->elements(at, source, step, term)}));
    sizes[0] = sizes.size() > 2 ? at.mul(sizes[1], sizes[2]) : sizes[1];
    for (std::size_t i = 0; i < sizes.size(); ++i)
      sizes[i] = at.apply(Opcode::Max, {carried[1 + i], at.reduce(Opcode::Max, sizes[i], 1)});
    return sizes;
  };
  const Op& glance = at.for_loop(at.i32(0), terms, at.i32(kGlancedAtOnce), Values(1 + sources.size(), zeros), look);

  const auto of_all = [&](Opcode combine, Value* x) {
    return at.reshape(at.reduce(combine, at.reshape(x, {kKeptTerms}), 0), {});
  };
  Value* bound = at.real(DType::F32, 1);
  for (Value* sizes : glance.results.all(1)) bound = at.mul(bound, of_all(Opcode::Max, sizes));
  const auto real = [&](double x) { return at.real(DType::F32, x); };
  const auto lacks = [&](std::int64_t count, Value* least) {
    Value* counted = at.cast(at.apply(Opcode::Lt, {least, glance.results[0]}), DType::I32);
    return at.apply(Opcode::Lt, of_all(Opcode::Add, counted), count);
  };
  Value* is_sparse = lacks(kEnoughTerms, real(kLeastTerm));
  Value* is_uneven = lacks(kEnoughLargeTerms, at.mul(bound, real(kLargeTerm)));
  Value* is_huge = at.apply(Opcode::Lt, {real(kGreatestTerm), bound});
  Value* is_hopeless = at.apply(Opcode::Or, {at.apply(Opcode::Or, {is_sparse, is_uneven}), is_huge});
  is_hopeless->name = "is_hopeless";
  return is_hopeless;
}

}  // namespace hocket
