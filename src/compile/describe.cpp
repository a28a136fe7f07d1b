#include "compile/describe.hpp"

#include <algorithm>

#include "analysis/dependence.hpp"
#include "analysis/index.hpp"
#include "emit/emit.hpp"
#include "ir/rewrite.hpp"
#include "target/tensor_memory.hpp"

namespace hocket {
namespace {

int number(const Attributes& attributes, std::string_view name) { return static_cast<int>(attributes.integer(name)); }

LaunchValue at_launch(const Op& map, std::size_t operand, std::int64_t scale) {
  const std::int64_t word = map.attributes.has("list") ? map.attributes.ints("words")[operand] : -1;
  if (word >= 0) return {{scale, {static_cast<int>(word)}}};
  Value* value = map.operands[operand];
  if (value->op == nullptr) return {{scale, {value->index}}};
  const Affine polynomial = Indices([](const Value*) { return false; }).of(value).value();
  LaunchValue sum;
  for (const Monomial& term : polynomial.terms) {
    sum.push_back({term.coefficient * scale, {}});
    for (const Value* factor : term.factors) sum.back().parameters.push_back(factor->index);
  }
  return sum;
}

TensorMapPlan tensor_map_plan(const Op& map) {
  const Value* base = map.operands[0];
  const int bytes = byte_width(base->dtype());
  const DType bits = bytes == 1 ? DType::U8 : bytes == 2 ? DType::U16 : bytes == 4 ? DType::U32 : DType::U64;
  const DType element = map.attributes.has("numeric") && is_float(base->dtype()) ? base->dtype() : bits;
  TensorMapPlan plan{at_launch(map, 0, 1)[0].parameters[0], element, number(map.attributes, "swizzle"), {}};
  plan.list = static_cast<int>(map.attributes.integer("list", -1));
  if (map.attributes.has("tf32")) plan.element = DType::TF32;
  const Ints& box = map.attributes.ints("box");
  for (std::size_t k = 0; k < box.size(); ++k) {
    plan.axes.push_back({at_launch(map, 1 + (2 * k), 1), at_launch(map, 2 + (2 * k), bytes), static_cast<int>(box[k])});
  }
  if (!map.attributes.has("padded")) return plan;
  plan.element = DType::E2M1;
  plan.axes[0].extent = at_launch(map, 1, 2);
  plan.axes[0].box *= 2;
  return plan;
}

// One put and one get, neither of which repeats.
bool is_filled_once(const Value* ring, const Uses& uses) {
  const std::vector<Use>& slots = uses.of(ring);
  return slots.size() <= 2 && std::ranges::none_of(slots, [](const Use& use) { return is_in_loop(*use.op->parent); });
}

}  // namespace

Generated describe(const Kernel& machine) {
  Generated generated{.plan = {.entry = entry_name(machine),
                               .threads = kLanes * number(machine.attributes, "warps"),
                               .shared_bytes = number(machine.attributes, "shared_bytes"),
                               .persistent = machine.attributes.has("persistent"),
                               .cluster = static_cast<int>(machine.attributes.integer("cluster", 1)),
                               .cluster_axis = number(machine.attributes, "cluster_axis"),
                               .starts_early = machine.attributes.has("starts_early")},
                      .entry_registers = number(machine.attributes, "entry_registers")};
  const Uses uses(*machine.body);
  for (const Op& op : machine.body->ops) {
    const Attributes& own = op.attributes;
    if (op.is(Opcode::TensorMap)) generated.plan.tensor_maps.push_back(tensor_map_plan(op));
    if (own.has("channel")) {
      const std::int64_t bytes = own.integer("slot_bytes", own.integer("columns") * kTensorLanes * kCellBytes);
      generated.report.channels.push_back(
          {op.result()->name, number(own, "slots"), bytes, is_filled_once(op.result(), uses)});
    }
    if (!op.is(Opcode::Role)) continue;
    const std::string name(own.text("name"));
    generated.plan.roles.push_back({name, number(own, "first_warp"), number(own, "warps")});
    generated.report.roles.push_back({name, number(own, "warps"), number(own, "registers")});
  }
  if (generated.report.roles.size() == 1) generated.report.roles.clear();
  return generated;
}

}  // namespace hocket
