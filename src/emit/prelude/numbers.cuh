// The dtypes, and a function for each elementwise op of the IR, on scalars. Needs nothing before it, and --fmad=false.
//
// Where an op is exactly specified, the result has the interpreter's bits, except for the sign and payload of a NaN.

#define HK_FN __device__ __forceinline__

using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using f32 = float;
using f64 = double;
// clang-format off
struct f16 { u16 bits; };
struct bf16 { u16 bits; };
struct tf32 { u32 bits; };
struct e4m3 { u8 bits; };
struct e5m2 { u8 bits; };
struct e8m0 { u8 bits; };
struct e5m3 { u8 bits; };
struct e2m3 { u8 bits; };  // these three in the low bits
struct e3m2 { u8 bits; };
struct e2m1 { u8 bits; };
// clang-format on

namespace hk {

// An op's attributes, as a template argument. With no rounding among them, it is to nearest even. Only a cast to
// an integer has to ask for that.
enum : int { kRz = 1, kRm = 2, kRp = 4, kRa = 8, kApprox = 16, kFull = 32, kFtz = 64, kPropagateNan = 128, kRn = 256 };
inline constexpr int kDirected = kRz | kRm | kRp | kRa;

// ---- Types and bits

// clang-format off
template <class A, class B> constexpr bool kSame = false;
template <class A> constexpr bool kSame<A, A> = true;
template <class T, class... Choices> constexpr bool kAmong = (kSame<T, Choices> || ...);
template <class T> constexpr bool kSigned = kAmong<T, i8, i16, i32, i64>;
template <class T> constexpr bool kIntegral = kSigned<T> || kAmong<T, bool, u8, u16, u32, u64>;

template <int kBytes> struct Unsigned { using Type = u64; };
template <> struct Unsigned<1> { using Type = u8; };
template <> struct Unsigned<2> { using Type = u16; };
template <> struct Unsigned<4> { using Type = u32; };
template <class T> using Bits = typename Unsigned<sizeof(T)>::Type;
// Integers compute in this, where overflow wraps.
template <class T> using Word = typename Unsigned<sizeof(T) == 8 ? 8 : 4>::Type;
// clang-format on

template <class T>
HK_FN Bits<T> to_bits(T x) {
  if constexpr (kIntegral<T>) return x;
  else if constexpr (kSame<T, f32>) return __float_as_uint(x);
  else if constexpr (kSame<T, f64>) return __double_as_longlong(x);
  else return x.bits;
}

template <class T>
HK_FN T from_bits(Bits<T> bits) {
  if constexpr (kIntegral<T>) return T(bits);
  else if constexpr (kSame<T, f32>) return __uint_as_float(bits);
  else if constexpr (kSame<T, f64>) return __longlong_as_double(bits);
  else return {bits};
}

template <class To, class From>
HK_FN To bitcast(From x) {
  return from_bits<To>(to_bits(x));
}

// The parts of an instruction's name, which the constraint "C" splices into inline PTX.
namespace text {
inline constexpr char kNone[] = "", kRn[] = ".rn", kRz[] = ".rz", kRm[] = ".rm", kRp[] = ".rp", kApprox[] = ".approx",
                      kFull[] = ".full", kFtz[] = ".ftz", kNan[] = ".NaN";
}
#define HK_DIRECTION(F) "C"((F) & kRz ? +text::kRz : (F) & kRm ? +text::kRm : (F) & kRp ? +text::kRp : +text::kRn)
#define HK_IF(condition, part) "C"((condition) ? +text::part : +text::kNone)

// ---- Casts

// A narrow float as an f32, and any other number as itself. Nothing is lost.
template <class T>
HK_FN T widen(T x) {
  return x;
}

HK_FN f32 widen(f16 x) {
  f32 wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}

HK_FN f32 widen(bf16 x) { return __uint_as_float(u32(x.bits) << 16); }
HK_FN f32 widen(tf32 x) { return __uint_as_float(x.bits & 0xffffe000); }
HK_FN f32 widen(e5m2 x) { return widen(f16{u16(x.bits << 8)}); }
HK_FN f32 widen(e8m0 x) { return __uint_as_float(x.bits == 0xff ? 0x7fffffff : (x.bits ? x.bits << 23 : 0x00400000)); }

// In these, the fields move to their places in an f32, and a product mends the exponent's bias.
HK_FN f32 widen(e5m3 x) { return __uint_as_float(x.bits == 0xff ? 0x7fffffff : x.bits << 20) * 0x1p112f; }
HK_FN f32 widen(e2m3 x) { return __uint_as_float((x.bits & 32U) << 26 | (x.bits & 31U) << 20) * 0x1p126f; }
HK_FN f32 widen(e3m2 x) { return __uint_as_float((x.bits & 32U) << 26 | (x.bits & 31U) << 21) * 0x1p124f; }
HK_FN f32 widen(e2m1 x) { return __uint_as_float((x.bits & 8U) << 28 | (x.bits & 7U) << 22) * 0x1p126f; }
HK_FN f32 widen(e4m3 x) {
#if __CUDA_ARCH__ >= 890
  u32 pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(u16(x.bits)));
  return widen(f16{u16(pair)});
#else
  const u32 magnitude = x.bits & 0x7f;
  return __uint_as_float(magnitude == 0x7f ? 0x7fffffff : (x.bits & 0x80U) << 24 | magnitude << 20) * 0x1p120f;
#endif
}

