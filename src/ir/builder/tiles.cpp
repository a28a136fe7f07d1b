#include <fmt/format.h>

#include <algorithm>

#include "ir/builder/operations.hpp"
#include "ir/builder/typing.hpp"
#include "ir/nibbles.hpp"

namespace hocket::language {
namespace {

Value* scalar_as(Builder& b, const Operand& x, DType dtype, std::string_view what) {
  if (!shape_of(x).empty()) b.type_error(fmt::format("{} must be a scalar, not {}", what, describe(x)));
  return astype(b, x, dtype);
}

std::int64_t bits_of(const Value* constant) {
  const Attributes& attributes = constant->op->attributes;
  if (!is_float(constant->dtype())) return attributes.integer("value");
  return static_cast<std::int64_t>(encode(float_format(constant->dtype()), attributes.real("value")));
}

// A scalar stands for a part with one element.
Shape part_shape(const Builder& b, const Value* x, const Shape& given) {
  b.check_shape(given);
  const Shape shape = given.empty() ? Shape(x->shape().size(), 1) : given;
  if (!std::ranges::equal(shape, x->shape(), std::less_equal{}))
    b.type_error(fmt::format("a tile of shape {} has no parts of shape {}", show(x->shape()), show(given)));
  return shape;
}

Values part_index(Builder& b, const Operands& index, const Shape& whole, const Shape& part) {
  if (index.size() != whole.size()) {
    b.type_error(fmt::format("the index has length {}, but the tile has rank {}", index.size(), whole.size()));
  }
  Values checked;
  for (std::size_t axis = 0; axis < index.size(); ++axis) {
    require_integer_scalar(b, index[axis], "an index");
    constexpr std::string_view kHelp = "the index counts parts, not elements";
    const std::int64_t parts = whole[axis] / part[axis];
    if (const std::int64_t known = integer_of(index[axis]).value_or(0); known < 0 || known >= parts) {
      b.type_error(fmt::format("index {} is out of range along axis {}, which has {} parts", known, axis, parts),
                   std::string(kHelp));
    }
    b.require_within(index[axis], 0, parts - 1, fmt::format("the index along axis {}", axis), kHelp);
    checked.push_back(convert(b, index[axis], DType::I32));
  }
  return checked;
}

// The ops take parts that divide the tile. Along an axis where they do not, they get a slice in which they do.
struct Span {
  int axis;
  std::int64_t start;
  std::int64_t stop;
};

// The first such slice, if one is needed. The index then counts from its start.
std::optional<Span> divisible_span(Builder& b, const Shape& whole, const Shape& part, Values& index) {
  for (int axis = 0; axis < std::ssize(whole); ++axis) {
    if (whole[axis] % part[axis] == 0) continue;
    const std::optional<std::int64_t> known = integer_of(index[axis]);
    if (!known) return Span{axis, 0, whole[axis] / part[axis] * part[axis]};
    index[axis] = b.constant(0, DType::I32);
    return Span{axis, *known * part[axis], (*known + 1) * part[axis]};
  }
  return std::nullopt;
}

Value* replace_part(Builder& b, Value* x, Values index, Value* part) {
  if (const std::optional<Span> span = divisible_span(b, x->shape(), part->shape(), index)) {
    const auto [axis, start, stop] = *span;
    Value* made = replace_part(b, slice_tile(b, x, axis, start, stop), index, part);
    if (start > 0) made = cat(b, slice_tile(b, x, axis, 0, start), made, axis);
    return cat(b, made, slice_tile(b, x, axis, stop, x->shape()[axis]), axis);
  }
  index.insert(index.begin(), {x, part});
  return part->type == x->type ? part : b.value(Opcode::Insert, index, x->type);
}

// Cuts each unsigned integer of a 1-D tile into `count` fields of `bits` bits, the lowest first. The fields keep the
// bits above their own.
Value* split_bits(Builder& b, Value* words, int count, int bits) {
  Value* shifts = arange(b, count, words->dtype(), 0, bits);
  return reshape(b, binary(b, Opcode::Shr, expand_dims(b, words, 1), shifts), {-1});
}

Value* join_bits(Builder& b, Value* fields, int count, int bits) {
  Value* shifts = arange(b, count, fields->dtype(), 0, bits);
  return reduce_with(b, Opcode::Or, binary(b, Opcode::Shl, reshape(b, fields, {-1, count}), shifts), Ints{1}, false);
}

Value* field(Builder& b, Value* x, Opcode shift, int count, int mask) {
  return binary(b, Opcode::And, binary(b, shift, x, count), mask);
}

Value* to_nibbles(Builder& b, Value* x) {
  Value* bits = bitcast(b, binary(b, Opcode::Mul, convert(b, x, DType::BF16), 1 / kNibbleScale), DType::U16);
  Value* nibbles = binary(b, Opcode::Or, field(b, bits, Opcode::Shr, 12, 8), field(b, bits, Opcode::Shr, 6, 7));
  return convert(b, nibbles, DType::U8);
}

}  // namespace

Value* full(Builder& b, const Shape& shape, const Operand& fill, DType dtype) {
  const bool is_single = !is_loose(fill) && product(shape_of(fill)) == 1;
  const Operand scalar = is_single ? reshaped(b, b.typed(fill), {}) : fill;
  return stretch(b, scalar_as(b, scalar, dtype, "the fill value"), shape);
}

Value* arange(Builder& b, std::int64_t size, DType dtype, const Operand& start, const Operand& step) {
  if (dtype == DType::Bool) b.type_error("arange does not make bools");
  Value* x = astype(b, b.value(Opcode::Iota, {}, Type::tile(DType::I32, {size})), dtype);
  if (integer_of(step) != 1) x = binary(b, Opcode::Mul, x, scalar_as(b, step, dtype, "step"));
  if (integer_of(start) != 0) x = binary(b, Opcode::Add, x, scalar_as(b, start, dtype, "start"));
  return x;
}

// A table of the constants, with each of the other elements selected into its place.
Value* from_elements(Builder& b, const Operands& elements, const Shape& shape, DType dtype) {
  b.check_shape(shape);
  Values scalars;
  Ints table;
  for (const Operand& element : elements) {
    scalars.push_back(scalar_as(b, element, dtype, "an element"));
    table.push_back(number_of(scalars.back()) ? bits_of(scalars.back()) : 0);
  }
  if (scalars.size() == 1) return stretch(b, scalars[0], shape);
  const std::int64_t size = std::ssize(scalars);
  Value* tile = b.value(Opcode::Table, {}, Type::tile(dtype, {size}), {{"values", std::move(table)}});
  Value* places = arange(b, size, DType::I32);
  for (std::int64_t place = 0; place < size; ++place) {
    if (!number_of(scalars[place])) tile = where(b, binary(b, Opcode::Eq, places, place), scalars[place], tile);
  }
  return reshape(b, tile, shape);
}

Value* reshape(Builder& b, Value* x, Shape shape) {
  const Shape given = shape;
  if (std::count(shape.begin(), shape.end(), -1) > 1) {
    b.type_error(fmt::format("only one extent can be -1, but the shape is {}", show(given)));
  }
  const auto open = std::find(shape.begin(), shape.end(), -1);
  if (open != shape.end()) *open = 1;
  b.check_shape(shape);
  if (open != shape.end()) *open = x->type.size() / product(shape);
  if (product(shape) != x->type.size()) {
    b.type_error(
        fmt::format("cannot reshape {}, which has {} elements, to {}", show(x->shape()), x->type.size(), show(given)));
  }
  return reshaped(b, x, shape);
}

Value* expand_dims(Builder& b, Value* x, std::int64_t axis) {
  Shape shape = x->shape();
  shape.insert(shape.begin() + checked_axis(b, axis, x->type.rank() + 1), 1);
  return reshaped(b, x, shape);
}

Value* broadcast_to(Builder& b, Value* x, const Shape& shape) { return stretch(b, x, shape); }

Value* permute(Builder& b, Value* x, const Ints& axes) {
  const Ints order = checked_permutation(b, axes, x->type.rank());
  if (std::is_sorted(order.begin(), order.end())) return x;
  Shape shape;
  for (const std::int64_t axis : order) shape.push_back(x->shape()[axis]);
  return b.value(Opcode::Permute, {x}, x->type.with(shape), {{"axes", order}});
}

Value* swap_axes(Builder& b, Value* x, std::int64_t first, std::int64_t second) {
  const int rank = x->type.rank();
  Ints axes = all_axes(rank);
  std::swap(axes[checked_axis(b, first, rank)], axes[checked_axis(b, second, rank)]);
  return permute(b, x, axes);
}

Value* cat(Builder& b, Value* x, Value* y, std::int64_t axis) {
  const int along = checked_axis(b, axis, x->type.rank());
  Type type = x->type;
  if (y->type.rank() == type.rank()) type.shape[along] = y->shape()[along];
  if (type != y->type) {
    b.type_error(fmt::format("cat joins tiles of one dtype that differ only along axis {}, not {} and {}", along,
                             describe(x), describe(y)));
  }
  type.shape[along] += x->shape()[along];
  return b.value(Opcode::Cat, {x, y}, type, {{"axis", std::int64_t{along}}});
}

Value* slice_tile(Builder& b, Value* x, std::int64_t axis, std::int64_t start, std::int64_t stop) {
  const int along = checked_axis(b, axis, x->type.rank());
  Type type = x->type;
  if (start < 0 || start >= stop || stop > type.shape[along]) {
    b.type_error(fmt::format("the slice {}:{} of axis {}, which has extent {}, is empty or out of range", start, stop,
                             along, type.shape[along]));
  }
  type.shape[along] = stop - start;
  return type == x->type ? x : b.value(Opcode::Slice, {x}, type, {{"axis", std::int64_t{along}}, {"start", start}});
}

Value* extract(Builder& b, Value* x, const Operands& index, const Shape& shape) {
  const Shape part = part_shape(b, x, shape);
  Values operands = part_index(b, index, x->shape(), part);
  while (const std::optional<Span> span = divisible_span(b, x->shape(), part, operands))
    x = slice_tile(b, x, span->axis, span->start, span->stop);
  operands.insert(operands.begin(), x);
  return reshaped(b, part == x->shape() ? x : b.value(Opcode::Extract, operands, x->type.with(part)), shape);
}

Value* insert(Builder& b, Value* x, const Operands& index, Value* part) {
  if (part->dtype() != x->dtype()) {
    b.type_error(fmt::format("cannot insert {} into {}", describe(part), describe(x)), "convert it with astype");
  }
  part = reshaped(b, part, part_shape(b, x, part->shape()));
  return replace_part(b, x, part_index(b, index, x->shape(), part->shape()), part);
}

Value* pack_to_bytes(Builder& b, Value* x) {
  if (x->dtype() == DType::Bool)
    b.type_error("pack_to_bytes does not take bools", "convert them with astype(ct.uint8)");
  const int bits = bit_width(x->dtype());
  x = reshape(b, x, {-1});
  if (bits == 4) {
    if (x->type.size() % 2 != 0) b.type_error(fmt::format("{} does not fill whole bytes", describe(x)));
    return join_bits(b, to_nibbles(b, x), 2, 4);
  }
  Value* words = bitcast(b, x, unsigned_of_width(bits));
  return bits == 8 ? words : convert(b, split_bits(b, words, bits / 8, 8), DType::U8);
}

Value* unpack_from_bytes(Builder& b, Value* bytes, DType dtype) {
  if (bytes->dtype() != DType::U8 || bytes->type.rank() != 1) {
    b.type_error(fmt::format("unpack_from_bytes takes a 1-D tile of uint8, not {}", describe(bytes)));
  }
  if (dtype == DType::Bool) b.type_error("unpack_from_bytes does not make bools", "use astype");
  const int bits = bit_width(dtype);
  if (bits == 4) return b.value(Opcode::Unpack, {bytes}, Type::tile(dtype, {2 * bytes->type.size()}));
  if (bytes->type.size() % (bits / 8) != 0) {
    b.type_error(fmt::format("{} bytes are not a whole number of {}", bytes->type.size(), public_name(dtype)));
  }
  return bitcast(b, bits == 8 ? bytes : join_bits(b, convert(b, bytes, unsigned_of_width(bits)), bits / 8, 8), dtype);
}

}  // namespace hocket::language
