// Gives C++ variables the meaning that Python's have in a kernel: what a body assigns, its loop or branch carries.
//
// Python's front end reads off the syntax which names a loop assigns. C++ shows only a stream of reads and writes, and
// the read in `acc = mma(x, y, acc)` comes before anything says that `acc` will change. So the first time that a body
// touches a variable from outside, in any way, each loop in between starts to carry it. Those that turn out to be
// unchanged, the Builder replaces by their initial values when it finishes. One pass is enough.
//
// A variable is a number, and no C++ object is ever pointed to. Copying an object makes a new variable, and so does
// moving one: std::swap and std::exchange then come to plain reads and writes.
#pragma once

#include <cstddef>
#include <map>
#include <optional>
#include <vector>

#include "ir/builder/builder.hpp"

namespace hocket::api {

class Variables {
 public:
  using Id = std::size_t;

  struct Change {
    Value* before = nullptr;    // on the way in
    Value* argument = nullptr;  // what a loop's body sees instead
    Value* after = nullptr;     // at the end of the body
  };
  using Changes = std::map<Id, Change>;

  explicit Variables(Builder& builder) : builder_(builder) {}

  // A value is null while the variable holds nothing.
  Id declare(Value* value);
  Value* read(Id id);
  void write(Id id, Value* value);
  void destroy(Id id);

  // A scope follows a region of the op. One that is `sealed`, with its name for messages, lets no assignment out.
  std::size_t open(Op* op, const char* sealed = nullptr);
  // Gives each outer variable its old value back, and says what the scope did with it.
  Changes close(std::size_t scope);
  [[nodiscard]] Op& op_of(std::size_t scope) const { return *scopes_[scope].op; }

  // After `close`, these assign the op's results to the variables.
  void carry_out(const Changes& changes);
  void merge(Op& branch, const Changes& if_true, const Changes& if_false);

  // Throws for what a destructor, or a jump out of a body, could not report when it happened.
  void finish() const;

 private:
  struct Scope {
    Op* op = nullptr;
    const char* sealed = nullptr;
    std::size_t parent = 0;
    bool is_open = true;
    Changes touched;
  };
  struct Variable {
    Value* value = nullptr;
    std::size_t scope = 0;
    Location assigned;
  };

  Variable& touch(Id id);
  void bring_into(std::size_t scope, Id id);
  void require_innermost(std::size_t scope) const;
  void require_alike(Id id, Value* x, Value* y, const char* where_x, const char* where_y) const;

  Builder& builder_;
  std::vector<Variable> variables_;
  std::vector<Scope> scopes_ = std::vector<Scope>(1);  // the first is the kernel's
  std::size_t innermost_ = 0;
  std::optional<Location> destroyed_early_;
};

}  // namespace hocket::api
