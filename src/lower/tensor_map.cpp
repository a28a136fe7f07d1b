#include "lower/tensor_map.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <bit>

#include "analysis/index.hpp"
#include "target/tensor_memory.hpp"

namespace hocket {
namespace {

constexpr std::size_t kMostMapAxes = 5;
constexpr std::size_t kShiftAxes = 2;
constexpr int kShiftBits = 30;  // of each
constexpr std::int64_t kShiftExtent = std::int64_t{1} << kShiftBits;

// Which word `x` is of the record of the view's array. It is -1 unless that array is from a list, and x from its
// record.
std::int64_t own_word(const KernelContext& kernel, const ViewParts& view, const Value* x) {
  const std::optional<RecordWord> address = record_word(kernel.source, view.base());
  const std::optional<RecordWord> word = record_word(kernel.source, x);
  return address && word && word->has_record_of(*address) ? word->number : -1;
}

Affine polynomial_of(Value* x) {
  return Indices([](const Value*) { return false; }).of(x).value();
}

// The host makes a map of constants and parameters, and that of an array in a list of constants and its record.
bool is_known_at_launch(const KernelContext& kernel, const ViewParts& view, Value* x) {
  if (constant_integer(x)) return true;
  if (!kernel.source.is_parameter(view.base())) return own_word(kernel, view, x) >= 0;
  if (kernel.source.is_parameter(x)) return true;
  const Affine sum = polynomial_of(x);
  return sum.is_of_parameters(kernel.source) && (!sum.may_wrap || x->dtype() == DType::I64);
}

bool may_be_negative(const KernelContext& kernel, Value* stride) {
  return !kernel.facts.nonnegative(stride) && !polynomial_of(stride).has_no_signs(kernel.facts);
}

// Whether the map can clip the axis as it is. An extent that is computed could be 0, which no map takes.
bool has_plain_extent(const KernelContext& kernel, const Access& access, int k) {
  Value* extent = access.view.extent(k);
  while (extent->made_by(Opcode::Cast) != nullptr && extent->op->operands[0]->dtype() == DType::I32)
    extent = extent->op->operands[0];
  const bool is_computed =
      extent->op != nullptr && !constant_integer(extent) && own_word(kernel, access.view, extent) < 0;
  const auto fits = [&](const Value* x) { return kernel.facts.of(x).range().fits(DType::I32); };
  return !is_computed && is_known_at_launch(kernel, access.view, extent) && kernel.facts.nonnegative(extent) &&
         fits(extent) && fits(access.index(k));
}

}  // namespace

bool may_straddle_start(const KernelContext& kernel, const Access& access, int k, const Shape& box) {
  const std::int64_t side = access.tile_axis(k) < 0 ? 1 : box[access.tile_axis(k)];
  return !kernel.facts.nonnegative(access.index(k)) && kernel.facts.divisor(access.index(k)) % side != 0;
}

MapAxes::MapAxes(const KernelContext& kernel, const Access& access, int contiguous) {
  std::vector<int> order(access.rank());
  for (int k = 0; k < access.rank(); ++k) order[k] = access.rank() - 1 - k;
  std::ranges::stable_sort(order, std::greater{},
                           [&](int k) { return std::pair(k == contiguous, access.tile_axis(k)); });
  for (const int k : order) {
    Value* stride = access.view.stride(k);
    const bool is_plain = has_plain_extent(kernel, access, k);
    const bool is_walked = access.tile_axis(k) >= 0;
    const bool suits = is_plain && is_known_at_launch(kernel, access.view, stride) && !may_be_negative(kernel, stride);
    (is_walked || suits ? mapped : unmapped).push_back(k);
    if (is_walked && !is_plain) windows.push_back(k);
    is_shifted |= !suits || !is_zero(access.view.origin(k));
  }
  is_shifted |= mapped.size() > kMostMapAxes;
  while (is_shifted && mapped.size() + kShiftAxes > kMostMapAxes && access.tile_axis(mapped.back()) < 0) {
    unmapped.push_back(mapped.back());
    mapped.pop_back();
  }
}

std::string obstacle_to_tensor_map(const KernelContext& kernel, const Access& access, const Contiguity& found) {
  const ViewParts& view = access.view;
  if (!kernel.source.is_parameter(view.base()) && own_word(kernel, view, view.base()) < 0)
    return "which array it is, is known only on the device";
  for (int k = 0; k < view.rank(); ++k) {
    if (constant_integer(view.extent(k)) == 0) return "the array is empty";
    if (!access.index(k)->type.is_scalar()) return "its indices are tiles";
    if (access.tile_axis(k) < 0) continue;
    if (!is_known_at_launch(kernel, view, view.stride(k))) return "its strides are known only on the device";
    if (may_be_negative(kernel, view.stride(k))) return "a stride may be negative";
  }
  if (found.axis < 0) return "no axis of the tile has stride 1";
  const int element = byte_width(access.tile().dtype);
  if (access.tile().shape[found.axis] * element % 16 != 0) return "the tile's rows are not a multiple of 16 bytes";
  if (found.widest * element < 16) return "the array's address or strides are not multiples of 16 bytes";
  if (found.aligned * element < 16) return "the tile may not start at a multiple of 16 bytes";

  const MapAxes axes(kernel, access, found.view_axis);
  if (axes.is_shifted && axes.mapped.size() + kShiftAxes > kMostMapAxes)
    return fmt::format("the tile has over {} long axes, and the host does not know its bounds",
                       kMostMapAxes - kShiftAxes);
  for (const int k : axes.windows) {
    if (access.op.attributes.has("in_bounds")) break;
    if (k == found.view_axis && found.bounded * element < 16)
      return "its rows end where only the device knows, which may not be at a multiple of 16 bytes";
    if (may_straddle_start(kernel, access, k, access.tile().shape)) return "the tile may start before the slice does";
  }
  return {};
}

std::string obstacle_to_padding(const KernelContext& kernel, const Access& access, const Contiguity& found) {
  const MapAxes axes(kernel, access, found.view_axis);
  if (axes.is_shifted || !kernel.source.is_parameter(access.view.base()))
    return "it pads 4-bit floats only where the host knows the view";
  if (kernel.facts.of(access.view.extent(found.view_axis)).min > kLongestPaddedRow)
    return "its rows are too long to pad";
  const auto divisor = [&](const Value* x) { return kernel.facts.divisor(x); };
  const auto is_aligned = [&](int k) {
    return divisor(k == found.view_axis ? access.view.base() : access.view.stride(k)) >= kPaddedAlignment;
  };
  if (!std::ranges::all_of(axes.mapped, is_aligned))
    return fmt::format("it pads 4-bit floats only if the address and the strides are known multiples of {} bytes",
                       kPaddedAlignment);
  if (std::min(divisor(access.view.extent(found.view_axis)), divisor(access.index(found.view_axis))) < kPaddedBoxRow)
    return fmt::format("it pads 4-bit floats only if rows end, and tiles start, at known multiples of {} bytes",
                       kPaddedBoxRow);
  return {};
}

Boxes::Boxes(RoleContext& role, const Op& op, const SharedLayout& shared, const Shape& box, int joined_axis)
    : role_(role),
      access_(op),
      box_(box),
      joined_axis_(joined_axis),
      axes_(role.kernel, access_, contiguity_of(access_, role.kernel.facts).view_axis) {
  KernelContext& kernel = role.kernel;
  const ViewParts& view = access_.view;
  Values operands;
  Ints words;
  Ints sides;
  const auto add_part = [&](Value* x) {
    operands.push_back(declare(x));
    words.push_back(own_word(kernel, view, x));
  };
  const auto add_number = [&](std::int64_t number) {
    operands.push_back(kernel.declarations.constant(DType::I64, number));
    words.push_back(-1);
  };
  add_part(view.base());
  for (const int k : axes_.mapped) {
    std::ranges::count(axes_.windows, k) > 0 ? add_number(window(k)) : add_part(view.extent(k));
    add_part(view.stride(k));
    sides.push_back(side(k));
  }
  for (std::size_t digit = 0; axes_.is_shifted && digit < kShiftAxes; ++digit) {
    add_number(kShiftExtent);
    add_number(std::int64_t{16 / byte_width(view.base()->dtype())} << (digit * kShiftBits));
    sides.push_back(1);
  }
  if (op.attributes.has("unroll"))
    kernel.remarks.fell_back(op.location, "the hint unroll is ignored: TMA copies with no loop");
  map_ = kernel.declarations.value(Opcode::TensorMap, operands, Type::of(Kind::TensorMap),
                                   {{"box", sides}, {"swizzle", shared.mask == 0 ? 0 : shared.width()}});
  map_->op->attributes.set_flag("numeric", op.is(Opcode::Atomic));
  map_->op->attributes.set_flag("tf32", access_.rounds());
  map_->op->attributes.set_flag("padded", shared.spreads());
  map_->op->attributes.set_flag("shifted", axes_.is_shifted);
  const std::optional<RecordWord> listed = record_word(kernel.source, view.base());
  const Value* parameter = listed ? listed->list : view.base();
  map_->name = std::string(kernel.source.promises[parameter->index].text("array")) + "_map";
  if (!listed) return;
  map_->op->attributes.set("list", std::int64_t{parameter->index});
  map_->op->attributes.set("words", words);
  acquire_item(*listed);
}

std::optional<std::int64_t> Boxes::axis_of_map(int axis) const {
  const auto k = std::ranges::find_if(axes_.mapped, [&](int each) { return access_.tile_axis(each) == axis; });
  if (k == axes_.mapped.end()) return {};
  return k - axes_.mapped.begin();
}

Values Boxes::coordinates(const std::function<Value*(int axis)>& origin) {
  Thread& thread = role_.thread;
  Value* shift = thread.constant(DType::I64, 0);
  for (int k = 0; k < access_.rank(); ++k)
    shift = thread.add(shift, thread.mul(wide(access_.view.origin(k)), wide(access_.view.stride(k))));
  Values coordinates;
  for (const int k : axes_.mapped) {
    const bool is_window = std::ranges::count(axes_.windows, k) > 0;
    const bool is_wide = access_.index(k)->dtype() == DType::I64 || access_.view.extent(k)->dtype() == DType::I64;
    const DType dtype = is_window && is_wide ? DType::I64 : DType::I32;
    Value* index = thread.cast(role_.get(access_.index(k)), dtype);
    if (access_.tile_axis(k) >= 0) index = thread.add(index, thread.cast(origin(access_.tile_axis(k)), dtype));
    coordinates.push_back(is_window ? place_in_window(k, index, shift) : index);
  }
  if (map_->op->attributes.has("padded")) coordinates[0] = in_half_bytes(coordinates[0]);
  if (axes_.is_shifted) add_shift(coordinates, shift);
  if (item_ != nullptr) pick_item(coordinates);
  return coordinates;
}

// What stands for a part of the view at the top of the kernel. A word of a record leaves only its type.
Value* Boxes::declare(Value* x) {
  Inserter& top = role_.kernel.declarations;
  if (x->op == nullptr) return role_.get(x);
  if (x->type.kind == Kind::Pointer)
    return top.value(Opcode::ToPointer, {top.constant(DType::I64, 0)}, x->type, x->op->attributes);
  if (constant_integer(x) || own_word(role_.kernel, access_.view, x) >= 0)
    return top.constant(x->dtype(), constant_integer(x).value_or(0));
  Affine sum = polynomial_of(x);
  for (Monomial& term : sum.terms) term.factors = role_.get(term.factors, {});
  return sum.emit(top, DType::I64);
}

// A map in global memory takes a fence before a block uses it. That goes early in the region where the array is taken
// from its list: outside the loops over its tiles, and before the products whose results it stores. An index that
// breaks the list's rule still picks one of its maps.
void Boxes::acquire_item(const RecordWord& address) {
  const Op& taken = *role_.get(access_.view.base())->op;
  auto place = taken.position;
  const auto must_precede = [&](const Op& op) {
    return &op == role_.get(address.length)->op || &op == role_.get(address.item)->op ||
           op.is(Opcode::AwaitPreviousGrid);
  };
  while (place != taken.parent->ops.begin() && !must_precede(*std::prev(place))) --place;
  Inserter at = Inserter::before(*place);
  at.location = taken.location;
  Value* last = at.apply(Opcode::Sub, at.cast(role_.get(address.length), DType::U32), 1);
  item_ = at.cast(at.apply(Opcode::Min, {at.cast(role_.get(address.item), DType::U32), last}), DType::I32);
  at.op(Opcode::Fence, {map_, item_}, {}, {{"of", std::string("tensor_map")}});
}

std::int64_t Boxes::window(int k) const {
  return side(k) * (joined_axis_ >= 0 && access_.tile_axis(k) == joined_axis_ ? kWarpsPerGroup : 1);
}

Value* Boxes::wide(const Value* x) { return role_.thread.cast(role_.get(x), DType::I64); }

// A box that starts outside the view gets no rows.
Value* Boxes::place_in_window(int k, Value* index, Value*& shift) {
  Thread& thread = role_.thread;
  Value* skipped = thread.constant(index->dtype(), 0);
  if (!access_.op.attributes.has("in_bounds")) {
    const DType bits = index->dtype() == DType::I64 ? DType::U64 : DType::U32;
    Value* extent = thread.cast(role_.get(access_.view.extent(k)), index->dtype());
    index =
        thread.cast(thread.apply(Opcode::Min, {thread.cast(index, bits), thread.cast(extent, bits)}), index->dtype());
    Value* rows = thread.apply(Opcode::Min, thread.apply(Opcode::Sub, {extent, index}), window(k));
    skipped = thread.apply(Opcode::Sub, {thread.constant(index->dtype(), window(k)), rows});
  }
  Value* first = thread.cast(thread.apply(Opcode::Sub, {index, skipped}), DType::I64);
  shift = thread.add(shift, thread.mul(first, wide(access_.view.stride(k))));
  return thread.cast(skipped, DType::I32);
}

// An index outside an axis that the map lacks takes the box outside the first axis of the shift.
void Boxes::add_shift(Values& coordinates, Value* shift) {
  Thread& thread = role_.thread;
  Value* inside = thread.boolean(true);
  for (const int k : axes_.unmapped) {
    Value* index = wide(access_.index(k));
    shift = thread.add(shift, thread.mul(index, wide(access_.view.stride(k))));
    if (access_.op.attributes.has("in_bounds")) continue;
    Value* extent = thread.cast(wide(access_.view.extent(k)), DType::U64);
    inside = thread.both(inside, thread.apply(Opcode::Lt, {thread.cast(index, DType::U64), extent}));
  }
  const int unit_bits = std::countr_zero(16U / byte_width(access_.view.base()->dtype()));
  const auto digit = [&](int bits) {
    return thread.apply(Opcode::And, thread.cast(thread.apply(Opcode::Shr, shift, bits), DType::I32), kShiftExtent - 1);
  };
  coordinates.push_back(thread.apply(Opcode::Select, {inside, digit(unit_bits), thread.i32(kShiftExtent)}));
  coordinates.push_back(digit(unit_bits + kShiftBits));
}

// A box that starts outside the longest row must not wrap around into it.
Value* Boxes::in_half_bytes(Value* index) {
  Thread& thread = role_.thread;
  Value* bytes = thread.apply(Opcode::Min, thread.cast(index, DType::U32), kLongestPaddedRow);
  return thread.cast(thread.apply(Opcode::Mul, bytes, 2), DType::I32);
}

// The map of an empty array has one element, so its boxes are moved away.
void Boxes::pick_item(Values& coordinates) {
  Thread& thread = role_.thread;
  Value* is_empty = thread.boolean(false);
  for (int k = 0; k < access_.rank(); ++k)
    is_empty = thread.apply(Opcode::Or, {is_empty, thread.apply(Opcode::Lt, role_.get(access_.view.extent(k)), 1)});
  coordinates[0] = thread.apply(Opcode::Select, {is_empty, thread.i32(kShiftExtent), coordinates[0]});
  coordinates.push_back(item_);
}

}  // namespace hocket
