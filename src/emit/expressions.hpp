// Machine values as C++ expressions.
//
// A value is either held in a variable, or written out where it is used. Constants and rearrangements of registers are
// always written out, and so is a nameless step in the middle of one line of arithmetic.
//
// NVRTC spends as long on unrolling a loop as on dozens of calls, so a short tile is listed element by element. Narrow
// elements that only move are taken a register at a time, since it would take long to find that they can stay together.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <unordered_map>

#include "emit/spelling.hpp"
#include "ir/rewrite.hpp"

namespace hocket {

// How many elements share a register of a tile.
std::int64_t per_cell(DType dtype);

// The registers that a take picks, if it picks whole ones.
std::optional<Ints> cells_picked(const Op& take);

class Expressions {
 public:
  using ByIndex = std::function<std::string(const std::string& index)>;

  explicit Expressions(Region& body);

  // Whether it has no statement of its own.
  [[nodiscard]] bool is_written_out(const Value* value) const { return depths_.contains(value); }

  // The values with statements that its text reads: itself, unless it is written out.
  [[nodiscard]] std::vector<const Value*> sources(const Value* value) const;

  // Gives the value a new variable, or one that is there already.
  const std::string& declare(const Value* value) { return variables_[value] = names_.fresh(value->name); }
  void alias(const Value* value, const std::string& variable) { variables_[value] = variable; }
  std::string temporary(std::string_view wish) { return names_.fresh(wish); }

  // The variable of operand `value`, if `op` is the last to need it and may change it in place.
  [[nodiscard]] const std::string* reusable(const Value* value, const Op& op) const;
  [[nodiscard]] bool is_used(const Value* value) const { return !uses_.of(value).empty(); }
  [[nodiscard]] const Op* only_user(const Value* value) const { return uses_.only_user(value); }

  [[nodiscard]] std::string element(const Value* value, const std::string& index = "i") const;
  [[nodiscard]] std::string each(const Value* value) const;
  [[nodiscard]] std::string whole(const Value* value) const;

  // What a pure op computes: all of it, whether or not its result has a variable.
  [[nodiscard]] std::string definition(const Op& op) const;

  // The same for one element. If `is_by_element`, that is all there is to it.
  [[nodiscard]] std::string computed(const Op& op, const std::string& index) const;
  [[nodiscard]] static bool is_by_element(const Op& op);

  // Whether its definition would be no more than a loop over its elements.
  [[nodiscard]] bool is_a_loop(const Op& op) const;

  // A value of this type, each of whose elements takes so many calls.
  [[nodiscard]] static std::string made_of(const Type& type, std::int64_t calls, const ByIndex& element);

  // The register of that number, if the value's elements are narrow and lie in whole registers already.
  [[nodiscard]] std::optional<std::string> cell(const Value* value, const std::string& index = "i") const;

 private:
  [[nodiscard]] std::optional<int> depth_if_written_out(const Op& op) const;
  [[nodiscard]] std::optional<std::string> moved_cell(const Op& op, const std::string& index) const;
  [[nodiscard]] std::int64_t calls_in(const Op& op) const;

  Uses uses_;
  Names names_;
  std::unordered_map<const Value*, std::string> variables_;
  std::unordered_map<const Value*, int> depths_;  // of the values that are written out
};

}  // namespace hocket
