#include "ir/builder/nibble_arrays.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "ir/builder/typing.hpp"
#include "ir/nibbles.hpp"

namespace hocket::language {
namespace {

constexpr std::string_view kWholeBytes = "two elements share a byte, along the array's axis of stride 1";

// As far as the way in which it was made shows.
bool is_even(const Value* x) {
  if (const std::optional<std::int64_t> number = constant_integer(x)) return *number % 2 == 0;
  if (x->op == nullptr) {
    const Op* loop = x->region->parent;
    return loop != nullptr && loop->is(Opcode::For) && x->index == 0 && is_even(loop->operands[0]) &&
           is_even(loop->operands[2]);
  }
  const Op& op = *x->op;
  switch (op.opcode) {
    case Opcode::Mul: return is_even(op.operands[1]) || is_even(op.operands[0]);
    case Opcode::Add:
    case Opcode::Sub:
    case Opcode::Min:
    case Opcode::Max: return std::ranges::all_of(op.operands, is_even);
    case Opcode::Cast: return is_integer(op.operands[0]->dtype()) && is_even(op.operands[0]);
    case Opcode::Assume: return op.attributes.integer("divisible_by") % 2 == 0;
    default: return false;
  }
}

Value* half_of(Builder& b, Value* x, std::string_view what) {
  if (!is_even(x))
    b.require_within(binary(b, Opcode::And, x, 1), 0, 0, fmt::format("the lowest bit of {}", what), kWholeBytes);
  if (const std::optional<std::int64_t> number = integer_of(x)) return b.constant(*number / 2, x->dtype());
  const Op* scaling = x->made_by(Opcode::Mul);
  const std::int64_t factor = scaling != nullptr ? integer_of(scaling->operands[1]).value_or(1) : 1;
  if (factor % 2 != 0) return binary(b, Opcode::FloorDiv, x, 2);
  return factor == 2 ? scaling->operands[0] : binary(b, Opcode::Mul, scaling->operands[0], factor / 2);
}

Value* twice(Builder& b, Value* x) {
  const std::optional<std::int64_t> number = integer_of(x);
  return number ? b.constant(2 * *number, x->dtype()) : binary(b, Opcode::Mul, x, 2);
}

// The last axis of stride 1, or -1.
int axis_of_pairs(const Array& array) {
  int axis = array.rank() - 1;
  while (axis >= 0 && integer_of(array.strides[axis]) != 1) --axis;
  return axis;
}

Value* pointer_to_bytes(const Builder& b, const Array& array) {
  if (const Op* pointer = array.base->made_by(Opcode::ToPointer)) return pointer->operands[0]->op->operands[0];
  b.type_error("a branch or a loop cannot choose among arrays of 4-bit elements",
               "choose among their as_bytes(), and call unpack_from_bytes on the tile");
}

// The axis of the tile along which it covers pairs of elements, or -1.
int tile_axis_of_pairs(const Selection& tile) {
  const int along = axis_of_pairs(tile.array);
  const int axis = along < 0 ? -1 : static_cast<int>(tile.axes[along]);
  const bool is_box = std::ranges::all_of(tile.indices, [](const Value* x) { return x->type.is_scalar(); });
  return axis >= 0 && is_box && tile.mask == nullptr && tile.shape[axis] % 2 == 0 ? axis : -1;
}

bool is_known_to_cover_bytes(const Selection& tile) {
  if (tile_axis_of_pairs(tile) < 0) return false;
  const Array& array = tile.array;
  const int along = axis_of_pairs(array);
  return is_even(tile.indices[along]) && is_even(array.origins[along]) && is_even(array.extents[along]) &&
         std::ranges::count_if(array.strides, is_even) == array.rank() - 1;
}

Selection in_bytes(Builder& b, Selection tile) {
  const int along = axis_of_pairs(tile.array);
  tile.shape[tile.axes[along]] /= 2;
  tile.indices[along] = half_of(b, tile.indices[along], "the start of a tile of 4-bit elements");
  tile.array = as_bytes(b, tile.array);
  return tile;
}

// Applies a function of 1-D tiles along one axis, whose extent it may change.
Value* apply_along(Builder& b, Value* tile, int axis, const std::function<Value*(Value*)>& function) {
  Value* turned = swap_axes(b, tile, axis, -1);
  Shape shape = turned->shape();
  shape.back() = -1;
  return swap_axes(b, reshape(b, function(reshape(b, turned, {-1})), shape), axis, -1);
}

// Each element by itself, from the byte that it lies in.
Value* gather_nibbles(Builder& b, const Selection& from, const std::optional<Operand>& padding, AccessOptions options) {
  const Array& array = from.array;
  Value* offsets = full(b, from.shape, 0, DType::I64);
  Value* live = from.mask != nullptr ? from.mask : b.typed(true);
  for (int k = 0; k < array.rank(); ++k) {
    Value* index = convert(b, from.indices[k], DType::I64);
    if (const std::int64_t axis = from.axes[k]; axis >= 0) {
      Shape line(from.shape.size(), 1);
      line[axis] = from.shape[axis];
      index = binary(b, Opcode::Add, index, reshaped(b, arange(b, line[axis], DType::I64), line));
    }
    if (options.check_bounds) {
      live = binary(b, Opcode::And, live, binary(b, Opcode::Le, 0, index));
      live = binary(b, Opcode::And, live, binary(b, Opcode::Lt, index, array.extents[k]));
    }
    index = binary(b, Opcode::Add, index, array.origins[k]);
    offsets = binary(b, Opcode::Add, offsets, binary(b, Opcode::Mul, index, array.strides[k]));
  }
  options.check_bounds = false;
  const Array memory{.base = pointer_to_bytes(b, array)};
  Value* bytes = load(b, select_offsets(b, memory, binary(b, Opcode::Shr, offsets, 1), live), 0, options);
  Value* shifts = convert(b, binary(b, Opcode::Mul, binary(b, Opcode::And, offsets, 1), 4), DType::U16);
  Value* codes = binary(b, Opcode::And, binary(b, Opcode::Shr, convert(b, bytes, DType::U16), shifts), 15);
  Value* bits = binary(b, Opcode::And, binary(b, Opcode::Mul, codes, kNibbleSpreader), kNibbleFields);
  Value* elements = convert(b, binary(b, Opcode::Mul, bitcast(b, bits, DType::BF16), kNibbleScale), DType::E2M1);
  return where(b, live, elements, convert_implicitly(b, padding.value_or(0), DType::E2M1, "the padding"));
}

}  // namespace

Array as_nibbles(Builder& b, Array bytes, std::int64_t alias) {
  const int along = axis_of_pairs(bytes);
  for (int axis = 0; axis < bytes.rank(); ++axis) {
    Value*& doubled = (axis == along ? bytes.extents : bytes.strides)[axis];
    doubled = twice(b, doubled);
  }
  Value* address = b.value(Opcode::ToAddress, {bytes.base}, Type::scalar(DType::I64));
  bytes.base = b.value(Opcode::ToPointer, {address}, Type::of(Kind::Pointer, DType::E2M1), {{"alias", alias}});
  return bytes;
}

Array as_bytes(Builder& b, Array array) {
  if (!holds_nibbles(array))
    b.type_error(fmt::format("as_bytes takes an array of 4-bit elements, not of {}", public_name(array.base->dtype())));
  const int along = axis_of_pairs(array);
  if (along < 0) b.type_error("this view of 4-bit elements has no axis of stride 1", std::string(kWholeBytes));
  for (int axis = 0; axis < array.rank(); ++axis) {
    if (axis != along) array.strides[axis] = half_of(b, array.strides[axis], "a stride of 4-bit elements");
  }
  array.origins[along] = half_of(b, array.origins[along], "the start of a slice of 4-bit elements");
  array.extents[along] = half_of(b, array.extents[along], "the length of a slice of 4-bit elements");
  array.base = pointer_to_bytes(b, array);
  return array;
}

Value* load_nibbles(Builder& b, const Selection& from, const std::optional<Operand>& padding,
                    const AccessOptions& options) {
  const bool pads_with_zeros = !padding || is_zero(convert_implicitly(b, *padding, DType::E2M1, "the padding"));
  if (!pads_with_zeros || !is_known_to_cover_bytes(from)) return gather_nibbles(b, from, padding, options);
  Value* bytes = load(b, in_bytes(b, from), padding ? std::optional<Operand>(0) : std::nullopt, options);
  return apply_along(b, bytes, tile_axis_of_pairs(from),
                     [&](Value* flat) { return unpack_from_bytes(b, flat, DType::E2M1); });
}

void store_nibbles(Builder& b, const Selection& to, Value* tile, const AccessOptions& options) {
  const int axis = tile_axis_of_pairs(to);
  if (axis < 0) {
    b.type_error("a store of 4-bit elements must be of a tile that fills whole bytes",
                 fmt::format("{}; to scatter such pairs, use pack_to_bytes and the array's as_bytes()", kWholeBytes));
  }
  store(b, in_bytes(b, to), apply_along(b, tile, axis, [&](Value* flat) { return pack_to_bytes(b, flat); }), options);
}

}  // namespace hocket::language
