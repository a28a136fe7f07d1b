// How the interpreter holds tiles.
#pragma once

#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "ir/type.hpp"

namespace hocket::interpreter {

// One element as wrap() leaves it: an integer extended by its sign, the bits of a float, or an address.
using Word = std::int64_t;

// In row-major order. A view is the words of its operands.
using Elements = std::vector<Word>;
using Operands = std::vector<const Elements*>;

// Reads an operand that has the tile's shape or is a scalar.
class Lanes {
 public:
  explicit Lanes(const Elements& elements)
      : data_(elements.data()), mask_(elements.size() == 1 ? 0 : ~std::size_t{0}) {}
  Word operator[](std::size_t index) const { return data_[index & mask_]; }

 private:
  const Word* data_;
  std::size_t mask_;
};

// Converts between words and doubles. f32 is most of the work of most kernels, so it takes the host's own way.
class FloatCodec {
 public:
  explicit FloatCodec(DType dtype) : format_(float_format(dtype)) {}

  [[nodiscard]] double value(Word word) const {
    return format_ == FloatFormat::F32 ? std::bit_cast<float>(static_cast<std::uint32_t>(word)) : decode(format_, word);
  }

  [[nodiscard]] Word word(double value, Rounding rounding = Rounding::NearestEven, bool saturate = false) const {
    if (format_ == FloatFormat::F32 && rounding == Rounding::NearestEven && !std::isnan(value)) {
      return std::bit_cast<std::uint32_t>(static_cast<float>(value));
    }
    return static_cast<Word>(encode(format_, value, rounding, saturate));
  }

 private:
  FloatFormat format_;
};

// Steps `position` to the next element of `shape` in row-major order.
inline void advance(Ints& position, const Shape& shape) {
  for (std::size_t axis = shape.size(); axis-- > 0 && ++position[axis] == shape[axis];) position[axis] = 0;
}

}  // namespace hocket::interpreter
