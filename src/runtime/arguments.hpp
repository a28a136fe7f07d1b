// The arguments of one launch: the words that the kernel receives, and the facts that it is specialized on.
//
// Facts are coarse on purpose. They hold what changes the code (dtypes, unit strides, signs, alignment, overlap) and
// never an exact size, so that one compiled kernel serves all the shapes of a workload. Launches with equal facts have
// equal keys.
//
// A bad argument throws std::invalid_argument or std::overflow_error, with the parameter's name.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "ir/dimension.hpp"
#include "ir/type.hpp"
#include "runtime/key.hpp"
#include "runtime/overlaps.h"

namespace hocket {

// A device is a GPU's ordinal, or one of these.
inline constexpr int kHost = -1;
inline constexpr int kAnyDevice = -2;
inline constexpr int kAnyGpu = -3;  // managed memory

inline constexpr int kLargestAlignment = 16;  // in bytes, of those that a kernel is specialized on

using Stream = std::uintptr_t;

// A handle of 0 and CU_STREAM_LEGACY are one stream.
constexpr bool is_default_stream(Stream stream) { return stream <= 1; }

struct Array {
  struct Axis {
    std::int64_t extent = 0;
    std::int64_t stride = 0;  // in elements. For e2m1, both count bytes, of two elements each
  };

  std::uint64_t address = 0;
  DType dtype = DType::F32;
  std::vector<Axis> axes;
  int device = kHost;
  bool writable = true;
  std::optional<Stream> producer;  // the stream on which its library works with it

  // The bytes from its lowest element to the end of its highest. With a negative stride, they start before `address`.
  using Bounds = hk_bytes;

  [[nodiscard]] bool empty() const;
  [[nodiscard]] Bounds bounds() const;
  [[nodiscard]] hk_view view() const;
};

// What a parameter's annotation asks of its arrays. Negative axes count from the end.
struct ArrayOptions {
  DType index_dtype = DType::I32;
  Ints static_extents;
  Ints static_strides;
  Ints varying_extents;
  Ints varying_strides;
};

// One array or a list of them, with the facts that hold of all.
struct ArrayArgument {
  struct Axis {
    Dimension extent;
    Dimension stride;
  };

  std::string_view name;
  std::vector<Array> arrays;
  bool is_list = false;
  DType index_dtype = DType::I32;
  std::vector<Axis> axes;
  int alignment = 0;             // of the addresses, in bytes
  int alias = 0;                 // arguments of different classes do not overlap
  int alias_with_gaps = 0;       // the same, if each has the gaps between its elements too
  std::size_t parameter = 0;     // the index of its pointer among the words
  std::size_t first_record = 0;  // of a list, among the records

  // Where the record of one of a list's arrays starts: its address, its extents and its strides.
  [[nodiscard]] std::size_t record(std::size_t item) const { return first_record + (item * (1 + (2 * axes.size()))); }
};

// What is known of an integer scalar.
constexpr std::int64_t scalar_divisor(std::int64_t value) { return value % 16 == 0 ? 16 : 1; }

// Add the arguments in the order of the IR's parameters, and then call `finish`. Names must outlive this object.
// Anything else can be made part of the key: a constant, or the structure that the arguments came in.
class Arguments : public Key {
 public:
  Arguments();

  void add_integer(DType dtype, std::int64_t value);  // or a bool
  void add_float(float value);
  void add_array(std::string_view name, Array array, const ArrayOptions& options);
  void add_list(std::string_view name, std::vector<Array> arrays, const ArrayOptions& options);

  // For kernels that take bare words. The array says only what memory the pointer may reach.
  void add_word(DType dtype, std::uint64_t bits, const Dimension& known);
  void add_pointer(std::string_view name, Array memory);

  void finish();

  // Gives one of the arrays another address, at which it has the same facts.
  void move_array(std::size_t argument, std::size_t item, std::uint64_t address);

  // Points each list at its part of `records`, which the kernel will find at this address.
  void place_records(std::uint64_t address);

  [[nodiscard]] int device() const { return device_; }  // kAnyDevice if no array says, and never kAnyGpu
  [[nodiscard]] std::span<const ArrayArgument> arrays() const { return arrays_; }
  [[nodiscard]] std::span<const std::uint64_t> words() const { return words_; }
  [[nodiscard]] std::span<const std::uint64_t> records() const { return records_; }
  [[nodiscard]] std::span<const Stream> producers() const { return producers_; }  // of the arrays, each once

  // The first of those that is not the default stream, since it may be being captured. Else the default stream.
  [[nodiscard]] Stream stream_of_producers() const;

 private:
  ArrayArgument& add_arrays(std::string_view name, std::vector<Array> arrays, const ArrayOptions& options);
  void add_dimension(const Dimension& dimension);
  void agree_on_device(std::string_view name, int device);

  std::vector<ArrayArgument> arrays_;
  std::vector<std::uint64_t> words_;
  std::vector<std::uint64_t> records_;
  std::vector<Stream> producers_;
  int device_ = kAnyDevice;
  std::string_view first_on_device_;
};

}  // namespace hocket
