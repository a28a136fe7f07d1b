// Builds the IR of a user's kernel: tile IR, or temporal IR as soon as it uses a role, a channel or a future.
//
// The Builder holds the kernel, the place where ops go and the source location. The operations of the language are
// functions over it (operations.hpp), which apply the typing rules (typing.hpp) and throw an Error at the current
// location where one is broken. Whatever they accept is valid IR within the limits below.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "ir/inserter.hpp"

namespace hocket {

inline constexpr std::int64_t kMaxTileSize = std::int64_t{1} << 20;  // elements
inline constexpr int kMaxTileRank = 16;
inline constexpr int kMaxOps = 100'000;
inline constexpr int kMaxUnroll = 64;
inline constexpr int kMaxNesting = 128;  // regions within regions

// A value, or a loose constant: a number that has no dtype yet. The uint64_t is for those past the range of int64_t.
using Operand = std::variant<Value*, bool, std::int64_t, std::uint64_t, double>;
using Operands = std::vector<Operand>;

bool is_loose(const Operand& x);
DType dtype_of(const Operand& x);  // for a loose constant, the dtype that it takes if nothing gives it one
Shape shape_of(const Operand& x);
std::optional<Operand> number_of(const Operand& x);  // a loose or typed scalar constant, as a loose one
std::optional<std::int64_t> integer_of(const Operand& x);

class Builder {
 public:
  Builder(std::string name, const Location& location);

  Value* parameter(Type type, std::string name, Attributes promised);
  void promise_settled(const Value* pointer);  // no kernel that may still be running writes this parameter's array
  Kernel finish();                             // removes what is dead; the Builder is then spent

  [[nodiscard]] bool is_temporal() const { return kernel_.level == kTemporal; }
  Location& location() { return open_.back().location; }
  [[noreturn]] void fail(ErrorKind kind, std::string message, std::string help = {}) const;
  [[noreturn]] void type_error(std::string message, std::string help = {}) const;
  void check_shape(const Shape& shape) const;
  void set_unroll(Attributes& attributes, std::optional<std::int64_t> factor) const;

  // These check the limits, but not the typing rules.
  Op& op(Opcode opcode, Values operands, const Types& results = {}, Attributes attributes = {});
  Value* value(Opcode opcode, Values operands, const Type& type, Attributes attributes = {});

  // States a rule: least <= x <= most. A breach that is sure to be reached is an error here. Otherwise the interpreter
  // checks it, and compiled code trusts it. It does not count as an operation.
  void require_within(const Operand& x, const Operand& least, const Operand& most, std::string_view what,
                      std::string_view help);

  // A loose constant, converted as a cast would. Equal constants are one value, which can be used anywhere.
  Value* constant(const Operand& number, DType dtype);
  Value* typed(const Operand& x);  // x, or a constant of its default dtype
  Value* zeros(const Type& type);

  // Control flow. An op is made with empty regions, each is filled between `enter` and `leave`, and its results are
  // added afterwards, when it is known what has to come out.
  Op& branch(Value* condition);
  Op& for_loop(const Operand& start, const Operand& stop, const Operand& step, std::optional<std::int64_t> unroll = {});
  Op& while_loop(Value* condition);
  Region& add_region(Op& op);
  void enter(Region& region);
  void leave();
  [[nodiscard]] int nesting() const { return static_cast<int>(open_.size()) - 1; }
  [[nodiscard]] bool sees(const Value* value) const;  // whether it can be used here

  // A new result of a branch. A null operand stands for any value: nobody will read the result on that path.
  Value* merge(Op& branch, Value* if_true, Value* if_false);

  // Adds a value to those that a loop carries, and gives its argument in the body.
  Value* carry(Op& loop, Value* initial);
  // Sets what the argument is in the next iteration, and gives the loop's result: null if it never changes.
  Value* carry_on(Value* argument, Value* next);
  // A new result of a loop: what `inner` was in the last iteration, or zero if there was none.
  Value* last(Op& loop, Value* inner);
  // The loop ends after an iteration in which `condition` is false. This makes a `for` a `while`.
  void repeat_if(Op& loop, Value* condition);

 private:
  void count_op();
  Value* zeros_before(Op& next, const Type& type);
  void rewrite_as_while(Op& loop, Value* condition);

  Kernel kernel_;
  std::vector<Inserter> open_;  // one for each region that is being filled, the innermost last
  int ops_ = 0;
  std::map<std::pair<DType, std::int64_t>, Value*> constants_;  // by their bits
  std::map<const Value*, Value*> replaced_;                     // applied by `finish`
  std::vector<std::pair<Op*, Value*>> broken_loops_;            // each `for` that has a condition too
};

}  // namespace hocket
