#include "runtime/accessed.hpp"

#include <algorithm>
#include <unordered_set>

#include "ir/access.hpp"
#include "ir/rewrite.hpp"

namespace hocket {

// Follows the base of every such view back to the pointers that it may have come from.
Accessed::Accessed(const Kernel& kernel, Traits how) : parameters_(kernel.body->arguments.size()) {
  Values pending;
  for (const Op* op : all_ops(*kernel.body)) {
    if (op->has(how) && Access::matches(*op)) pending.push_back(Access(*op).view.base());
  }
  std::unordered_set<const Value*> seen;
  while (!pending.empty()) {
    const Value* pointer = pending.back();
    pending.pop_back();
    if (pointer->type.kind != Kind::Pointer || !seen.insert(pointer).second) continue;
    if (kernel.is_parameter(pointer)) {
      parameters_[pointer->index] = true;
    } else if (const Op* op = pointer->made_by(Opcode::ToPointer)) {
      list_classes_.push_back(op->attributes.integer("alias"));
    } else {
      const Values sources =
          pointer->op != nullptr && pointer->op->regions.empty() ? pointer->op->operands : incoming(pointer);
      pending.insert(pending.end(), sources.begin(), sources.end());
    }
  }
}

bool Accessed::includes(const ArrayArgument& argument) const {
  if (!argument.is_list) return parameters_[argument.parameter];
  return std::find(list_classes_.begin(), list_classes_.end(), argument.alias) != list_classes_.end();
}

}  // namespace hocket
