// The public enumerations, as the compiler spells them.
#pragma once

#include <array>
#include <stdexcept>
#include <string>

#include "hocket/memory.hpp"
#include "ir/type.hpp"

namespace hocket::api {

static_assert(static_cast<int>(v1::float4_e2m1fn) + 1 == kDTypeCount, "both enumerations list the dtypes in one order");

inline v1::DType public_dtype(DType dtype) { return static_cast<v1::DType>(dtype); }

inline DType inner_dtype(v1::DType dtype) {
  const int number = static_cast<int>(dtype);
  if (number >= kDTypeCount) throw std::invalid_argument(std::to_string(number) + " is not a dtype");
  return static_cast<DType>(dtype);
}

inline std::string spelled(std::optional<v1::RoundingMode> mode) {
  constexpr std::array kNames{"rn", "rz", "rm", "rp", "ra", "full", "approx", "rzi"};
  return mode ? kNames.at(static_cast<std::size_t>(*mode)) : "";
}

inline std::string spelled(v1::PaddingMode mode) {
  constexpr std::array kNames{"undetermined", "zero", "neg_zero", "nan", "pos_inf", "neg_inf"};
  return kNames.at(static_cast<std::size_t>(mode));
}

inline std::string spelled(v1::MemoryOrder order) {
  constexpr std::array kNames{"weak", "relaxed", "acquire", "release", "acq_rel"};
  return kNames.at(static_cast<std::size_t>(order));
}

inline std::string spelled(v1::MemoryScope scope) {
  constexpr std::array kNames{"none", "block", "device", "sys"};
  return kNames.at(static_cast<std::size_t>(scope));
}

inline std::string spelled(v1::Eviction eviction) {
  constexpr std::array kNames{"normal", "first", "last"};
  return kNames.at(static_cast<std::size_t>(eviction));
}

}  // namespace hocket::api
