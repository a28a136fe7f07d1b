// The IR: SSA values, ops and regions with structured control flow.
//
// A kernel owns its body, a region owns its ops, and an op owns its results and regions. Nothing moves in memory, so
// plain pointers name them all. Values do not list their users; a pass that needs those asks for Uses (ir/rewrite.hpp).
#pragma once

#include <list>
#include <memory>
#include <string>
#include <vector>

#include "ir/attributes.hpp"
#include "ir/diagnostic.hpp"
#include "ir/ops.hpp"
#include "ir/type.hpp"

namespace hocket {

struct Op;
struct Region;

struct Value {
  Type type;
  Op* op = nullptr;          // the op whose result this is, or
  Region* region = nullptr;  // the region whose argument it is
  int index = 0;             // among those results or arguments
  std::string name;          // the user's name for it, if any: any text, and not unique

  [[nodiscard]] DType dtype() const { return type.dtype; }
  [[nodiscard]] const Shape& shape() const { return type.shape; }
  [[nodiscard]] Op* made_by(Opcode opcode) const;  // `op` if it has this opcode, else null
  [[nodiscard]] Region* scope() const;             // the region that defines it
};

using Values = std::vector<Value*>;
using Types = std::vector<Type>;

Types types_of(const Values& values);

// The results of an op or the arguments of a region.
class OwnedValues {
 public:
  Value* add(Value value);
  void erase(int index);
  [[nodiscard]] Value* operator[](std::size_t index) const { return values_[index].get(); }
  [[nodiscard]] int size() const { return static_cast<int>(values_.size()); }
  [[nodiscard]] Values all(int from = 0) const;

 private:
  std::vector<std::unique_ptr<Value>> values_;
};

struct Region {
  Op* parent = nullptr;  // null for a kernel's body
  OwnedValues arguments;
  std::list<Op> ops;

  Value* add_argument(Type type, std::string name = {});
  [[nodiscard]] Op& yield();
  [[nodiscard]] const Op& yield() const;
  [[nodiscard]] bool encloses(const Region* inner) const;  // true of itself too
};

// Make ops with an Inserter (ir/inserter.hpp).
struct Op {
  Opcode opcode{};
  Values operands;
  OwnedValues results;
  Attributes attributes;
  std::vector<std::unique_ptr<Region>> regions;
  Location location;
  Region* parent = nullptr;
  std::list<Op>::iterator position;  // in parent->ops

  Value* add_result(Type type, std::string name = {});
  Region& add_region();
  void erase();

  [[nodiscard]] bool is(Opcode other) const { return opcode == other; }
  [[nodiscard]] bool has(Traits traits) const { return (info(opcode).traits & traits) != 0; }
  [[nodiscard]] std::string_view name() const { return info(opcode).name; }
  [[nodiscard]] Value* result() const { return results[0]; }
  [[nodiscard]] Region& body() const { return *regions[0]; }
};

// The parameters are the arguments of the body: scalars and pointers. Each has attributes, which hold what the
// launch has promised of it:
//   divisible_by  of an integer's value, or of a pointer's address in bytes
//   nonnegative   of an integer
//   alias         of a pointer: its class. Arrays of different classes do not overlap.
//   array         of a pointer: the name of the user's parameter, for messages
// The kernel's own attributes are the user's hints: num_ctas, occupancy, opt_level and num_worker_warps.
struct Kernel {
  std::string name;
  Levels level = kTile;
  Location location;
  Attributes attributes;
  std::unique_ptr<Region> body = std::make_unique<Region>();
  std::vector<Attributes> promises;  // for each parameter

  Value* add_parameter(Type type, std::string name, Attributes promised = {});
  [[nodiscard]] bool is_parameter(const Value* value) const { return value->region == body.get(); }
};

}  // namespace hocket
