#include "api/variables.hpp"

#include <fmt/format.h>

#include <utility>

#include "ir/access.hpp"
#include "ir/builder/typing.hpp"

namespace hocket::api {

Variables::Id Variables::declare(Value* value) {
  variables_.push_back({value, innermost_});
  return variables_.size() - 1;
}

Value* Variables::read(Id id) { return touch(id).value; }

void Variables::write(Id id, Value* value) {
  Variable& variable = touch(id);
  for (std::size_t scope = innermost_; scope != variable.scope; scope = scopes_[scope].parent) {
    if (scopes_[scope].sealed == nullptr) continue;
    builder_.fail(ErrorKind::Syntax,
                  fmt::format("{} cannot assign a variable that is declared outside it", scopes_[scope].sealed),
                  "declare a variable inside it");
  }
  variable.value = value;
  variable.assigned = builder_.location();
}

// Whatever took its place is a new variable, which the next step would not see.
void Variables::destroy(Id id) {
  const std::size_t scope = variables_[id].scope;
  if (scope != innermost_ && scopes_[scope].is_open && !destroyed_early_) destroyed_early_ = builder_.location();
}

Variables::Variable& Variables::touch(Id id) {
  Variable& variable = variables_[id];
  if (!scopes_[variable.scope].is_open) {
    builder_.type_error("this tile was declared in a loop, a branch or a role that has ended",
                        "declare it before that, and assign it inside");
  }
  bring_into(innermost_, id);
  return variable;
}

// From the outside in, since an inner loop starts from the outer one's argument.
void Variables::bring_into(std::size_t scope, Id id) {
  Variable& variable = variables_[id];
  if (scope == variable.scope || scopes_[scope].touched.contains(id)) return;
  bring_into(scopes_[scope].parent, id);
  Change& change = scopes_[scope].touched[id] = {.before = variable.value};
  Op* op = scopes_[scope].op;
  if (op != nullptr && Loop::matches(*op) && variable.value != nullptr) {
    variable.value = change.argument = builder_.carry(*op, variable.value);
  }
}

std::size_t Variables::open(Op* op, const char* sealed) {
  scopes_.push_back({.op = op, .sealed = sealed, .parent = innermost_});
  return innermost_ = scopes_.size() - 1;
}

Variables::Changes Variables::close(std::size_t scope) {
  require_innermost(scope);
  Changes changes = std::move(scopes_[scope].touched);
  for (auto& [id, change] : changes) change.after = std::exchange(variables_[id].value, change.before);
  scopes_[scope].is_open = false;
  innermost_ = scopes_[scope].parent;
  return changes;
}

// A variable that held nothing before the loop holds nothing after it, since the loop may run no times.
void Variables::carry_out(const Changes& changes) {
  for (const auto& [id, change] : changes) {
    if (change.argument == nullptr) continue;
    require_alike(id, change.before, change.after, "before the loop", "at the end of its body");
    if (Value* result = builder_.carry_on(change.argument, change.after)) variables_[id].value = result;
  }
}

void Variables::merge(Op& branch, const Changes& if_true, const Changes& if_false) {
  Changes either = if_true;
  either.insert(if_false.begin(), if_false.end());
  for (const auto& [id, change] : either) {
    Value* x = if_true.contains(id) ? if_true.at(id).after : change.before;
    Value* y = if_false.contains(id) ? if_false.at(id).after : change.before;
    if (x == y || x == nullptr || y == nullptr) {
      variables_[id].value = x == y ? x : nullptr;
    } else {
      require_alike(id, x, y, "if the condition holds", "if not");
      variables_[id].value = builder_.merge(branch, x, y);
    }
  }
}

void Variables::finish() const {
  require_innermost(0);
  if (!destroyed_early_) return;
  throw Error(ErrorKind::Syntax, *destroyed_early_,
              "a tile is destroyed in a loop, a branch or a role, but was declared before it",
              "assign to the tile; a container that grows, or that is assigned as a whole, destroys its tiles");
}

void Variables::require_innermost(std::size_t scope) const {
  if (scope == innermost_) return;
  const Op* op = scopes_[innermost_].op;
  throw Error(ErrorKind::Syntax, op != nullptr ? op->location : builder_.location(),
              "a break, a return or an exception has left this body, which has to be recorded to its end",
              "to end a loop early as the kernel runs, use ct::while_");
}

void Variables::require_alike(Id id, Value* x, Value* y, const char* where_x, const char* where_y) const {
  if (y != nullptr && x->dtype() == y->dtype() && x->shape() == y->shape()) return;
  const auto text = [](Value* value) { return value != nullptr ? describe(value) : "nothing"; };
  throw Error(
      ErrorKind::Type, variables_[id].assigned,
      fmt::format("the variable that is assigned here holds {} {}, but {} {}", text(x), where_x, text(y), where_y),
      "give both one dtype and shape, or use another variable");
}

}  // namespace hocket::api
