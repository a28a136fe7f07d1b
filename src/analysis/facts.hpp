// What is known of each integer, bool and pointer before the kernel runs.
//
// Integers wrap, so a range that may overflow says nothing, and only powers of two survive as divisors.
#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <unordered_map>
#include <unordered_set>

#include "analysis/interval.hpp"
#include "ir/kernel.hpp"

namespace hocket {

inline constexpr std::int64_t kAnyDivisor = std::int64_t{1} << 30;  // stands for every larger one, and divides 0

// The longest run of elements that the facts along an axis speak of. It is the most that one access can move.
inline constexpr std::int64_t kLongestRun = 16;

struct Fact {
  // How the elements go along one axis of a tile. Runs start at multiples of their length.
  struct Along {
    std::int64_t constant = 1;  // elements are equal within runs of this length; kAnyDivisor if along the whole axis
    std::int64_t ramp = 0;      // if not 0, elements count up by one within runs, from a multiple of this
    std::int64_t rising = 0;    // the length of those runs, at most kLongestRun

    bool operator==(const Along&) const = default;
    // The runs in which they count up from a multiple of the run's own length, or 0.
    [[nodiscard]] std::int64_t aligned() const { return ramp < rising ? ramp : rising; }
  };

  std::int64_t min = std::numeric_limits<std::int64_t>::min();
  std::int64_t max = std::numeric_limits<std::int64_t>::max();
  std::int64_t divisor = 1;  // of every element; of a pointer, in bytes
  std::vector<Along> axes;
  bool may_wrap = true;     // in the arithmetic op that makes the value, if one does
  bool is_assumed = false;  // its range rests on what is assumed of that op

  bool operator==(const Fact&) const = default;
  [[nodiscard]] Interval range() const { return {min, max}; }
  [[nodiscard]] Along along(int axis) const { return axes.empty() ? Along{kAnyDivisor, 0} : axes[axis]; }
};

// What to take for granted of some ops on i32. See assumptions.hpp.
struct Assumed {
  std::unordered_set<const Op*> exact;        // sums, differences and products do not wrap, if they could only upward
  std::unordered_set<const Op*> nonnegative;  // differences are not negative, if their operands are not
};

class Facts {
 public:
  explicit Facts(const Kernel& kernel, Assumed assumed = {});

  [[nodiscard]] const Fact& of(const Value* value) const { return facts_.at(value); }
  [[nodiscard]] std::int64_t divisor(const Value* value) const { return of(value).divisor; }
  [[nodiscard]] bool nonnegative(const Value* value) const { return of(value).min >= 0; }

 private:
  bool visit(const Op& op);
  bool carry(const Value* argument);
  [[nodiscard]] std::optional<Interval> range_of_sum(const Value* argument) const;
  [[nodiscard]] Fact merged(const Value* value) const;
  [[nodiscard]] Fact derive(const Op& op) const;

  std::int64_t longest_axis_;  // of the grid
  Assumed assumed_;
  std::unordered_map<const Value*, Fact> facts_;
  std::unordered_map<const Value*, int> growths_;  // of the range of each carried value
};

// The largest power of two that divides `value`, up to kAnyDivisor.
std::int64_t power_of_two_in(std::int64_t value);

}  // namespace hocket
