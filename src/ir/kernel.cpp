#include "ir/kernel.hpp"

#include <utility>

namespace hocket {

Op* Value::made_by(Opcode opcode) const { return op != nullptr && op->is(opcode) ? op : nullptr; }
Region* Value::scope() const { return op != nullptr ? op->parent : region; }

Types types_of(const Values& values) {
  Types types;
  for (const Value* value : values) types.push_back(value->type);
  return types;
}

Value* OwnedValues::add(Value value) {
  value.index = size();
  return values_.emplace_back(std::make_unique<Value>(std::move(value))).get();
}

void OwnedValues::erase(int index) {
  values_.erase(values_.begin() + index);
  for (int i = index; i < size(); ++i) values_[i]->index = i;
}

Values OwnedValues::all(int from) const {
  Values values;
  for (int i = from; i < size(); ++i) values.push_back(values_[i].get());
  return values;
}

Value* Region::add_argument(Type type, std::string name) {
  return arguments.add({.type = std::move(type), .region = this, .name = std::move(name)});
}

Op& Region::yield() { return ops.back(); }
const Op& Region::yield() const { return ops.back(); }

bool Region::encloses(const Region* inner) const {
  while (inner != this && inner->parent != nullptr) inner = inner->parent->parent;
  return inner == this;
}

Value* Op::add_result(Type type, std::string name) {
  return results.add({.type = std::move(type), .op = this, .name = std::move(name)});
}

Region& Op::add_region() {
  Region& region = *regions.emplace_back(std::make_unique<Region>());
  region.parent = this;
  return region;
}

void Op::erase() { parent->ops.erase(position); }

Value* Kernel::add_parameter(Type type, std::string name, Attributes promised) {
  promises.push_back(std::move(promised));
  return body->add_argument(std::move(type), std::move(name));
}

}  // namespace hocket
