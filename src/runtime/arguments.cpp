#include "runtime/arguments.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <numeric>
#include <stdexcept>
#include <utility>

#include "runtime/aliases.hpp"
#include "runtime/device.hpp"

namespace hocket {
namespace {

enum Tag : std::uint8_t { kScalarTag, kArrayTag, kListTag, kPointerTag };

[[noreturn]] void refuse(std::string_view name, std::string_view problem) {
  throw std::invalid_argument(fmt::format("argument `{}` {}", name, problem));
}

std::string device_name(int device) {
  return device == kHost     ? "the host"
         : device == kAnyGpu ? "the GPUs, in managed memory"
                             : fmt::format("GPU {}", device);
}

int rank_of(const ArrayArgument& argument) { return static_cast<int>(argument.axes.size()); }

int resolve_axis(const ArrayArgument& argument, std::int64_t axis) {
  const int rank = rank_of(argument);
  if (axis < -rank || axis >= rank)
    refuse(argument.name, fmt::format("has rank {}, but its annotation names axis {}", rank, axis));
  return static_cast<int>(axis < 0 ? axis + rank : axis);
}

// Makes constants of the extents or strides that the annotation lists.
void fix_axes(ArrayArgument& argument, const Ints& axes, std::int64_t Array::Axis::* number,
              Dimension ArrayArgument::Axis::* fact) {
  for (const std::int64_t listed : axes) {
    const int axis = resolve_axis(argument, listed);
    const std::int64_t value = argument.arrays.front().axes[axis].*number;
    for (const Array& array : argument.arrays) {
      if (array.axes[axis].*number != value)
        refuse(argument.name, fmt::format("has arrays that differ along the static axis {}", listed));
    }
    (argument.axes[axis].*fact).constant = value;
  }
}

// The two elements of a byte are neighbours along the last axis of stride 1, even if it has only that byte.
void fix_axis_of_pairs(ArrayArgument& argument) {
  const std::vector<Array::Axis>& axes = argument.arrays.front().axes;
  int axis = rank_of(argument) - 1;
  while (axis >= 0 && axes[axis].stride != 1) --axis;
  if (axis < 0) refuse(argument.name, "has 4-bit elements, but no axis of stride 1 to pair them along; pass a copy");
  argument.axes[axis].stride.constant = 1;
}

bool stride_matters(const Array& array, int axis) { return array.axes[axis].extent > 1 && !array.empty(); }

// The stride of an axis of extent 1 is never multiplied by anything but 0, and frameworks leave all sorts of numbers
// there. Taken at its word it would split the cache, and could cost a kernel its tensor maps, which need one unit axis
// and multiples of 16 bytes along the others. So such a stride becomes 0; or 1, if the array has no other unit axis.
void settle_strides(ArrayArgument& argument, const Ints& varying) {
  bool has_unit = false;
  int spare = -1;
  for (int axis = 0; axis < rank_of(argument); ++axis) {
    std::optional<std::int64_t>& constant = argument.axes[axis].stride.constant;
    const auto is_this = [&](std::int64_t listed) { return resolve_axis(argument, listed) == axis; };
    if (!constant && std::ranges::none_of(varying, is_this)) {
      bool matters = false;
      bool unit = true;
      for (Array& array : argument.arrays) {
        if (stride_matters(array, axis)) {
          matters = true;
          unit = unit && array.axes[axis].stride == 1;
        } else {
          array.axes[axis].stride = 0;
        }
      }
      if (matters && unit) constant = 1;
      if (!matters) spare = axis;
    }
    has_unit = has_unit || constant == 1;
  }
  if (!has_unit && spare >= 0) argument.axes[spare].stride.constant = 1;
  for (Array& array : argument.arrays) {
    for (int axis = 0; axis < rank_of(argument); ++axis) {
      array.axes[axis].stride = argument.axes[axis].stride.constant.value_or(array.axes[axis].stride);
    }
  }
}

void check_array(const ArrayArgument& argument, const Array& array) {
  if (array.address % byte_width(array.dtype) != 0)
    refuse(argument.name, "is not aligned to its elements; pass a copy");
  if (array.address == 0 && !array.empty()) refuse(argument.name, "has no memory behind it");
  for (const auto [extent, stride] : array.axes) {
    if (extent < 0) refuse(argument.name, "has a negative extent");
    const std::int64_t in_each = array.dtype == DType::E2M1 ? 2 : 1;
    for (const std::int64_t number : {in_each * extent, in_each * stride}) {
      if (argument.index_dtype != DType::I32 || std::in_range<std::int32_t>(number)) continue;
      throw std::overflow_error(fmt::format(
          "argument `{}` has an extent or stride of {}, which does not fit int32; annotate it as ct.IndexedWithInt64",
          argument.name, number));
    }
  }
}

// The first of 16 elements, 16 bytes and 4 bytes that divides some numbers, given their bitwise or.
std::int64_t divisor_of(std::uint64_t bits, int element_bytes) {
  const int shift = std::countr_zero(static_cast<unsigned>(element_bytes));
  for (const unsigned divisor : {16U, 16U >> shift, 4U >> shift}) {
    if (divisor > 1 && (bits & (divisor - 1)) == 0) return divisor;
  }
  return 1;
}

void find_divisors_and_signs(ArrayArgument& argument) {
  const int element_bytes = byte_width(argument.arrays.front().dtype);
  std::uint64_t addresses = 0;
  for (const Array& array : argument.arrays) addresses |= array.address;
  // With no memory at all there is nothing to make a tensor map of. One array says so by an extent of 0.
  if (argument.arrays.size() > 1 && std::ranges::all_of(argument.arrays, &Array::empty)) addresses = 1;
  argument.alignment =
      addresses % kLargestAlignment == 0 ? kLargestAlignment : std::max(addresses % 4 == 0 ? 4 : 1, element_bytes);
  for (int axis = 0; axis < rank_of(argument); ++axis) {
    std::uint64_t extents = 0;
    std::uint64_t strides = 0;
    for (const Array& array : argument.arrays) {
      extents |= array.axes[axis].extent;
      strides |= array.axes[axis].stride;
    }
    auto& [extent, stride] = argument.axes[axis];
    if (extents == 0) extent.constant = 0;
    extent.divisible_by = divisor_of(extents, element_bytes);
    stride.divisible_by = divisor_of(strides, element_bytes);
    stride.nonnegative = static_cast<std::int64_t>(strides) >= 0;
  }
}

}  // namespace

bool Array::empty() const {
  return std::any_of(axes.begin(), axes.end(), [](const Axis& axis) { return axis.extent == 0; });
}

hk_view Array::view() const {
  const Axis* first = axes.data();
  return {.address = address,
          .element = static_cast<std::uint64_t>(byte_width(dtype)),
          .rank = static_cast<int>(axes.size()),
          .step = sizeof(Axis) / sizeof(std::int64_t),
          .shape = axes.empty() ? nullptr : &first->extent,
          .strides = axes.empty() ? nullptr : &first->stride};
}

Array::Bounds Array::bounds() const { return hk_bounds(view()); }

// Room for a usual kernel, so that a launch does not pay for growth.
Arguments::Arguments() {
  arrays_.reserve(8);
  words_.reserve(32);
}

void Arguments::add_integer(DType dtype, std::int64_t value) {
  words_.push_back(value);
  add_to_key(kScalarTag | static_cast<int>(dtype) << 8 | (dtype == DType::Bool ? 1 : scalar_divisor(value)) << 16);
}

void Arguments::add_float(float value) {
  words_.push_back(std::bit_cast<std::uint32_t>(value));
  add_to_key(kScalarTag | static_cast<int>(DType::F32) << 8);
}

void Arguments::add_array(std::string_view name, Array array, const ArrayOptions& options) {
  std::vector<Array> arrays;
  arrays.push_back(std::move(array));
  add_to_key(kArrayTag);
  const ArrayArgument& argument = add_arrays(name, std::move(arrays), options);
  const Array& only = argument.arrays.front();
  words_.push_back(only.address);
  for (int axis = 0; axis < rank_of(argument); ++axis) {
    if (!argument.axes[axis].extent.constant) words_.push_back(only.axes[axis].extent);
  }
  for (int axis = 0; axis < rank_of(argument); ++axis) {
    if (!argument.axes[axis].stride.constant) words_.push_back(only.axes[axis].stride);
  }
}

void Arguments::add_list(std::string_view name, std::vector<Array> arrays, const ArrayOptions& options) {
  if (arrays.empty()) refuse(name, "is an empty list, whose dtype and rank are unknown");
  if (arrays.front().dtype == DType::E2M1) refuse(name, "is a list of arrays of 4-bit elements; view them as uint8");
  for (const Array& array : arrays) {
    const Array& first = arrays.front();
    if (array.dtype != first.dtype || array.axes.size() != first.axes.size()) {
      refuse(name, fmt::format("mixes {} arrays of rank {} with {} arrays of rank {}", public_name(first.dtype),
                               first.axes.size(), public_name(array.dtype), array.axes.size()));
    }
  }
  add_to_key(kListTag);
  ArrayArgument& argument = add_arrays(name, std::move(arrays), options);
  argument.is_list = true;
  argument.first_record = records_.size();
  for (const Array& array : argument.arrays) {
    records_.push_back(array.address);
    for (const Array::Axis& axis : array.axes) records_.push_back(axis.extent);
    for (const Array::Axis& axis : array.axes) records_.push_back(axis.stride);
  }
  words_.push_back(0);
  words_.push_back(argument.arrays.size());
}

void Arguments::add_word(DType dtype, std::uint64_t bits, const Dimension& known) {
  words_.push_back(bits);
  add_to_key(kScalarTag | static_cast<int>(dtype) << 8 | known.divisible_by << 16 |
             std::int64_t{known.nonnegative} << 24);
}

void Arguments::add_pointer(std::string_view name, Array memory) {
  ArrayArgument& argument =
      arrays_.emplace_back(ArrayArgument{.name = name, .index_dtype = DType::I64, .parameter = words_.size()});
  const Array& array = argument.arrays.emplace_back(std::move(memory));
  check_array(argument, array);
  agree_on_device(name, array.device);
  find_divisors_and_signs(argument);
  words_.push_back(array.address);
  add_to_key(kPointerTag | argument.alignment << 8);
}

ArrayArgument& Arguments::add_arrays(std::string_view name, std::vector<Array> arrays, const ArrayOptions& options) {
  ArrayArgument& argument = arrays_.emplace_back(ArrayArgument{
      .name = name, .arrays = std::move(arrays), .index_dtype = options.index_dtype, .parameter = words_.size()});
  argument.axes.resize(argument.arrays.front().axes.size());
  fix_axes(argument, options.static_extents, &Array::Axis::extent, &ArrayArgument::Axis::extent);
  fix_axes(argument, options.static_strides, &Array::Axis::stride, &ArrayArgument::Axis::stride);
  if (argument.arrays.front().dtype == DType::E2M1) fix_axis_of_pairs(argument);
  settle_strides(argument, options.varying_strides);
  for (const Array& array : argument.arrays) {
    check_array(argument, array);
    agree_on_device(name, array.device);
    if (array.producer && std::ranges::find(producers_, *array.producer) == producers_.end())
      producers_.push_back(*array.producer);
  }
  find_divisors_and_signs(argument);
  for (const std::int64_t axis : options.varying_extents)
    argument.axes[resolve_axis(argument, axis)].extent.divisible_by = 1;
  for (const std::int64_t axis : options.varying_strides)
    argument.axes[resolve_axis(argument, axis)].stride.divisible_by = 1;

  add_to_key(static_cast<int>(argument.arrays.front().dtype) | static_cast<int>(argument.index_dtype) << 8 |
             argument.alignment << 16 | std::int64_t{rank_of(argument)} << 24);
  for (const auto& [extent, stride] : argument.axes) {
    add_dimension(extent);
    add_dimension(stride);
  }
  return argument;
}

void Arguments::add_dimension(const Dimension& dimension) {
  add_to_key(dimension.constant ? 0 : dimension.nonnegative ? dimension.divisible_by : -dimension.divisible_by);
  if (dimension.constant) add_to_key(*dimension.constant);
}

void Arguments::agree_on_device(std::string_view name, int device) {
  if (device == kAnyDevice || device == device_ || (device == kAnyGpu && device_ >= 0)) return;
  if (device_ != kAnyDevice && !(device_ == kAnyGpu && device >= 0)) {
    refuse(name, fmt::format("is on {}, but `{}` is on {}; all arrays of a launch must be in one place",
                             device_name(device), first_on_device_, device_name(device_)));
  }
  device_ = device;
  first_on_device_ = name;
}

Stream Arguments::stream_of_producers() const {
  const auto found = std::ranges::find_if_not(producers_, is_default_stream);
  return found == producers_.end() ? 0 : *found;
}

void Arguments::finish() {
  if (device_ == kAnyGpu) device_ = current_gpu();
  find_alias_classes(arrays_);
  for (const ArrayArgument& argument : arrays_)
    add_to_key(argument.alias | std::int64_t{argument.alias_with_gaps} << 32);
}

void Arguments::move_array(std::size_t argument, std::size_t item, std::uint64_t address) {
  ArrayArgument& moved = arrays_[argument];
  moved.arrays[item].address = address;
  (moved.is_list ? records_[moved.record(item)] : words_[moved.parameter]) = address;
}

void Arguments::place_records(std::uint64_t address) {
  for (const ArrayArgument& argument : arrays_) {
    if (argument.is_list) words_[argument.parameter] = address + argument.first_record * sizeof(std::uint64_t);
  }
}

}  // namespace hocket
