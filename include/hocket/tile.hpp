// Tiles, and whatever can stand for one.
#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <source_location>
#include <type_traits>
#include <variant>
#include <vector>

#include "hocket/dtypes.hpp"

namespace hocket::v1 {

// A parameter of this type is left to its default: the line of the call, which errors and reports then name.
using Here = std::source_location;

class Tile;

namespace detail {

struct Access;  // the library's way in

// Names something that belongs to one run of a kernel's lambda.
struct Handle {
  std::uint64_t trace = 0;
  std::size_t index = 0;
};

// The library sees every variable made, assigned and destroyed. So it knows what a loop has to carry.
class Variable {
 public:
  Variable();
  explicit Variable(Handle handle) : handle_(handle) {}
  Variable(const Variable& other);
  Variable& operator=(const Variable& other);
  ~Variable();

  [[nodiscard]] Handle handle() const { return handle_; }

 private:
  Handle handle_;
};

template <class T>
concept Number = std::is_arithmetic_v<T> && sizeof(T) <= sizeof(std::uint64_t);

}  // namespace detail

// A kernel's parameter that is a plain C++ value. The kernel is compiled anew for each value that it is given.
template <class T>
  requires detail::Number<T> || std::is_enum_v<T>
struct Constant {
  T value;

  constexpr operator T() const { return value; }
};

// What operations take: a tile, or a loose number, which adopts the dtype of the tile that it meets. It is a type for
// parameters, and refers to its tile as a string_view does.
class TileLike {
 public:
  TileLike(const Tile& tile, Here here = Here::current());

  template <detail::Number T>
  TileLike(T number, Here here = Here::current()) : here_(here) {
    if constexpr (std::same_as<T, bool>) {
      value_ = number;
    } else if constexpr (std::floating_point<T>) {
      value_ = double{number};
    } else if constexpr (std::is_signed_v<T>) {
      value_ = std::int64_t{number};
    } else {
      value_ = std::uint64_t{number};
    }
  }

  template <detail::Number T>
  TileLike(Constant<T> constant, Here here = Here::current()) : TileLike(constant.value, here) {}

 private:
  friend detail::Access;
  std::variant<detail::Handle, bool, std::int64_t, std::uint64_t, double> value_;
  Here here_;
};

using Index = std::vector<TileLike>;

enum class RoundingMode : std::uint8_t { RN, RZ, RM, RP, RA, Full, Approx, RZI };

struct CastOptions {
  std::optional<RoundingMode> rounding_mode{};
};

// A variable that holds an array of elements, which is immutable. A scalar is a tile of shape {}.
//
// Tiles exist only while a kernel's lambda runs. They are assigned as Python's variables are: what the body of a
// `range`, `while_` or `if_` assigns is carried to the next step, and out of it.
class Tile {
 public:
  Tile() = default;  // holds nothing yet

  // A scalar: bool_, float32, or int32 if that holds it.
  template <detail::Number T>
  Tile(T number, Here here = Here::current()) : Tile(TileLike(number, here)) {}
  explicit Tile(TileLike x);

  [[nodiscard]] DType dtype(Here = Here::current()) const;
  [[nodiscard]] Shape shape(Here = Here::current()) const;
  [[nodiscard]] int ndim(Here = Here::current()) const;

  // Each of these is the function of its name in operations.hpp.
  [[nodiscard]] Tile astype(DType dtype, const CastOptions& options = {}, Here = Here::current()) const;
  [[nodiscard]] Tile reshape(const Shape& shape, Here = Here::current()) const;
  [[nodiscard]] Tile permute(const Shape& axes, Here = Here::current()) const;
  [[nodiscard]] Tile transpose(Here = Here::current()) const;
  [[nodiscard]] Tile transpose(int axis0, int axis1, Here = Here::current()) const;
  [[nodiscard]] Tile extract(const Index& index, const Shape& shape, Here = Here::current()) const;
  [[nodiscard]] Tile insert(const Index& index, TileLike value, Here = Here::current()) const;

  [[nodiscard]] Tile item(Here = Here::current()) const;  // the element of a tile that has just one, as a scalar

  explicit operator bool() const = delete;  // a tile is not known until the kernel runs: use if_, while_ or where

  // As in Python, `/` always gives floats, and `%` has the sign of its right operand.
  friend Tile operator+(TileLike x, TileLike y);
  friend Tile operator-(TileLike x, TileLike y);
  friend Tile operator*(TileLike x, TileLike y);
  friend Tile operator/(TileLike x, TileLike y);
  friend Tile operator%(TileLike x, TileLike y);
  friend Tile operator&(TileLike x, TileLike y);
  friend Tile operator|(TileLike x, TileLike y);
  friend Tile operator^(TileLike x, TileLike y);
  friend Tile operator<<(TileLike x, TileLike y);
  friend Tile operator>>(TileLike x, TileLike y);
  friend Tile operator==(TileLike x, TileLike y);
  friend Tile operator!=(TileLike x, TileLike y);
  friend Tile operator<(TileLike x, TileLike y);
  friend Tile operator<=(TileLike x, TileLike y);
  friend Tile operator>(TileLike x, TileLike y);
  friend Tile operator>=(TileLike x, TileLike y);
  friend Tile operator-(TileLike x);
  friend Tile operator~(TileLike x);

  Tile& operator+=(TileLike y);
  Tile& operator-=(TileLike y);
  Tile& operator*=(TileLike y);
  Tile& operator/=(TileLike y);
  Tile& operator%=(TileLike y);
  Tile& operator&=(TileLike y);
  Tile& operator|=(TileLike y);
  Tile& operator^=(TileLike y);
  Tile& operator<<=(TileLike y);
  Tile& operator>>=(TileLike y);

 private:
  friend detail::Access;
  explicit Tile(detail::Handle handle) : variable_(handle) {}

  detail::Variable variable_;
};

}  // namespace hocket::v1
