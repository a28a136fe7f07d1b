#include "ir/builder/builder.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cmath>

#include "ir/access.hpp"
#include "ir/builder/futures.hpp"
#include "ir/builder/typing.hpp"
#include "ir/requirement.hpp"
#include "ir/rewrite.hpp"

namespace hocket {
namespace {

double as_real(const Operand& number) {
  if (const auto* real = std::get_if<double>(&number)) return *real;
  if (const auto* large = std::get_if<std::uint64_t>(&number)) return static_cast<double>(*large);
  if (const auto* truth = std::get_if<bool>(&number)) return *truth ? 1 : 0;
  return static_cast<double>(std::get<std::int64_t>(number));
}

// Toward zero and saturating, with NaN giving 0.
std::int64_t truncate(double real, DType dtype) {
  if (std::isnan(real)) return 0;
  const int magnitude_bits = bit_width(dtype) - (is_signed(dtype) ? 1 : 0);
  const double bound = std::ldexp(1.0, magnitude_bits);
  if (real >= bound) return static_cast<std::int64_t>(~std::uint64_t{0} >> (64 - magnitude_bits));
  if (real >= 0) return static_cast<std::int64_t>(static_cast<std::uint64_t>(real));
  return is_signed(dtype) ? static_cast<std::int64_t>(std::max(real, -bound)) : 0;
}

std::int64_t to_integer(const Operand& number, DType dtype) {
  if (dtype == DType::Bool) return as_real(number) != 0 ? 1 : 0;
  if (const auto* integer = std::get_if<std::int64_t>(&number)) return wrap(dtype, *integer);
  if (const auto* large = std::get_if<std::uint64_t>(&number)) return wrap(dtype, static_cast<std::int64_t>(*large));
  return truncate(as_real(number), dtype);
}

double to_real(const Operand& number, DType dtype) {
  const double real = as_real(number);
  const bool saturate = bit_width(dtype) <= 8 && !(dtype == DType::E5M2 && std::isinf(real));
  return decode(float_format(dtype), encode(float_format(dtype), real, Rounding::NearestEven, saturate));
}

}  // namespace

bool is_loose(const Operand& x) { return !std::holds_alternative<Value*>(x); }

DType dtype_of(const Operand& x) {
  if (!is_loose(x)) return std::get<Value*>(x)->dtype();
  if (const auto* integer = std::get_if<std::int64_t>(&x)) {
    return wrap(DType::I32, *integer) == *integer ? DType::I32 : DType::I64;
  }
  if (std::holds_alternative<bool>(x)) return DType::Bool;
  return std::holds_alternative<double>(x) ? DType::F32 : DType::U64;
}

Shape shape_of(const Operand& x) { return is_loose(x) ? Shape{} : std::get<Value*>(x)->shape(); }

std::optional<Operand> number_of(const Operand& x) {
  if (is_loose(x)) return x;
  const Op* constant = std::get<Value*>(x)->made_by(Opcode::Constant);
  if (constant == nullptr) return std::nullopt;
  const DType dtype = dtype_of(x);
  if (is_float(dtype)) return constant->attributes.real("value");
  const std::int64_t integer = constant->attributes.integer("value");
  if (dtype == DType::Bool) return integer != 0;
  if (dtype == DType::U64 && integer < 0) return static_cast<std::uint64_t>(integer);
  return integer;
}

std::optional<std::int64_t> integer_of(const Operand& x) {
  const std::optional<Operand> number = number_of(x);
  if (!number || !std::holds_alternative<std::int64_t>(*number)) return std::nullopt;
  return std::get<std::int64_t>(*number);
}

Builder::Builder(std::string name, const Location& location) {
  kernel_.name = std::move(name);
  kernel_.location = location;
  open_.push_back(Inserter::before(Inserter::at_end(*kernel_.body, location).op(Opcode::Yield)));
}

Value* Builder::parameter(Type type, std::string name, Attributes promised) {
  return kernel_.add_parameter(std::move(type), std::move(name), std::move(promised));
}

void Builder::promise_settled(const Value* pointer) {
  if (!kernel_.is_parameter(pointer))
    type_error("only a parameter, or a view of one, can be settled", "name each array that it may stand for");
  kernel_.promises[pointer->index].set_flag("settled");
}

Kernel Builder::finish() {
  for (const auto& [loop, condition] : broken_loops_) rewrite_as_while(*loop, condition);
  for (Op* op : all_ops(*kernel_.body)) {
    for (Value*& operand : op->operands) {
      while (replaced_.contains(operand)) operand = replaced_.at(operand);
    }
  }
  for (const auto& [loop, condition] : broken_loops_) loop->erase();
  if (is_temporal()) settle_futures(kernel_);
  remove_unobservable_code(kernel_);
  return std::move(kernel_);
}

void Builder::fail(ErrorKind kind, std::string message, std::string help) const {
  throw Error(kind, open_.back().location, std::move(message), std::move(help));
}

void Builder::type_error(std::string message, std::string help) const {
  fail(ErrorKind::Type, std::move(message), std::move(help));
}

void Builder::check_shape(const Shape& shape) const {
  if (std::ssize(shape) > kMaxTileRank) {
    fail(ErrorKind::UnsupportedFeature,
         fmt::format("a tile of rank {} is past the limit of {}", shape.size(), kMaxTileRank));
  }
  std::int64_t size = 1;
  for (const std::int64_t extent : shape) {
    if (extent < 1) type_error(fmt::format("the extents of a tile must be positive, but the shape is {}", show(shape)));
    if (extent > kMaxTileSize / size) {
      fail(ErrorKind::UnsupportedFeature,
           fmt::format("a tile of shape {} is past the limit of {} elements", show(shape), kMaxTileSize),
           "loop over smaller tiles");
    }
    size *= extent;
  }
}

void Builder::count_op() {
  if (++ops_ <= kMaxOps) return;
  fail(ErrorKind::UnsupportedFeature, fmt::format("the kernel is past the limit of {} operations", kMaxOps),
       "a loop over range() is compiled once, while static_iter and every call make copies");
}

Op& Builder::op(Opcode opcode, Values operands, const Types& results, Attributes attributes) {
  count_op();
  for (const Type& type : results) check_shape(type.shape);
  for (const Value* operand : operands) {
    if (!sees(operand)) type_error("this value was computed in a branch or a loop that has ended");
  }
  if ((info(opcode).levels & kTile) == 0) kernel_.level = kTemporal;
  Op& made = open_.back().op(opcode, std::move(operands), results, std::move(attributes));
  refuse_unawaited_operands(made);
  return made;
}

Value* Builder::value(Opcode opcode, Values operands, const Type& type, Attributes attributes) {
  return op(opcode, std::move(operands), {type}, std::move(attributes)).result();
}

void Builder::require_within(const Operand& x, const Operand& least, const Operand& most, std::string_view what,
                             std::string_view help) {
  const int counted = std::exchange(ops_, 0);
  const Values operands{typed(x), typed(least), typed(most)};
  Op& rule = op(Opcode::Require, operands, {}, {{"name", std::string(what)}, {"message", std::string(help)}});
  ops_ = counted;
  Ints known;
  for (const Value* operand : operands) {
    if (const Op* constant = operand->made_by(Opcode::Constant)) known.push_back(constant->attributes.integer("value"));
  }
  if (known.size() < operands.size()) return;
  std::optional<Error> breach = breach_of(rule, known[0], known[1], known[2]);
  if (!breach) return rule.erase();
  if (nesting() == 0) throw std::move(*breach);
}

Value* Builder::constant(const Operand& number, DType dtype) {
  const std::int64_t bits =
      is_float(dtype) ? std::bit_cast<std::int64_t>(to_real(number, dtype)) : to_integer(number, dtype);
  Value*& pooled = constants_[{dtype, bits}];
  if (pooled == nullptr) {
    count_op();
    Inserter top = Inserter::at_start(*kernel_.body, location());
    pooled = is_float(dtype) ? top.real(dtype, std::bit_cast<double>(bits)) : top.constant(dtype, bits);
  }
  return pooled;
}

Value* Builder::typed(const Operand& x) { return is_loose(x) ? constant(x, dtype_of(x)) : std::get<Value*>(x); }

Value* Builder::zeros(const Type& type) {
  Value* zero = constant(0, type.dtype);
  return type.is_scalar() ? zero : value(Opcode::Broadcast, {zero}, type);
}

Value* Builder::zeros_before(Op& next, const Type& type) {
  count_op();
  Inserter at = Inserter::before(next);
  if (type.kind != Kind::Pointer) return at.broadcast(constant(0, type.dtype), type.shape);
  // There is no null pointer, but a pointer that exists comes from a parameter, or from a list.
  for (Value* parameter : kernel_.body->arguments.all()) {
    if (parameter->type == type) return parameter;
  }
  return at.value(Opcode::ToPointer, {constant(0, DType::I64)}, type, {{"alias", std::int64_t{-1}}});
}

Region& Builder::add_region(Op& op) {
  Region& region = op.add_region();
  Inserter::at_end(region, op.location).op(Opcode::Yield);
  return region;
}

Op& Builder::branch(Value* condition) {
  Op& branch = op(Opcode::If, {condition});
  add_region(branch);
  add_region(branch);
  return branch;
}

void Builder::set_unroll(Attributes& attributes, std::optional<std::int64_t> factor) const {
  if (!factor) return;
  if (*factor < 1 || *factor > kMaxUnroll) {
    fail(ErrorKind::Value, fmt::format("unroll must be from 1 to {}, not {}", kMaxUnroll, *factor));
  }
  attributes.set("unroll", *factor);
}

Op& Builder::for_loop(const Operand& start, const Operand& stop, const Operand& step,
                      std::optional<std::int64_t> unroll) {
  Values bounds;
  for (const Operand& bound : {start, stop, step}) {
    bounds.push_back(as_integer_scalar(*this, bound, DType::I32, "an argument of range()"));
  }
  constexpr std::string_view kHelp = "count upward, and compute the descending index from the counter";
  if (const std::int64_t known = integer_of(step).value_or(1); known <= 0) {
    type_error(fmt::format("the step of range() must be positive, not {}", known), std::string(kHelp));
  }
  require_within(step, 1, range_of(DType::I32).most, "the step of range()", kHelp);
  Op& loop = op(Opcode::For, bounds);
  set_unroll(loop.attributes, unroll);
  add_region(loop).add_argument(Type::scalar(DType::I32));
  return loop;
}

Op& Builder::while_loop(Value* condition) {
  Op& loop = op(Opcode::While, {condition});
  add_region(loop).yield().operands.push_back(condition);
  return loop;
}

void Builder::enter(Region& region) {
  if (nesting() == kMaxNesting) {
    fail(ErrorKind::UnsupportedFeature,
         fmt::format("run-time branches and loops are nested past the limit of {}", kMaxNesting),
         "each elif, and the code after each early exit, is one level deeper; a recursion must end on a constant");
  }
  if (region.ops.empty()) Inserter::at_end(region, location()).op(Opcode::Yield);
  Inserter inside = Inserter::before(region.yield());
  inside.location = location();
  open_.push_back(std::move(inside));
}

void Builder::leave() { open_.pop_back(); }

bool Builder::sees(const Value* value) const {
  const Region* scope = value->scope();
  return std::any_of(open_.begin(), open_.end(), [&](const Inserter& open) { return &open.region() == scope; });
}

Value* Builder::merge(Op& branch, Value* if_true, Value* if_false) {
  const Type type = (if_true == nullptr || (if_false != nullptr && is_future(if_false)) ? if_false : if_true)->type;
  for (const int side : {0, 1}) {
    Op& yield = branch.regions[side]->yield();
    Value* given = side == 0 ? if_true : if_false;
    yield.operands.push_back(given != nullptr ? given : zeros_before(yield, type));
  }
  count_op();
  return branch.add_result(type);
}

Value* Builder::carry(Op& loop, Value* initial) {
  count_op();
  const Loop parts(loop);
  const int number = parts.add_carried(initial, initial);
  return parts.next(number) = parts.argument(number);
}

Value* Builder::carry_on(Value* argument, Value* next) {
  const Loop loop(*argument->region->parent);
  const int number = argument->index - loop.first_argument();
  if (next == argument || next == loop.initial(number)) {
    replaced_[argument] = loop.initial(number);
    return nullptr;
  }
  loop.next(number) = next;
  if (is_future(next)) loop.op.results[number]->type = next->type;
  return loop.op.results[number];
}

Value* Builder::last(Op& loop, Value* inner) {
  count_op();
  return loop.results[Loop(loop).add_carried(zeros_before(loop, inner->type), inner)];
}

void Builder::repeat_if(Op& loop, Value* condition) {
  if (loop.is(Opcode::While)) {
    loop.body().yield().operands[0] = condition;
  } else {
    broken_loops_.emplace_back(&loop, condition);
  }
}

// The body moves to the new loop as it is: the counter, its first argument, becomes the first carried value.
void Builder::rewrite_as_while(Op& loop, Value* condition) {
  Value* start = loop.operands[0];
  Value* stop = loop.operands[1];
  Value* counter = loop.body().arguments[0];

  Op& yield = loop.body().yield();
  Inserter end = Inserter::before(yield);
  Value* next = end.add(counter, loop.operands[2]);
  Value* in_range = end.apply(Opcode::Lt, {next, stop});
  if (integer_of(loop.operands[2]) != 1) {
    in_range = end.apply(Opcode::And, {in_range, end.apply(Opcode::Lt, {counter, next})});  // it has not wrapped
  }
  yield.operands.insert(yield.operands.begin(), {end.apply(Opcode::And, {condition, in_range}), next});

  Inserter at = Inserter::before(loop);
  Op& replacement = at.op(Opcode::While, {at.apply(Opcode::Lt, {start, stop}), start}, {start->type}, loop.attributes);
  for (Value* result : loop.results.all()) {
    replacement.operands.push_back(Loop(loop).initial(result->index));
    replaced_[result] = replacement.add_result(result->type, result->name);
  }
  replacement.regions = std::exchange(loop.regions, {});
  replacement.body().parent = &replacement;
}

}  // namespace hocket