// Rounds to a format with these fields, in software. `kLargest` is the encoding of its largest finite value. Formats of
// a byte or less saturate.
template <int F, int kExponent, int kFraction, u32 kLargest, bool kHasSign = true>
HK_FN u32 encode(f32 x) {
  constexpr u32 kSign = 1U << (kExponent + kFraction);
  constexpr int kLowest = 129 - (1 << (kExponent - 1));  // the f32 exponent field of the smallest normal value
  const bool negative = i32(to_bits(x)) < 0;
  const u32 magnitude = to_bits(x) & 0x7fffffff;
  if (magnitude > 0x7f800000) return kSign - 1;
  if (!kHasSign && negative) return 0;

  // Encodings are ordered like their values, so a fraction that rounds up carries into the exponent by itself.
  const int exponent = ::min(::max(int(magnitude >> 23), 1), kLowest);
  const u32 rebased = magnitude - ((exponent - 1) << 23);
  const int lost = ::min(23 - kFraction + kLowest - exponent, 25);
  const bool truncates = F & (kRz | (negative ? kRp : kRm));
  u32 increment = 1U << (lost - 1);
  if (F & (kRz | kRm | kRp)) increment = truncates ? 0 : 2 * increment - 1;
  if (!(F & kDirected)) increment -= ~(rebased >> lost) & 1;
  const bool stays_finite = kSign <= 256 || (truncates && magnitude != 0x7f800000);
  return ::min((rebased + increment) >> lost, kLargest + !stays_finite) | (negative ? kSign : 0);
}

// e8m0 has no zero: its lowest power of two is a subnormal f32.
template <int F>
HK_FN u32 encode_power_of_two(f32 x) {
  if (!(x > 0)) return x != x ? 0xff : 0;
  const u32 increment = F & kRp ? 0x7fffff : (F & (kRz | kRm) ? 0 : 0x400000);
  const u32 bits = to_bits(x);
  return bits < 0x800000 ? bits + increment / 2 >= 0x800000 : ::min((bits + increment) >> 23, 0xfeU);
}

