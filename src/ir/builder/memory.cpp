#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "ir/builder/nibble_arrays.hpp"
#include "ir/builder/operations.hpp"
#include "ir/builder/typing.hpp"

namespace hocket::language {
namespace {

void require_length(const Builder& b, std::size_t length, const Array& array, std::string_view what) {
  if (length == array.extents.size()) return;
  b.type_error(fmt::format("{} has length {}, but the array has rank {}", what, length, array.rank()));
}

// An integer scalar as the dtype of the array's own extents.
Value* as_index(Builder& b, const Array& array, const Operand& x, std::string_view what) {
  return as_integer_scalar(b, x, array.extents[0]->dtype(), what);
}

// Indices of any integer dtype, as i32 or i64. Whatever was out of range stays so.
Value* as_indices(Builder& b, const Operand& x) {
  const DType dtype = dtype_of(x);
  if (!is_integer(dtype)) b.type_error(fmt::format("indices must be integers, not {}", describe(x)));
  return convert(b, x, bit_width(dtype) < 32 || dtype == DType::I32 ? DType::I32 : DType::I64);
}

Value* plus(Builder& b, Value* x, Value* y) {
  if (integer_of(x) == 0) return y;
  return binary(b, Opcode::Add, x, y);
}

Value* times(Builder& b, Value* index, std::int64_t step) {
  if (step == 1 || integer_of(index) == 0) return index;
  const auto [least, most] = range_of(index->dtype());
  b.require_within(index, least / step, most / step, "the index of this tile",
                   "the element at which it starts must fit the array's index dtype; see IndexedWithInt64");
  return binary(b, Opcode::Mul, index, step);
}

// A tile with no axes has steps of one element.
Ints checked_steps(const Builder& b, const Array& array, const Ints& steps) {
  if (steps.empty()) return Ints(array.extents.size(), 1);
  require_length(b, steps.size(), array, "the shape");
  if (*std::min_element(steps.begin(), steps.end()) < 1) {
    b.type_error(fmt::format("the steps between tiles must be positive, not {}", show(steps)));
  }
  return steps;
}

Values operands_of(Builder& b, const Selection& selection) {
  const Array& array = selection.array;
  Values parts{array.base};
  for (const Values* group : {&array.origins, &array.extents, &array.strides}) {
    parts.insert(parts.end(), group->begin(), group->end());
  }
  Values operands{b.value(Opcode::View, parts, Type::of(Kind::View, array.base->dtype()))};
  operands.insert(operands.end(), selection.indices.begin(), selection.indices.end());
  operands.push_back(selection.mask != nullptr ? selection.mask : b.typed(true));
  return operands;
}

void check_ordering(const Builder& b, Opcode opcode, const AccessOptions& options) {
  const std::string& order = options.order;
  const bool is_weak = order == "weak";
  if (opcode == Opcode::Load && (order == "release" || order == "acq_rel")) {
    b.type_error("the memory order of a load must be WEAK, RELAXED or ACQUIRE");
  }
  if (opcode == Opcode::Store && (order == "acquire" || order == "acq_rel")) {
    b.type_error("the memory order of a store must be WEAK, RELAXED or RELEASE");
  }
  if (opcode == Opcode::Atomic && is_weak) b.type_error("the memory order of an atomic cannot be WEAK", "use RELAXED");
  if (is_weak && options.scope != "none") b.type_error("a WEAK access has no memory scope", "pass a memory_order too");
  if (!is_weak && options.scope == "none") {
    b.type_error("an ordered access needs a memory scope", "pass memory_scope=MemoryScope.BLOCK, DEVICE or SYS");
  }
}

Attributes attributes_of(const Builder& b, Opcode opcode, const Selection& selection, const AccessOptions& options) {
  check_ordering(b, opcode, options);
  Attributes attributes{{"axes", selection.axes}};
  attributes.set_flag("in_bounds", !options.check_bounds);
  attributes.set_flag("no_tma", !options.allow_tma);
  if (options.order != "weak") {
    attributes.set("order", options.order);
    attributes.set("scope", options.scope);
  }
  if (const std::optional<std::int64_t> latency = options.latency) {
    if (*latency < 1 || *latency > 10) {
      b.fail(ErrorKind::Value, fmt::format("latency must be from 1 to 10, not {}", *latency));
    }
    attributes.set("latency", *latency);
  }
  if (options.eviction != "normal") attributes.set("eviction", options.eviction);
  b.set_unroll(attributes, options.unroll);
  return attributes;
}

Value* to_write(Builder& b, const Selection& selection, const Operand& value, std::string_view what) {
  return stretch(b, convert_implicitly(b, value, selection.array.base->dtype(), what), selection.shape, what);
}

bool atomic_takes(const std::string& op, DType dtype) {
  if (is_integer(dtype)) return bit_width(dtype) >= 32;
  if (!is_float(dtype) || is_restricted(dtype)) return false;
  return op == "add" || op == "min" || op == "max" || (bit_width(dtype) >= 32 && (op == "xchg" || op == "cas"));
}

}  // namespace

Array slice(Builder& b, Array array, std::int64_t axis, const Operand& start, const Operand& stop) {
  const int along = checked_axis(b, axis, array.rank());
  Value* first = as_index(b, array, start, "the start of a slice");
  Value* end = as_index(b, array, stop, "the stop of a slice");
  const std::optional<std::int64_t> known_first = integer_of(first);
  const std::optional<std::int64_t> known_end = integer_of(end);
  if (known_first.value_or(0) < 0 || (known_end && *known_end < known_first.value_or(0))) {
    b.type_error("the bounds of a slice must have 0 <= start <= stop");
  }
  constexpr std::string_view kHelp =
      "a slice needs 0 <= start <= stop <= extent; clamp its bounds with min() and max()";
  b.require_within(end, 0, array.extents[along], "the stop of a slice", kHelp);
  b.require_within(first, 0, end, "the start of a slice", kHelp);
  array.origins[along] = plus(b, array.origins[along], first);
  array.extents[along] = known_first && known_end ? b.constant(*known_end - *known_first, end->dtype())
                                                  : binary(b, Opcode::Sub, end, first);
  return array;
}

Value* num_tiles(Builder& b, const Array& array, std::int64_t axis, const Ints& steps, const Ints& order) {
  const int along = checked_axis(b, axis, array.rank());
  const std::int64_t step = checked_steps(b, array, steps)[along];
  Value* extent = array.extents[checked_permutation(b, order, array.rank())[along]];
  if (const std::optional<std::int64_t> known = integer_of(extent)) {
    return b.constant(*known / step + (*known % step != 0 ? 1 : 0), extent->dtype());
  }
  return step == 1 ? extent : binary(b, Opcode::CeilDiv, extent, step);
}

Selection select_tile(Builder& b, const Array& array, const Operands& index, const Shape& shape, const Ints& steps,
                      const Ints& order) {
  require_length(b, index.size(), array, "the index");
  if (!shape.empty() && shape.size() != index.size()) {
    b.type_error(fmt::format("the tile has shape {}, but the array has rank {}", show(shape), array.rank()),
                 "give the tile one axis for each axis of the array; an extent may be 1");
  }
  b.check_shape(shape);
  const Ints strides = checked_steps(b, array, steps);
  const Ints walked = checked_permutation(b, order, array.rank());
  Selection selection{array, shape, Values(index.size()), Ints(index.size(), -1)};
  for (int axis = 0; axis < array.rank(); ++axis) {
    selection.indices[walked[axis]] = times(b, as_index(b, array, index[axis], "an index"), strides[axis]);
    if (!shape.empty()) selection.axes[walked[axis]] = axis;
  }
  return selection;
}

Selection select_elements(Builder& b, const Array& array, const Operands& indices, const std::optional<Operand>& mask) {
  require_length(b, indices.size(), array, "the tuple of indices");
  Selection selection{array, {}, {}, Ints(indices.size(), -1)};
  for (const Operand& index : indices) selection.shape = common_shape(b, selection.shape, shape_of(index));
  for (const Operand& index : indices) selection.indices.push_back(conform(b, as_indices(b, index), selection.shape));
  if (mask) {
    if (dtype_of(*mask) != DType::Bool) b.type_error(fmt::format("the mask must be of bools, not {}", describe(*mask)));
    selection.mask = conform(b, b.typed(*mask), selection.shape, "the mask");
  }
  return selection;
}

Selection select_slices(Builder& b, const Array& array, const Operands& indices,
                        const std::vector<std::optional<std::int64_t>>& lengths) {
  require_length(b, indices.size(), array, "the tuple of indices");
  const auto picked = std::find(lengths.begin(), lengths.end(), std::nullopt) - lengths.begin();
  if (std::count(lengths.begin(), lengths.end(), std::nullopt) != 1 || shape_of(indices[picked]).size() != 1) {
    b.type_error("exactly one index must be a 1-D tile of integers, and each of the others a Slice");
  }
  const std::int64_t count = shape_of(indices[picked])[0];
  Selection selection{array, {}, {}, all_axes(array.rank())};
  for (const std::optional<std::int64_t>& length : lengths) selection.shape.push_back(length.value_or(count));
  Shape alone(indices.size(), 1);
  alone[picked] = count;
  selection.axes[picked] = -1;
  for (int axis = 0; axis < array.rank(); ++axis) {
    selection.indices.push_back(axis == picked
                                    ? stretch(b, reshaped(b, as_indices(b, indices[axis]), alone), selection.shape)
                                    : as_index(b, array, indices[axis], "the start of a Slice"));
  }
  return selection;
}

Selection select_offsets(Builder& b, const Array& array, const Operand& offsets, const std::optional<Operand>& mask) {
  Value* zero = b.constant(0, DType::I64);
  Value* from_base = as_indices(b, offsets);
  for (int axis = 0; axis < array.rank(); ++axis) {
    if (integer_of(array.origins[axis]) == 0) continue;
    Value* origin = convert(b, array.origins[axis], DType::I64);
    from_base = binary(b, Opcode::Add, from_base, binary(b, Opcode::Mul, origin, array.strides[axis]));
  }
  const Array flat{
      array.base, {zero}, {b.typed(std::numeric_limits<std::int64_t>::max())}, {b.constant(1, DType::I64)}};
  return select_elements(b, flat, {from_base}, mask);
}

Value* load(Builder& b, const Selection& from, const std::optional<Operand>& padding, const AccessOptions& options) {
  if (holds_nibbles(from.array)) return load_nibbles(b, from, padding, options);
  const DType dtype = from.array.base->dtype();
  Attributes attributes = attributes_of(b, Opcode::Load, from, options);
  attributes.set_flag("undetermined", !padding);
  Value* fill = conform(b, convert_implicitly(b, padding.value_or(0), dtype, "the padding"), from.shape, "the padding");
  Values operands = operands_of(b, from);
  operands.push_back(fill);
  return b.value(Opcode::Load, operands, Type::tile(dtype, from.shape), std::move(attributes));
}

std::optional<Operand> padding_of(const Builder& b, const std::string& mode, DType dtype) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  if (mode == "undetermined") return std::nullopt;
  if (mode == "zero") return 0;
  if (!is_float(dtype)) {
    b.type_error(fmt::format("this padding mode is for floats, not {}", public_name(dtype)),
                 "use PaddingMode.ZERO, or gather with a padding_value");
  }
  if (mode == "neg_zero") {
    if (std::signbit(decode(float_format(dtype), encode(float_format(dtype), -0.0)))) return -0.0;
    b.fail(ErrorKind::Value, fmt::format("{} has no negative zero", public_name(dtype)), "use PaddingMode.ZERO");
  }
  if (mode == "nan") return std::numeric_limits<double>::quiet_NaN();
  return mode == "pos_inf" ? kInfinity : -kInfinity;
}

