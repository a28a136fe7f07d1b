// The floating-point formats of the GPU, and arithmetic under a chosen rounding.
//
// Every value of every format is exactly a double, so a conversion between two formats is a `decode` followed by
// an `encode`, and rounds once.
#pragma once

#include <cstdint>

namespace hocket {

enum class FloatFormat : uint8_t {
  F64,
  F32,
  TF32,  // stored in 32 bits; `decode` ignores the low 13, as the tensor cores do
  F16,
  BF16,
  E4M3,  // float8_e4m3fn: no infinity
  E5M2,  // float8_e5m2
  E8M0,  // float8_e8m0fnu: powers of two; no sign, zero or infinity
  E5M3,  // float8_e5m3fnu: no sign or infinity
  E2M1,  // float4_e2m1fn: no infinity or NaN
  E2M3,  // float6_e2m3fn, likewise
  E3M2,  // float6_e3m2fn, likewise
};

enum class Rounding : uint8_t { NearestEven, Zero, Down, Up, NearestAway };

// The value of the low bits of `bits`.
double decode(FloatFormat format, uint64_t bits);

// The bits of `value`, rounded once.
//
// Overflow follows IEEE 754, with NaN standing in where the format has no infinity. With `saturate`, and always where
// there is no NaN, overflow and infinity give the largest finite value instead. NaN gives the GPU's NaN, which has
// every bit but the sign set; in E2M1 those are the bits of 6. A negative number in an unsigned format, and zero in
// E8M0, give NaN, or with `saturate` the smallest value.
uint64_t encode(FloatFormat format, double value, Rounding rounding = Rounding::NearestEven, bool saturate = false);

// The nearest integer in the direction of `rounding`.
double round_to_integer(double value, Rounding rounding);

// Correctly rounded arithmetic for T = float or double. `rounding` is not NearestAway.
template <typename T>
T rounded_add(T a, T b, Rounding rounding);
template <typename T>
T rounded_mul(T a, T b, Rounding rounding);
template <typename T>
T rounded_fma(T a, T b, T c, Rounding rounding);
template <typename T>
T rounded_div(T a, T b, Rounding rounding);
template <typename T>
T rounded_sqrt(T a, Rounding rounding);

}  // namespace hocket
