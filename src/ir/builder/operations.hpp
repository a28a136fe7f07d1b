// The operations of the language, as docs/language.md describes them. Each checks its operands and adds its ops.
//
// Options are spelled as the language's enumerators are, in lower case: "rz", "neg_inf", "acq_rel", "device".
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "ir/builder/builder.hpp"

namespace hocket::language {

// ---- Elementwise (elementwise.cpp) ----------------------------------------------------------------------------------

struct MathOptions {
  std::string rounding;  // empty for the operation's default
  bool flush_to_zero = false;
  bool propagate_nan = false;
};

Value* unary(Builder& b, Opcode opcode, const Operand& x, const MathOptions& options = {});
Value* binary(Builder& b, Opcode opcode, const Operand& x, const Operand& y, const MathOptions& options = {});
Value* fma(Builder& b, const Operand& x, const Operand& y, const Operand& z, const MathOptions& options = {});
DType operand_dtype(const Builder& b, Opcode opcode, const Operand& x, const Operand& y);  // in which `binary` works
Attributes math_attributes(const Builder& b, Opcode opcode, DType dtype, const MathOptions& options);
Value* where(Builder& b, const Operand& condition, const Operand& x, const Operand& y);
Value* is_nan(Builder& b, const Operand& x);
Value* derivative(Builder& b, Value* y, Value* x);  // where y is computed from x by elementwise ops
Value* sigmoid(Builder& b, const Operand& x, const MathOptions& options = {});
Value* astype(Builder& b, const Operand& x, DType dtype, const std::string& rounding = {});
Value* bitcast(Builder& b, const Operand& x, DType dtype);
Value* assume_divisible_by(Builder& b, const Operand& x, std::int64_t divisor);

// ---- Making and rearranging tiles (tiles.cpp) -----------------------------------------------------------------------

Value* full(Builder& b, const Shape& shape, const Operand& fill, DType dtype);
Value* arange(Builder& b, std::int64_t size, DType dtype, const Operand& start = 0, const Operand& step = 1);
Value* from_elements(Builder& b, const Operands& elements, const Shape& shape, DType dtype);  // row-major
Value* reshape(Builder& b, Value* x, Shape shape);                                            // one extent may be -1
Value* expand_dims(Builder& b, Value* x, std::int64_t axis);
Value* broadcast_to(Builder& b, Value* x, const Shape& shape);
Value* permute(Builder& b, Value* x, const Ints& axes);
Value* swap_axes(Builder& b, Value* x, std::int64_t first, std::int64_t second);
Value* cat(Builder& b, Value* x, Value* y, std::int64_t axis);
Value* slice_tile(Builder& b, Value* x, std::int64_t axis, std::int64_t start, std::int64_t stop);
Value* extract(Builder& b, Value* x, const Operands& index, const Shape& shape);
Value* insert(Builder& b, Value* x, const Operands& index, Value* part);
Value* pack_to_bytes(Builder& b, Value* x);
Value* unpack_from_bytes(Builder& b, Value* bytes, DType dtype);

// ---- Reductions and scans (reductions.cpp) --------------------------------------------------------------------------

// Maps 2N scalars, the left ones and then the right ones, to N.
using Combiner = std::function<Operands(const Values&)>;
using Axes = std::optional<Ints>;  // all of them, if absent

Values reduce(Builder& b, Values tiles, const Axes& axes, bool keep_dims, const Combiner& combine);
Values scan(Builder& b, Values tiles, std::int64_t axis, bool reverse, const Combiner& combine);
// With a binary op as the combiner.
Value* reduce_with(Builder& b, Opcode opcode, Value* x, const Axes& axes, bool keep_dims,
                   const MathOptions& options = {});
Value* scan_with(Builder& b, Opcode opcode, Value* x, std::int64_t axis, bool reverse, const MathOptions& options = {});
// The index of the Min or the Max; with no axis, in the flattened tile.
Value* index_of(Builder& b, Opcode opcode, Value* x, std::optional<std::int64_t> axis, bool keep_dims,
                bool propagate_nan);

// ---- Sorting (sorting.cpp) ------------------------------------------------------------------------------------------

// The elements and their indices; with a count, only the first so many.
Values sort(Builder& b, Value* x, std::int64_t axis, bool descending, std::optional<std::int64_t> count);
Value* take_along_axis(Builder& b, Value* x, Value* indices, std::int64_t axis);

// ---- Random numbers (random.cpp) ------------------------------------------------------------------------------------

Values philox(Builder& b, const Operands& counter, const Operands& key);
Value* random_bits(Builder& b, const Operand& seed, const Operand& offsets);
Value* rand(Builder& b, const Operand& seed, const Operand& offsets);
Value* randn(Builder& b, const Operand& seed, const Operand& offsets);

// ---- Matrix products (products.cpp) ---------------------------------------------------------------------------------

Value* mma(Builder& b, Value* x, Value* y, Value* acc, bool fast = false);
Value* mma_async(Builder& b, Value* x, Value* y, Value* acc, bool fast = false);  // acc may be a future
Value* matmul(Builder& b, Value* x, Value* y);
Value* mma_scaled(Builder& b, Value* x, Value* x_scale, Value* y, Value* y_scale, Value* acc);

// ---- Global memory (memory.cpp) -------------------------------------------------------------------------------------

// The parts of a view. All but the base are scalars of one dtype, i32 or i64.
struct Array {
  Value* base = nullptr;
  Values origins;
  Values extents;
  Values strides;

