// Element types and shapes.
#pragma once

#include <cstdint>
#include <vector>

namespace hocket::v1 {

enum class DType : std::uint8_t {
  bool_,
  int8,
  int16,
  int32,
  int64,
  uint8,
  uint16,
  uint32,
  uint64,
  float16,
  bfloat16,
  float32,
  float64,
  tfloat32,
  float8_e4m3fn,
  float8_e5m2,
  float8_e8m0fnu,
  float8_e5m3fnu,
  float6_e2m3fn,
  float6_e3m2fn,
  float4_e2m1fn,
};
using enum DType;

using Shape = std::vector<std::int64_t>;

}  // namespace hocket::v1
