#include "ir/verify.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <memory_resource>
#include <unordered_map>
#include <unordered_set>

#include "ir/signature.hpp"
#include "ir/spelling.hpp"
#include "ir/typing.hpp"

namespace hocket {
namespace {

constexpr std::int64_t kMostElements = std::int64_t{1} << 48;  // so that no sum of sizes overflows
constexpr std::size_t kUsualValues = 2048;

void verify_operand_count(const Op& op) {
  std::size_t required = 0;
  std::size_t most = 0;
  bool unlimited = false;
  for_each_entry(info(op.opcode).operands, [&](SignatureEntry entry) {
    required += entry.is_optional() || entry.is_repeated() ? 0 : 1;
    most += 1;
    unlimited |= entry.is_repeated();
  });
  if (op.operands.size() >= required && (unlimited || op.operands.size() <= most)) return;
  reject(op, fmt::format("it takes the operands ({}), but has {}", info(op.opcode).operands, op.operands.size()));
}

void verify_attributes(const Op& op) {
  for_each_entry(info(op.opcode).attributes, [&](SignatureEntry entry) {
    if (entry.is_optional() || op.attributes.has(entry.name())) return;
    reject(op, fmt::format("it needs the attribute `{}`", entry.name()));
  });
  for (const auto& [name, value] : op.attributes) {
    const std::optional<SignatureEntry> entry = attribute_entry(op.opcode, name);
    if (!entry) reject(op, fmt::format("it takes no attribute `{}`", name));
    const auto* text = std::get_if<std::string>(&value);
    if (text == nullptr || entry->choices().empty() || entry->allows(*text)) continue;
    reject(op, fmt::format("`{}` must be one of: {}", name, entry->choices()));
  }
}

class Verifier {
 public:
  explicit Verifier(const Kernel& kernel) : kernel_(kernel) {}

  void run() {
    if (kernel_.level != kTile && kernel_.level != kTemporal && kernel_.level != kMachine) fail("it has no one level");
    if (kernel_.body->parent != nullptr) fail("its body has a parent");
    if (std::ssize(kernel_.promises) != kernel_.body->arguments.size()) fail("each parameter needs its promises");
    for (const Value* parameter : kernel_.body->arguments.all()) {
      if (parameter->type.is_scalar() || parameter->type.kind == Kind::Pointer) continue;
      fail("a parameter is a scalar or a pointer, not " + parameter->type.str());
    }
    region(*kernel_.body);
    if (!kernel_.body->yield().operands.empty()) fail("its body yields values");
    if (kernel_.level == kTemporal) verify_what_roles_share();
  }

 private:
  [[noreturn]] void fail(const std::string& rule) const {
    internal_error(fmt::format("invalid kernel `{}`: {}", kernel_.name, rule), kernel_.location);
  }

  [[noreturn]] void fail(const Op* owner, const std::string& rule) const {
    if (owner != nullptr) reject(*owner, rule);
    fail(rule);
  }

  // Makes the results of `op`, or the arguments of `region`, visible.
  void define(const OwnedValues& values, const Op* op, const Region* region) {
    const Op* owner = region != nullptr ? region->parent : op;
    for (int i = 0; i < values.size(); ++i) {
      const Value* value = values[i];
      const Type& type = value->type;
      if (value->op != op || value->region != region || value->index != i) fail(owner, "a value has a wrong owner");
      std::int64_t room = kMostElements;
      for (const std::int64_t extent : type.shape) {
        if (extent < 1) fail(owner, type.str() + " has an extent below 1");
        if ((room /= extent) == 0) fail(owner, type.str() + " has too many elements");
      }
      if (kernel_.level == kMachine && type.kind == Kind::Tile && type.rank() > 1) {
        fail(owner, "a tile of machine IR has rank 0 or 1, but this is " + type.str());
      }
      visible_.insert(value);
    }
  }

  void forget(const OwnedValues& values) {
    for (int i = 0; i < values.size(); ++i) visible_.erase(values[i]);
  }

  void region(const Region& region) {
    if (region.ops.empty() || !region.yield().is(Opcode::Yield)) fail(region.parent, "a region must end in a yield");
    define(region.arguments, nullptr, &region);
    for (const Op& inner : region.ops) {
      if (inner.parent != &region || &*inner.position != &inner) reject(inner, "it does not know its place");
      if (inner.is(Opcode::Yield) && &inner != &region.yield()) reject(inner, "it must be the last op of its region");
      op(inner);
    }
    forget(region.arguments);
    for (const Op& inner : region.ops) forget(inner.results);
  }

  void op(const Op& op) {
    if ((info(op.opcode).levels & kernel_.level) == 0) {
      reject(op, fmt::format("it may not stand in {} IR", level_name(kernel_.level)));
    }
    verify_operand_count(op);
    verify_attributes(op);
    for (std::size_t i = 0; i < op.operands.size(); ++i) {
      if (!visible_.contains(op.operands[i])) reject(op, fmt::format("operand {} is not defined where it is used", i));
    }
    if (op.is(Opcode::Role)) role_ = &op;
    for (const auto& inner : op.regions) {
      if (inner->parent != &op) reject(op, "a region has a wrong owner");
      region(*inner);
    }
    if (op.is(Opcode::Role)) role_ = nullptr;
    define(op.results, &op, nullptr);
    verify_typing(op, kernel_.level);
    if (op.is(Opcode::Put) || op.is(Opcode::Get)) channel_use(op);
  }

  void channel_use(const Op& op) {
    Types carried =
        types_of(op.is(Opcode::Put) ? Values(op.operands.begin() + 1, op.operands.end()) : op.results.all());
    for (Type& type : carried) {
      if (type.kind == Kind::Future) type.kind = Kind::Tile;
    }
    if (slot_types_.emplace(op.operands[0], carried).first->second != carried) {
      reject(op, "every put and get of a channel must have the same types");
    }
    if (op.is(Opcode::Put) && fillers_.emplace(op.operands[0], role_).first->second != role_) {
      reject(op, "only one role may fill a channel");
    }
  }

  void verify_what_roles_share() const {
    const auto& ops = kernel_.body->ops;
    if (std::ranges::none_of(ops, [](const Op& op) { return op.is(Opcode::Role); })) return;
    for (const Op& op : ops) {
      if (!op.is(Opcode::Role) && op.has(kReads | kWrites | kEffect))
        reject(op, "only pure ops may stand beside roles");
    }
  }

  const Kernel& kernel_;
  std::pmr::monotonic_buffer_resource memory_;
  std::pmr::unordered_set<const Value*> visible_{kUsualValues, &memory_};
  const Op* role_ = nullptr;
  std::unordered_map<const Value*, Types> slot_types_;
  std::unordered_map<const Value*, const Op*> fillers_;
};

}  // namespace

void verify(const Kernel& kernel) { Verifier(kernel).run(); }

}  // namespace hocket
