// Which values can be one accumulator, that products add to in place.
#pragma once

#include <optional>
#include <unordered_map>

#include "ir/rewrite.hpp"

namespace hocket {

// A run of ops, by their numbers in the order of the text. Both ends belong to it.
struct Span {
  [[nodiscard]] bool meets(const Span& other) const { return first <= other.last && other.first <= last; }

  int first = 0;
  int last = 0;
};

// The values that a sum takes, from one product to the next and through loops and branches.
struct Accumulator {
  Values values;
  std::vector<Op*> products;  // in the order of the text
};

class Accumulators {
 public:
  explicit Accumulators(Region& region);

  [[nodiscard]] Span span_of(const Op& op) const { return spans_.at(&op); }  // with the ops inside it
  [[nodiscard]] Span span_of(const Accumulator& accumulator) const;          // in which any value may be alive

  // The sum that ends as `total`, if it starts from zero within total's region, only products add to it, and nothing
  // else reads it on the way.
  [[nodiscard]] std::optional<Accumulator> from_zero(Value* total) const;

  // Those whose values are all futures.
  [[nodiscard]] std::vector<Accumulator> of_futures() const;

 private:
  [[nodiscard]] std::optional<Accumulator> in_place(Values values) const;
  [[nodiscard]] bool is_alive_after(const Value* value, const Op& op) const;

  std::vector<Op*> ops_;
  Uses uses_;
  std::unordered_map<const Op*, Span> spans_;
};

// A sum that a role hands to another.
struct DeliveredSum {
  Op* put;
  Accumulator accumulator;
};

// The sums of a role that only multiplies borrowed tiles, and puts what they add up to. Its threads need hold no tile.
// Empty for any other role.
std::vector<DeliveredSum> sums_if_only_multiplying(Region& role);

}  // namespace hocket
