#include "emulate/instructions/float_mode.hpp"

#include <algorithm>

namespace hocket::emulate {

FloatMode::FloatMode(Decoder& decoder)
    : ftz(decoder.take("ftz")),
      sat(decoder.take("sat")),
      relu(decoder.take("relu")),
      satfinite(decoder.take("satfinite")) {
  const std::optional<size_t> integral = decoder.take_any({"rni", "rzi", "rmi", "rpi"});
  to_integer = integral.has_value();
  rounding = static_cast<Rounding>(integral.value_or(decoder.take_any({"rn", "rz", "rm", "rp", "rna"}).value_or(0)));
}

double FloatMode::flush(Type type, double value) {
  const double smallest = type.format == FloatFormat::F64   ? 0x1p-1022
                          : type.format == FloatFormat::F16 ? 0x1p-14
                                                            : 0x1p-126;
  return std::abs(value) < smallest ? std::copysign(0.0, value) : value;
}

uint64_t FloatMode::write(Type type, double value) const {
  if (sat) value = value > 0 ? std::min(value, 1.0) : 0;
  if (relu && value <= 0) value = 0;
  const uint64_t bits = encode(type.format, value, rounding, satfinite);
  return ftz ? encode(type.format, read(type, bits)) : bits;
}

}  // namespace hocket::emulate