// Two f16, bf16, e4m3 or e5m2 side by side, rounded to nearest even.
template <class To>
HK_FN u32 pack2(f32 low, f32 high) {
  if constexpr (sizeof(To) == 2) {
    u32 pair;
    if constexpr (kSame<To, f16>) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    else asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
  } else {
#if __CUDA_ARCH__ >= 890
    u16 pair;
    if constexpr (kSame<To, e4m3>) asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    else asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    return pair;
#else
    if constexpr (kSame<To, e4m3>) return encode<0, 4, 3, 0x7e>(low) | encode<0, 4, 3, 0x7e>(high) << 8;
    else return encode<0, 5, 2, 0x7b>(low) | encode<0, 5, 2, 0x7b>(high) << 8;
#endif
  }
}

// From f32 to a float of less precision.
template <class To, int F>
HK_FN To narrow(f32 x) {
  constexpr bool kNearest = !(F & kDirected);
  To result;
  if constexpr (kSame<To, f16>) {
    if constexpr (F & kRa) result.bits = encode<F, 5, 10, 0x7bff>(x);
    else asm("cvt%2.f16.f32 %0, %1;" : "=h"(result.bits) : "f"(x), HK_DIRECTION(F));
  } else if constexpr (kSame<To, bf16>) {
    if constexpr (kNearest) asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(result.bits) : "f"(x));
    else result.bits = encode<F, 8, 7, 0x7f7f>(x);
  } else if constexpr (kSame<To, tf32>) {
    if constexpr (kNearest && __CUDA_ARCH__ >= 900) asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(result.bits) : "f"(x));
    else result.bits = encode<F, 8, 10, 0x3fbff>(x) << 13;
  } else if constexpr (kAmong<To, e4m3, e5m2> && kNearest) {
    result.bits = pack2<To>(x, 0);
  } else if constexpr (kSame<To, e4m3>) {
    result.bits = encode<F, 4, 3, 0x7e>(x);
  } else if constexpr (kSame<To, e5m2>) {
    result.bits = encode<F, 5, 2, 0x7b>(x);
  } else if constexpr (kSame<To, e5m3>) {
    result.bits = encode<F, 5, 3, 0xfe, false>(x);
  } else if constexpr (kSame<To, e2m3>) {
    result.bits = encode<F, 2, 3, 31>(x);
  } else if constexpr (kSame<To, e3m2>) {
    result.bits = encode<F, 3, 2, 31>(x);
  } else if constexpr (kSame<To, e2m1>) {
    result.bits = encode<F, 2, 1, 7>(x);
  } else {
    result.bits = encode_power_of_two<F>(x);
  }
  return result;
}

// An f32 that rounds to any narrower float as x itself would. If something is lost, the last bit is set, so that the
// second rounding cannot mistake the value for a tie.
template <class T>
HK_FN f32 round_to_odd(T x) {
  if constexpr (kSame<T, f32> || sizeof(T) < 4) {
    return x;
  } else {
    f32 cut;
    if constexpr (kSame<T, f64>) cut = __double2float_rz(x);
    else if constexpr (sizeof(T) == 4) cut = kSigned<T> ? __int2float_rz(x) : __uint2float_rz(x);
    else cut = kSigned<T> ? __ll2float_rz(x) : __ull2float_rz(x);
    return from_bits<f32>(to_bits(cut) | (T(cut) != x));
  }
}

template <int F>
HK_FN f32 narrow_f64(f64 x) {
  if constexpr (F & kRa) {
    const f32 cut = __double2float_rz(x);
    const f32 away = from_bits<f32>(to_bits(cut) + 1);
    return f64(cut) + away == 2 * x ? away : f32(x);
  } else {
    return F & kRz ? __double2float_rz(x) : F & kRm ? __double2float_rd(x) : F & kRp ? __double2float_ru(x) : f32(x);
  }
}

