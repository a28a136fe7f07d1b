#include "numeric/float_format.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <random>

namespace hocket {
namespace {

using enum FloatFormat;
using enum Rounding;

struct Range {
  FloatFormat format;
  uint64_t largest_bits;
  double largest;
  double at_one;  // the value of the bit pattern 1
};

constexpr Range kRanges[] = {{F16, 0x7bff, 65504, 0x1p-24},
                             {BF16, 0x7f7f, 0x1.fep127, 0x1p-133},
                             {E4M3, 0x7e, 448, 0x1p-9},
                             {E5M2, 0x7b, 57344, 0x1p-16},
                             {E8M0, 0xfe, 0x1p127, 0x1p-126},
                             {E5M3, 0xfe, 114688, 0x1p-17},
                             {E2M1, 7, 6, 0.5}};

TEST(FloatFormat, HasItsRange) {
  for (const Range& range : kRanges) {
    EXPECT_EQ(decode(range.format, range.largest_bits), range.largest);
    EXPECT_EQ(decode(range.format, 1), range.at_one);
    EXPECT_EQ(encode(range.format, 1e300, NearestEven, true), range.largest_bits);
    EXPECT_EQ(encode(range.format, 1e300, Zero), range.largest_bits);
  }
}

TEST(FloatFormat, RoundsBetweenEveryPairOfNeighbours) {
  for (const Range& range : kRanges) {
    for (uint64_t bits = 0; bits < range.largest_bits; ++bits) {
      const double low = decode(range.format, bits);
      const double middle = (low + decode(range.format, bits + 1)) / 2;
      ASSERT_EQ(encode(range.format, low, Up), bits);
      ASSERT_EQ(encode(range.format, middle, Down), bits);
      ASSERT_EQ(encode(range.format, middle, Up), bits + 1);
      ASSERT_EQ(encode(range.format, middle, NearestAway), bits + 1);
      ASSERT_EQ(encode(range.format, middle), range.format == E8M0 ? bits + 1 : bits + (bits & 1));
      ASSERT_EQ(encode(range.format, std::nextafter(middle, 0)), bits);
    }
  }
}

TEST(FloatFormat, AgreesWithTheHostOnFloat) {
  std::mt19937_64 random(1);
  for (int i = 0; i < 100000; ++i) {
    const double value = std::ldexp(static_cast<double>(static_cast<int64_t>(random())), (i % 330) - 240);
    ASSERT_EQ(decode(F32, encode(F32, value, NearestEven, true)),
              std::clamp(static_cast<float>(value), -FLT_MAX, FLT_MAX));
  }
}

TEST(FloatFormat, HandlesValuesOutsideTheFormat) {
  EXPECT_EQ(encode(F16, -65520), 0xfc00);
  EXPECT_EQ(encode(F16, -1e9, Up), 0xfbff);
  EXPECT_EQ(encode(F16, -1e-30, Down), 0x8001);
  EXPECT_EQ(encode(E4M3, 465), 0x7f);
  EXPECT_EQ(encode(E2M1, -HUGE_VAL), 0xf);
  EXPECT_EQ(encode(E8M0, 0), 0xff);
  EXPECT_EQ(encode(E5M3, -1), 0xff);
  EXPECT_EQ(encode(BF16, NAN), 0x7fff);
  EXPECT_EQ(encode(TF32, 1 + 0x1p-11, NearestAway), 0x3f802000);
  EXPECT_EQ(decode(TF32, 0x3f801fff), 1);
}

TEST(RoundedArithmetic, BracketsTheExactResult) {
  EXPECT_EQ(rounded_add(1.0F, 0x1p-100F, Up), 1 + 0x1p-23F);
  EXPECT_EQ(rounded_add(1.0, -0x1p-100, Zero), 1 - 0x1p-53);
  EXPECT_EQ(rounded_fma(0x1p-60F, -0x1p-60F, 1.0F, Down), 1 - 0x1p-24F);
  EXPECT_EQ(rounded_mul(0x1p100F, 0x1p100F, Zero), 0x1.fffffep127F);
  EXPECT_EQ(std::nextafter(rounded_div(1.0, 3.0, Down), 1), rounded_div(1.0, 3.0, Up));
  EXPECT_EQ(std::nextafter(rounded_sqrt(2.0F, Down), 2.0F), rounded_sqrt(2.0F, Up));
}

}  // namespace
}  // namespace hocket