void store(Builder& b, const Selection& to, const Operand& value, const AccessOptions& options) {
  Value* stored = to_write(b, to, value, "the stored value");
  if (holds_nibbles(to.array)) return store_nibbles(b, to, stored, options);
  Values operands = operands_of(b, to);
  operands.push_back(stored);
  b.op(Opcode::Store, operands, {}, attributes_of(b, Opcode::Store, to, options));
}

Value* atomic(Builder& b, const std::string& op, const Selection& at, const Operands& values,
              const AccessOptions& options) {
  const DType dtype = at.array.base->dtype();
  if (!atomic_takes(op, dtype) && !(options.may_swap_halves && op == "cas" && bit_width(dtype) == 16)) {
    b.type_error(fmt::format("there is no atomic {} on {}", op, public_name(dtype)),
                 "atomics take 32- and 64-bit integers; all but the bitwise ones also float32 and float64; "
                 "add, min and max also float16 and bfloat16");
  }
  Values operands = operands_of(b, at);
  for (const Operand& value : values) {
    if ((op == "and" || op == "or" || op == "xor") && !is_loose(value) && dtype_of(value) != dtype) {
      b.type_error(fmt::format("the update of an atomic {} must have the array's dtype, {}, but it is {}", op,
                               public_name(dtype), describe(value)));
    }
    operands.push_back(to_write(b, at, value, "the update"));
  }
  Attributes attributes = attributes_of(b, Opcode::Atomic, at, options);
  attributes.set("op", op);
  return b.value(Opcode::Atomic, operands, Type::tile(dtype, at.shape), std::move(attributes));
}

}  // namespace hocket::language
