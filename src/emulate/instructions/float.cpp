// Floating-point arithmetic. The approximate instructions are as exact as the host's library.
#include <cmath>

#include "emulate/instructions/float_mode.hpp"
#include "emulate/instructions/lanewise.hpp"

namespace hocket::emulate {
namespace {

using Bits = uint64_t;

Bits bits_of(float value) { return std::isnan(value) ? 0x7fffffff : std::bit_cast<uint32_t>(value); }

// An operation is a generic lambda of a rounding and its operands, which are all floats or all doubles. The 16-bit
// types go through double: it holds their products exactly, and is wide enough that rounding a sum, quotient or root
// twice does no harm.
template <size_t kSources, typename Operation>
Action arithmetic(Decoder& d, Type type, const FloatMode& mode, Operation operation) {
  const auto in_float = [=](auto... bits) {
    const auto flush = [=](float x) { return mode.ftz && std::abs(x) < 0x1p-126F ? std::copysign(0.0F, x) : x; };
    return flush(operation(mode.rounding, flush(as_float(bits))...));
  };
  if (type.format == FloatFormat::F32 && type.count == 1 && !mode.sat) {
    return lanewise<kSources>(d, [=](auto... bits) { return bits_of(in_float(bits...)); });
  }
  const auto scalar = [=](auto... bits) {
    return mode.write(
        type, type.format == FloatFormat::F32 ? in_float(bits...) : operation(mode.rounding, mode.read(type, bits)...));
  };
  return lanewise<kSources>(d, [=](auto... bits) { return elementwise(type, scalar, bits...); });
}

template <size_t kSources, auto kOperation>
Action operation(Decoder& d) {
  d.ignore({"approx", "full"});
  const Type type = d.type();
  return arithmetic<kSources>(d, type, FloatMode(d), kOperation);
}

Action fused_multiply_add(Decoder& d) {
  const Type type = d.type();
  return arithmetic<3>(
      d, type, FloatMode(d), [narrow = type.bits == 16]<typename T>(Rounding rounding, T a, T b, T c) -> T {
        const T result = rounding == Rounding::NearestEven ? std::fma(a, b, c) : rounded_fma(a, b, c, rounding);
        if (!narrow || result == 0) return result;
        return round_to_odd(rounded_fma(a, b, c, Rounding::Down), rounded_fma(a, b, c, Rounding::Up));
      });
}

template <bool kLargest>
Action float_extreme(Decoder& d) {
  const Type type = d.type();
  const auto choose = [keeps_nan = d.take("NaN")](Rounding, auto a, auto b) {
    if (std::isnan(a) || std::isnan(b)) return std::isnan(a) == keeps_nan ? a : b;
    const bool ascending = a == b ? std::signbit(a) : a < b;
    return ascending == kLargest ? b : a;
  };
  if (d.operands_left() == 3) return arithmetic<2>(d, type, FloatMode(d), choose);
  return arithmetic<3>(d, type, FloatMode(d), [=](Rounding rounding, auto a, auto b, auto c) {
    return choose(rounding, choose(rounding, a, b), c);
  });
}

Action copy_sign(Decoder& d) {
  const Bits sign = Bits{1} << (d.type().bits - 1);
  return lanewise<2>(d, [=](Bits from, Bits to) { return (from & sign) | (to & ~sign); });
}

Action test_property(Decoder& d) {
  const Type type = d.type();
  const size_t property = d.choose({"finite", "infinite", "number", "notanumber", "normal", "subnormal"});
  return lanewise<1>(d, [=](Bits bits) {
    const double x = decode(type.format, bits);
    const bool subnormal = x != 0 && std::abs(x) < (type.bits == 64 ? 0x1p-1022 : 0x1p-126);
    return std::array{std::isfinite(x), std::isinf(x), !std::isnan(x), std::isnan(x), std::isfinite(x) && !subnormal,
                      subnormal}[property];
  });
}

constexpr auto kAdd = [](Rounding rounding, auto a, auto b) {
  return rounding == Rounding::NearestEven ? a + b : rounded_add(a, b, rounding);
};
constexpr auto kMultiply = [](Rounding rounding, auto a, auto b) {
  return rounding == Rounding::NearestEven ? a * b : rounded_mul(a, b, rounding);
};

}  // namespace

const Opcodes& float_opcodes() {
  static const Opcodes kOpcodes = {
      {"add", operation<2, kAdd>},
      {"sub", operation<2, [](Rounding rounding, auto a, auto b) { return kAdd(rounding, a, -b); }>},
      {"mul", operation<2, kMultiply>},
      {"fma", fused_multiply_add},
      {"mad", fused_multiply_add},
      {"div", operation<2, [](Rounding rounding, auto a, auto b) { return rounded_div(a, b, rounding); }>},
      {"rcp", operation<1, [](Rounding rounding, auto a) { return rounded_div(decltype(a){1}, a, rounding); }>},
      {"sqrt", operation<1, [](Rounding rounding, auto a) { return rounded_sqrt(a, rounding); }>},
      {"rsqrt", operation<1, [](Rounding, auto a) { return static_cast<decltype(a)>(1 / std::sqrt(double{a})); }>},
      {"ex2", operation<1, [](Rounding, auto a) { return std::exp2(a); }>},
      {"lg2", operation<1, [](Rounding, auto a) { return std::log2(a); }>},
      {"sin", operation<1, [](Rounding, auto a) { return std::sin(a); }>},
      {"cos", operation<1, [](Rounding, auto a) { return std::cos(a); }>},
      {"tanh", operation<1, [](Rounding, auto a) { return std::tanh(a); }>},
      {"neg", operation<1, [](Rounding, auto a) { return -a; }>},
      {"abs", operation<1, [](Rounding, auto a) { return std::abs(a); }>},
      {"min", float_extreme<false>},
      {"max", float_extreme<true>},
      {"copysign", copy_sign},
      {"testp", test_property},
  };
  return kOpcodes;
}

}  // namespace hocket::emulate