  [[nodiscard]] int rank() const { return static_cast<int>(extents.size()); }
};

Array slice(Builder& b, Array array, std::int64_t axis, const Operand& start, const Operand& stop);
Array as_bytes(Builder& b, Array array);  // of one with 4-bit elements (nibble_arrays.cpp)
Value* num_tiles(Builder& b, const Array& array, std::int64_t axis, const Ints& steps, const Ints& order);

// The elements of an array that an access touches, as a tile. Every way to index gives one, and every access takes one.
struct Selection {
  Array array;
  Shape shape;
  Values indices;  // with `axes`, as in ops.def
  Ints axes;
  Value* mask = nullptr;
};

// Tile axis k walks array axis order[k], from index[k] * steps[k]. An empty shape selects one element.
Selection select_tile(Builder& b, const Array& array, const Operands& index, const Shape& shape, const Ints& steps,
                      const Ints& order);
// One index for each axis, in elements; they broadcast together.
Selection select_elements(Builder& b, const Array& array, const Operands& indices, const std::optional<Operand>& mask);
// One axis has a 1-D tile of indices and no length; each other has a start and a length.
Selection select_slices(Builder& b, const Array& array, const Operands& indices,
                        const std::vector<std::optional<std::int64_t>>& lengths);
// Offsets from the array's first element. The access must not check bounds.
Selection select_offsets(Builder& b, const Array& array, const Operand& offsets, const std::optional<Operand>& mask);

struct AccessOptions {
  bool check_bounds = true;
  std::string order = "weak";
  std::string scope = "none";
  std::optional<std::int64_t> latency;
  bool allow_tma = true;
  std::string eviction = "normal";
  std::optional<std::int64_t> unroll;
  bool may_swap_halves = false;  // a "cas" may be of 16 bits, as in Triton
};

// With no padding, it is undetermined.
Value* load(Builder& b, const Selection& from, const std::optional<Operand>& padding, const AccessOptions& options);
std::optional<Operand> padding_of(const Builder& b, const std::string& mode, DType dtype);
void store(Builder& b, const Selection& to, const Operand& value, const AccessOptions& options);  // broadcasts
Value* atomic(Builder& b, const std::string& op, const Selection& at, const Operands& values,
              const AccessOptions& options);
// Adds `outer` times the derivative of y by each element that it has loaded from the array (derivative.cpp).
void add_gradient(Builder& b, const Array& total, Value* y, Value* outer, const Array& array);

// ---- The block and the outside world (block.cpp) --------------------------------------------------------------------

Value* grid_query(Builder& b, Opcode opcode, std::int64_t axis);  // BlockId or NumBlocks
void print_formatted(Builder& b, const std::string& format, const Operands& values);
void assert_that(Builder& b, const Operand& condition, const std::string& message);

// ---- Roles, channels and futures (temporal.cpp) ---------------------------------------------------------------------
// What these build has to go through `admit` (explicit/admit.hpp), which checks the rules that span a kernel.

// These two have one region, to be filled between `enter` and `leave`.
Op& role(Builder& b, const std::string& name, std::int64_t warps, std::optional<std::int64_t> registers);
Op& block_loop(Builder& b, const Attributes& order);

Value* channel(Builder& b, std::int64_t depth);
void put(Builder& b, Value* channel, const Values& items);
Values get(Builder& b, Value* channel, const Types& items);
void skip(Builder& b, Value* channel);
void consumed(Builder& b, Value* channel);
Value* copy(Builder& b, Value* x);

Value* load_async(Builder& b, const Selection& from, const std::optional<Operand>& padding,
                  const AccessOptions& options);
Value* wait(Builder& b, Value* future);

}  // namespace hocket::language
