// PTX's scalar types.
//
// A register holds 64 bits whatever its type, and the bits above its width are arbitrary. So most integer instructions
// need not know their width, and the others `extend` their operands first.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "numeric/float_format.hpp"

namespace hocket::emulate {

struct Type {
  enum class Kind : uint8_t { Unsigned, Signed, Float };  // untyped bits and predicates count as unsigned

  Kind kind = Kind::Unsigned;
  uint8_t bits = 32;  // of one element
  FloatFormat format = FloatFormat::F32;
  uint8_t count = 1;  // 2 for the packed types, such as f16x2

  static std::optional<Type> named(std::string_view name);

  bool is_float() const { return kind == Kind::Float; }
  bool is_signed() const { return kind == Kind::Signed; }
  uint32_t size() const { return (bits * count + 7) / 8; }

  uint64_t truncate(uint64_t value) const { return value << (64 - bits) >> (64 - bits); }
  uint64_t extend(uint64_t value) const {
    return is_signed() ? static_cast<int64_t>(value << (64 - bits)) >> (64 - bits) : truncate(value);
  }
  uint64_t element(uint64_t packed, int index) const { return truncate(packed >> (index * bits)); }

  // For integers.
  bool less(uint64_t a, uint64_t b) const {
    return is_signed() ? static_cast<int64_t>(extend(a)) < static_cast<int64_t>(extend(b)) : extend(a) < extend(b);
  }
  uint64_t largest() const { return truncate(~uint64_t{0}) >> (is_signed() ? 1 : 0); }
  int64_t smallest() const { return is_signed() ? static_cast<int64_t>(~largest()) : 0; }
};

}  // namespace hocket::emulate