// Saturating, from f32 or f64. The instruction turns NaN into 0 only from f32 to 32 bits.
template <class To, int F, class From>
HK_FN To to_integer(From x) {
  constexpr int kDirection = F & (kRn | kRm | kRp) ? F : kRz;
  if constexpr (F & kRa) x = ::round(x);
  Word<To> word;
#define HK_TO_INTEGER(to, out)                                                                               \
  if constexpr (kSame<From, f32>) asm("cvt%2i." to ".f32 %0, %1;" : out : "f"(x), HK_DIRECTION(kDirection)); \
  else asm("cvt%2i." to ".f64 %0, %1;" : out : "d"(x), HK_DIRECTION(kDirection));
  if constexpr (kSame<To, i64>) {
    HK_TO_INTEGER("s64", "=l"(word))
  } else if constexpr (kSame<To, u64>) {
    HK_TO_INTEGER("u64", "=l"(word))
  } else if constexpr (kSigned<To>) {
    HK_TO_INTEGER("s32", "=r"(word))
  } else {
    HK_TO_INTEGER("u32", "=r"(word))
  }
  if constexpr (sizeof(To) < 4) {
    constexpr int kLargest = (1 << (8 * sizeof(To) - kSigned<To>)) - 1;
    word = kSigned<To> ? ::max(::min(i32(word), kLargest), -kLargest - 1) : ::min(word, u32(kLargest));
  }
  return (sizeof(From) == 8 || sizeof(To) == 8) && x != x ? 0 : word;
}

template <class To, int F = 0, class From>
HK_FN To cast(From x) {
  if constexpr (kSame<To, From>) return x;
  else if constexpr (kSame<To, bool>) return widen(x) != 0;
  // The exponent as it is, but for the lowest, which is subnormal, and the highest, which is NaN.
  else if constexpr (kSame<To, bf16> && kSame<From, e8m0>) return {u16(::max(x.bits * 128 + (x.bits + 1) / 256, 64))};
  else if constexpr (kIntegral<To> && !kIntegral<From>) return to_integer<To, F>(widen(x));
  else if constexpr (kSame<To, f32> && kSame<From, f64>) return narrow_f64<F>(x);
  else if constexpr (kIntegral<To> || kAmong<To, f32, f64>) return To(widen(x));
  // Integers that f32 cannot hold lie beyond the range of these.
  else if constexpr (kIntegral<From> && !kAmong<To, bf16, tf32, e8m0>) return narrow<To, F>(f32(x));
  else return narrow<To, F>(round_to_odd(widen(x)));
}

// ---- Arithmetic
// f16 and bf16 go through f32 where the hardware has no instruction. Rounding twice does no harm: f32 has more than
// twice their digits, and a directed rounding goes the same way both times.

template <int F, class T>
constexpr bool kHasHalfInstruction = !(F & kDirected) && (kSame<T, f16> || (kSame<T, bf16> && __CUDA_ARCH__ >= 900));

