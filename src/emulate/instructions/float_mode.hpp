// The modifiers that floating-point instructions share, and the ways in and out of a register that they imply.
#pragma once

#include <bit>
#include <cmath>

#include "emulate/decoder.hpp"

namespace hocket::emulate {

inline float as_float(uint64_t bits) { return std::bit_cast<float>(static_cast<uint32_t>(bits)); }

struct FloatMode {
  // Takes whichever of these modifiers are there.
  explicit FloatMode(Decoder& decoder);

  double read(Type type, uint64_t bits) const {
    const double value = type.format == FloatFormat::F32 ? as_float(bits) : decode(type.format, bits);
    return ftz ? flush(type, value) : value;
  }
  uint64_t write(Type type, double value) const;
  // Zero in place of a subnormal.
  static double flush(Type type, double value);

  Rounding rounding = Rounding::NearestEven;
  bool to_integer = false;  // .rni and the like
  bool ftz = false;
  bool sat = false;  // clamps to [0, 1]
  bool relu = false;
  bool satfinite = false;
};

// Of the two doubles around an exact value, the one whose last bit is set. Rounding that to a narrower format gives the
// same as rounding the exact value, which rounding to the nearest double first would not.
inline double round_to_odd(double below, double above) {
  return (std::bit_cast<uint64_t>(below) & 1) != 0 ? below : above;
}

}  // namespace hocket::emulate
