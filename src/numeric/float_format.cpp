#include "numeric/float_format.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cfenv>
#include <cmath>
#include <limits>
#include <stdexcept>

namespace hocket {
namespace {

// What a format keeps at the top of its range.
enum class Specials : uint8_t { InfinityAndNan, Nan, None };

struct Fields {
  int exponent_bits;
  int fraction_bits;
  Specials specials = Specials::InfinityAndNan;
  bool is_signed = true;
  int padding_bits = 0;

  int bias() const { return (1 << (exponent_bits - 1)) - 1; }
  uint64_t sign() const { return uint64_t{1} << (exponent_bits + fraction_bits); }
  uint64_t all_ones() const { return sign() - 1; }
  uint64_t one_ulp_of_exponent() const { return uint64_t{1} << fraction_bits; }
  // Without fraction bits there is no room for zero: the lowest exponent is an ordinary one.
  bool has_zero() const { return fraction_bits > 0; }
  int lowest_exponent() const { return (has_zero() ? 1 : 0) - bias(); }
  uint64_t largest() const {
    if (specials == Specials::InfinityAndNan) return all_ones() - one_ulp_of_exponent();
    return all_ones() - (specials == Specials::Nan ? 1 : 0);
  }
};

constexpr std::array<Fields, 12> kFields = {{
    {11, 52},
    {8, 23},
    {.exponent_bits = 8, .fraction_bits = 10, .padding_bits = 13},
    {5, 10},
    {8, 7},
    {4, 3, Specials::Nan},
    {5, 2},
    {8, 0, Specials::Nan, false},
    {5, 3, Specials::Nan, false},
    {2, 1, Specials::None},
    {2, 3, Specials::None},
    {3, 2, Specials::None},
}};

double power_of_two(int exponent) { return std::bit_cast<double>(static_cast<uint64_t>(exponent + 1023) << 52); }

// The direction in which to round the magnitude of a number of the given sign.
Rounding for_magnitude(Rounding rounding, bool negative) {
  if (rounding == Rounding::Down) return negative ? Rounding::Up : Rounding::Zero;
  if (rounding == Rounding::Up && negative) return Rounding::Zero;
  return rounding;
}

// Counts the format's values below a finite magnitude, as if exponents had no upper limit. Formats are ordered like
// their bits, so the count is the encoding, and a fraction that rounds up carries into the exponent by itself.
uint64_t ordinal(const Fields& fields, double magnitude, Rounding rounding) {
  const int own_exponent = static_cast<int>(std::bit_cast<uint64_t>(magnitude) >> 52) - 1023;
  const int exponent = std::clamp(own_exponent, fields.lowest_exponent(), fields.bias() + 2);
  const double scaled = std::min(magnitude * power_of_two(fields.fraction_bits - exponent), 0x1p32);
  const auto units = static_cast<uint64_t>(round_to_integer(scaled, rounding));
  const uint64_t count = (static_cast<uint64_t>(exponent - fields.lowest_exponent()) << fields.fraction_bits) + units;
  return fields.has_zero() ? count : std::max<uint64_t>(count, 1) - 1;
}

// Runs `operation` under a rounding mode of the host. Its operands and result are volatile, so that the compiler cannot
// move it across the changes of mode.
template <typename T, typename Operation>
T with_rounding(Rounding rounding, T a, T b, T c, Operation operation) {
  if (rounding == Rounding::NearestEven) return operation(a, b, c);
  if (rounding == Rounding::NearestAway) throw std::invalid_argument("arithmetic cannot round ties away from zero");
  const volatile T x = a;
  const volatile T y = b;
  const volatile T z = c;
  const int saved = std::fegetround();
  std::fesetround(rounding == Rounding::Zero ? FE_TOWARDZERO : rounding == Rounding::Down ? FE_DOWNWARD : FE_UPWARD);
  const volatile T result = operation(x, y, z);
  std::fesetround(saved);
  return result;
}

}  // namespace

double decode(FloatFormat format, uint64_t bits) {
  if (format == FloatFormat::F64) return std::bit_cast<double>(bits);
  if (format == FloatFormat::F32) return std::bit_cast<float>(static_cast<uint32_t>(bits));
  const Fields& fields = kFields[static_cast<size_t>(format)];
  bits >>= fields.padding_bits;
  const double sign = fields.is_signed && (bits & fields.sign()) != 0 ? -1 : 1;
  bits &= fields.all_ones();
  if (bits > fields.largest()) {
    const bool infinite = fields.specials == Specials::InfinityAndNan && bits == fields.largest() + 1;
    return std::copysign(infinite ? HUGE_VAL : std::numeric_limits<double>::quiet_NaN(), sign);
  }
  const int exponent = static_cast<int>(bits >> fields.fraction_bits) - fields.bias();
  const uint64_t leading = exponent >= fields.lowest_exponent() ? fields.one_ulp_of_exponent() : 0;
  const auto units = static_cast<double>(leading | (bits & (fields.one_ulp_of_exponent() - 1)));
  return sign * units * power_of_two(std::max(exponent, fields.lowest_exponent()) - fields.fraction_bits);
}

uint64_t encode(FloatFormat format, double value, Rounding rounding, bool saturate) {
  const Fields& fields = kFields[static_cast<size_t>(format)];
  const uint64_t nan = fields.all_ones() << fields.padding_bits;
  if (std::isnan(value)) return nan;
  if (format == FloatFormat::F64) {
    constexpr double kLargest = std::numeric_limits<double>::max();
    return std::bit_cast<uint64_t>(saturate ? std::clamp(value, -kLargest, kLargest) : value);
  }
  if (format == FloatFormat::F32 && rounding == Rounding::NearestEven && !saturate) {
    return std::bit_cast<uint32_t>(static_cast<float>(value));
  }
  if ((!fields.is_signed && value < 0) || (!fields.has_zero() && value == 0)) return saturate ? 0 : nan;

  const bool negative = fields.is_signed && std::signbit(value);
  const Rounding direction = for_magnitude(rounding, negative);
  uint64_t bits = std::isinf(value) ? fields.sign() : ordinal(fields, std::abs(value), direction);
  if (bits > fields.largest()) {
    const bool stays_finite =
        saturate || fields.specials == Specials::None || (direction == Rounding::Zero && !std::isinf(value));
    bits = fields.largest() + (stays_finite ? 0 : 1);
  }
  return (bits | (negative ? fields.sign() : 0)) << fields.padding_bits;
}

double round_to_integer(double value, Rounding rounding) {
  switch (rounding) {
    case Rounding::Zero: return std::trunc(value);
    case Rounding::Down: return std::floor(value);
    case Rounding::Up: return std::ceil(value);
    case Rounding::NearestAway: return std::round(value);
    case Rounding::NearestEven: break;
  }
  return std::rint(value);
}

template <typename T>
T rounded_add(T a, T b, Rounding rounding) {
  return with_rounding(rounding, a, b, T{}, [](T x, T y, T) { return x + y; });
}

template <typename T>
T rounded_mul(T a, T b, Rounding rounding) {
  return with_rounding(rounding, a, b, T{}, [](T x, T y, T) { return x * y; });
}

template <typename T>
T rounded_fma(T a, T b, T c, Rounding rounding) {
  return with_rounding(rounding, a, b, c, [](T x, T y, T z) { return std::fma(x, y, z); });
}

template <typename T>
T rounded_div(T a, T b, Rounding rounding) {
  return with_rounding(rounding, a, b, T{}, [](T x, T y, T) { return x / y; });
}

template <typename T>
T rounded_sqrt(T a, Rounding rounding) {
  return with_rounding(rounding, a, T{}, T{}, [](T x, T, T) { return std::sqrt(x); });
}

template float rounded_add(float, float, Rounding);
template float rounded_mul(float, float, Rounding);
template float rounded_fma(float, float, float, Rounding);
template float rounded_div(float, float, Rounding);
template float rounded_sqrt(float, Rounding);
template double rounded_add(double, double, Rounding);
template double rounded_mul(double, double, Rounding);
template double rounded_fma(double, double, double, Rounding);
template double rounded_div(double, double, Rounding);
template double rounded_sqrt(double, Rounding);

}  // namespace hocket