#define HK_BASIC(name, op)                                                                                  \
  template <int F = 0, class T>                                                                             \
  HK_FN T name(T x, T y) {                                                                                  \
    if constexpr (kIntegral<T>) x = Word<T>(x) op Word<T>(y);                                               \
    else if constexpr (kHasHalfInstruction<F, T> && kSame<T, f16>)                                          \
      asm(#name ".rn.f16 %0, %1, %2;" : "=h"(x.bits) : "h"(x.bits), "h"(y.bits));                           \
    else if constexpr (kHasHalfInstruction<F, T>)                                                           \
      asm(#name ".rn.bf16 %0, %1, %2;" : "=h"(x.bits) : "h"(x.bits), "h"(y.bits));                          \
    else if constexpr (sizeof(T) == 2) x = narrow<T, F>(name<F>(widen(x), widen(y)));                       \
    else if constexpr (F == 0) x = x op y;                                                                  \
    else if constexpr (kSame<T, f32>)                                                                       \
      asm(#name "%3%4.f32 %0, %1, %2;" : "=f"(x) : "f"(x), "f"(y), HK_DIRECTION(F), HK_IF(F & kFtz, kFtz)); \
    else asm(#name "%3.f64 %0, %1, %2;" : "=d"(x) : "d"(x), "d"(y), HK_DIRECTION(F));                       \
    return x;                                                                                               \
  }
HK_BASIC(add, +)
HK_BASIC(sub, -)
HK_BASIC(mul, *)

template <int F = 0, class T>
HK_FN T fma(T x, T y, T z) {
  if constexpr (kIntegral<T>) {
    x = add(mul(x, y), z);
  } else if constexpr (sizeof(T) == 2 && (F & kDirected)) {
    x = narrow<T, F>(fma<F>(widen(x), widen(y), widen(z)));
  } else if constexpr (kSame<T, f16>) {
    asm("fma.rn.f16 %0, %1, %2, %3;" : "=h"(x.bits) : "h"(x.bits), "h"(y.bits), "h"(z.bits));
  } else if constexpr (kSame<T, bf16>) {
    asm("fma.rn.bf16 %0, %1, %2, %3;" : "=h"(x.bits) : "h"(x.bits), "h"(y.bits), "h"(z.bits));
  } else if constexpr (kSame<T, f32>) {
    asm("fma%4%5.f32 %0, %1, %2, %3;" : "=f"(x) : "f"(x), "f"(y), "f"(z), HK_DIRECTION(F), HK_IF(F & kFtz, kFtz));
  } else {
    asm("fma%4.f64 %0, %1, %2, %3;" : "=d"(x) : "d"(x), "d"(y), "d"(z), HK_DIRECTION(F));
  }
  return x;
}

template <int F = 0, class T>
HK_FN T div(T x, T y) {
  if constexpr (sizeof(T) == 2) {
    x = narrow<T, F>(div<F>(widen(x), widen(y)));
  } else if constexpr (kSame<T, f64>) {
    asm("div%3.f64 %0, %1, %2;" : "=d"(x) : "d"(x), "d"(y), HK_DIRECTION(F));
  } else if constexpr (F == 0) {
    x = x / y;
  } else if constexpr (F & (kApprox | kFull)) {
    asm("div%3%4.f32 %0, %1, %2;"
        : "=f"(x)
        : "f"(x), "f"(y), "C"(F & kFull ? +text::kFull : +text::kApprox), HK_IF(F & kFtz, kFtz));
  } else {
    asm("div%3%4.f32 %0, %1, %2;" : "=f"(x) : "f"(x), "f"(y), HK_DIRECTION(F), HK_IF(F & kFtz, kFtz));
  }
  return x;
}

// One instruction, where a division of 1 would take two.
HK_FN f32 reciprocal(f32 x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

template <int F = 0, class T>
HK_FN T sqrt(T x) {
  if constexpr (sizeof(T) == 2) x = narrow<T, F>(sqrt<F>(widen(x)));
  else if constexpr (kSame<T, f64>) asm("sqrt%2.f64 %0, %1;" : "=d"(x) : "d"(x), HK_DIRECTION(F));
  else if constexpr (F & kApprox) asm("sqrt.approx%2.f32 %0, %1;" : "=f"(x) : "f"(x), HK_IF(F & kFtz, kFtz));
  else asm("sqrt%2%3.f32 %0, %1;" : "=f"(x) : "f"(x), HK_DIRECTION(F), HK_IF(F & kFtz, kFtz));
  return x;
}

template <class T>
HK_FN T neg(T x) {
  if constexpr (kIntegral<T>) return 0 - Word<T>(x);
  else if constexpr (sizeof(T) == 2) return {u16(x.bits ^ 0x8000)};
  else return -x;
}

template <class T>
HK_FN T abs(T x) {
  if constexpr (kSigned<T>) return x < 0 ? neg(x) : x;
  else if constexpr (kIntegral<T>) return x;
  else if constexpr (sizeof(T) == 2) return {u16(x.bits & 0x7fff)};
  else return ::fabs(x);
}

#define HK_EXTREME(name, op)                                                                                           \
  template <int F = 0, class T>                                                                                        \
  HK_FN T name(T x, T y) {                                                                                             \
    T result;                                                                                                          \
    if constexpr (kIntegral<T>) result = x op y ? x : y;                                                               \
    else if constexpr (kSame<T, f16>)                                                                                  \
      asm(#name "%3.f16 %0, %1, %2;" : "=h"(result.bits) : "h"(x.bits), "h"(y.bits), HK_IF(F & kPropagateNan, kNan));  \
    else if constexpr (kSame<T, bf16>)                                                                                 \
      asm(#name "%3.bf16 %0, %1, %2;" : "=h"(result.bits) : "h"(x.bits), "h"(y.bits), HK_IF(F & kPropagateNan, kNan)); \
    else if constexpr (kSame<T, f32>)                                                                                  \
      asm(#name "%3%4.f32 %0, %1, %2;"                                                                                 \
          : "=f"(result)                                                                                               \
          : "f"(x), "f"(y), HK_IF(F & kFtz, kFtz), HK_IF(F & kPropagateNan, kNan));                                    \
    else if ((F & kPropagateNan) && (x != x || y != y)) result = x + y;                                                \
    else asm(#name ".f64 %0, %1, %2;" : "=d"(result) : "d"(x), "d"(y));                                                \
    return result;                                                                                                     \
  }
HK_EXTREME(min, <)
HK_EXTREME(max, >)

// ---- Bits, comparisons and choices

// clang-format off
template <class T> HK_FN T and_(T x, T y) { return x & y; }
template <class T> HK_FN T or_(T x, T y) { return x | y; }
template <class T> HK_FN T xor_(T x, T y) { return x ^ y; }
template <class T> HK_FN T not_(T x) { return x ^ T(-1); }
template <class T> HK_FN bool eq(T x, T y) { return widen(x) == widen(y); }
template <class T> HK_FN bool ne(T x, T y) { return widen(x) != widen(y); }
template <class T> HK_FN bool lt(T x, T y) { return widen(x) < widen(y); }
template <class T> HK_FN bool le(T x, T y) { return widen(x) <= widen(y); }
template <class T> HK_FN T select(bool condition, T x, T y) { return condition ? x : y; }
// clang-format on

template <class T>
HK_FN T and_or(T x, T mask, T bits) {
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(x) : "r"(x), "r"(mask), "r"(bits));
  return x;
}

template <class T>
HK_FN T shl(T x, T count) {
  return to_bits(count) < 8 * sizeof(T) ? Word<T>(x) << count : 0;
}

template <class T>
HK_FN T shr(T x, T count) {
  constexpr int kLast = 8 * sizeof(T) - 1;
  if constexpr (kSigned<T>) return x >> (to_bits(count) < kLast ? count : kLast);
  else return count <= kLast ? x >> count : 0;
}

// ---- Division as in Python

// The test for a power of two folds where y is a constant, and leaves only a shift or a mask.
template <class T>
HK_FN bool is_power_of_two(T y) {
  return y > 0 && (y & (y - 1)) == 0;
}

// The quotient of signed integers, rounded up or down. Magnitudes are unsigned, so nothing overflows.
template <bool kUp, class T>
HK_FN T quotient(T x, T y) {
  if (is_power_of_two(y))
    return (x >> (sizeof(T) == 8 ? __popcll(y - 1) : __popc(y - 1))) + (kUp && (x & (y - 1)) != 0);
  const bool negative = (x < 0) != (y < 0);
  const Word<T> divisor = to_bits(abs(y));
  const Word<T> magnitude = (to_bits(abs(x)) + (negative == kUp ? 0 : divisor - 1)) / divisor;
  return negative ? 0 - magnitude : magnitude;
}

template <class T>
HK_FN T floordiv(T x, T y) {
  if constexpr (kSigned<T>) return quotient<false>(x, y);
  else return x / y;
}

template <class T>
HK_FN T mod(T x, T y) {
  if constexpr (kSigned<T>) {
    return is_power_of_two(y) ? x & (y - 1) : sub(x, mul(floordiv(x, y), y));
  } else if constexpr (kIntegral<T>) {
    return x % y;
  } else if constexpr (sizeof(T) == 2) {
    return narrow<T, 0>(mod(widen(x), widen(y)));
  } else {
    const T remainder = ::fmod(x, y);
    if (remainder == 0) return ::copysign(T(0), y);
    return (remainder < 0) != (y < 0) ? remainder + y : remainder;
  }
}

template <class T>
HK_FN T cdiv(T x, T y) {
  if constexpr (kSigned<T>) return quotient<true>(x, y);
  else return x / y + (x % y != 0);
}

// ---- Division as in C, and wide products

// The least integer over -1 overflows, and so goes another way.
template <class T>
HK_FN T truncdiv(T x, T y) {
  return kSigned<T> && y == T(-1) ? neg(x) : T(x / y);
}

template <class T>
HK_FN T truncmod(T x, T y) {
  if constexpr (kIntegral<T>) return sub(x, mul(truncdiv(x, y), y));
  else return cast<T>(::fmod(widen(x), widen(y)));
}

template <class T>
HK_FN T mulhi(T x, T y) {
  if constexpr (sizeof(T) < 8) return u64(x) * u64(y) >> 8 * sizeof(T);
  else return kSigned<T> ? __mul64hi(x, y) : __umul64hi(x, y);
}

// ---- Functions

template <int F = 0, class T>
HK_FN T round(T x) {
  const auto wide = widen(x);
  return cast<T>(F & kRz ? ::trunc(wide) : F & kRa ? ::round(wide) : ::rint(wide));
}

// clang-format off
#define HK_UNARY(name) template <class T> HK_FN T name(T x) { return cast<T>(::name(widen(x))); }
#define HK_BINARY(name) template <class T> HK_FN T name(T x, T y) { return cast<T>(::name(widen(x), widen(y))); }
HK_UNARY(floor) HK_UNARY(ceil) HK_UNARY(log) HK_UNARY(log2) HK_UNARY(log1p) HK_UNARY(expm1) HK_UNARY(erf)
HK_UNARY(sin) HK_UNARY(cos) HK_UNARY(tan) HK_UNARY(sinh) HK_UNARY(cosh)
HK_BINARY(pow) HK_BINARY(atan2)

// An op that is one approximate instruction in f32.
#define HK_APPROXIMATE(name, instruction)                                                     \
  template <int F = 0, class T>                                                               \
  HK_FN T name(T x) {                                                                         \
    auto wide = widen(x);                                                                     \
    if constexpr (kSame<T, f64>) wide = ::name(wide);                                         \
    else asm(instruction "%2.f32 %0, %1;" : "=f"(wide) : "f"(wide), HK_IF(F & kFtz, kFtz));   \
    return cast<T>(wide);                                                                     \
  }
HK_APPROXIMATE(exp2, "ex2.approx")
HK_APPROXIMATE(rsqrt, "rsqrt.approx")

template <int F = 0, class T>
HK_FN T exp(T x) {
  constexpr f32 kLog2OfE = 1.4426950408889634f;
  if constexpr ((F & kApprox) && !kSame<T, f64>) return cast<T>(exp2<kFtz>(widen(x) * kLog2OfE));
  else return cast<T>(::exp(widen(x)));
}
// clang-format on

template <int F = 0, class T>
HK_FN T tanh(T x) {
  auto wide = widen(x);
  if constexpr ((F & kApprox) && !kSame<T, f64>) asm("tanh.approx.f32 %0, %1;" : "=f"(wide) : "f"(wide));
  else wide = ::tanh(wide);
  return cast<T>(wide);
}

}  // namespace hk
