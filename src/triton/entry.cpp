// The kernel's own function, and its parameters.

#include <limits>
#include <unordered_set>

#include "ir/verify.hpp"
#include "triton/reader.hpp"
#include "triton/triton.hpp"

namespace hocket::triton {
namespace {

const Operation& entry_of(const mlir::Module& module) {
  for (const Operation& function : module.functions) {
    const bool is_public = !function.has("sym_visibility") || function.text("sym_visibility") == "public";
    if (function.name == "tt.func" && is_public && !function.regions.empty() && !function.regions[0].empty())
      return function;
  }
  throw Error(ErrorKind::UnsupportedFeature, {}, "Triton's IR has no kernel in it");
}

const std::vector<mlir::Definition>& arguments_of(const Operation& function) {
  return function.regions[0][0].arguments;
}

// Adds the values that something is multiplied by, and those that they are copies of.
void find_multipliers(const mlir::Region& region, std::unordered_set<std::string>& found) {
  for (auto block = region.rbegin(); block != region.rend(); ++block) {
    for (auto op = block->operations.rbegin(); op != block->operations.rend(); ++op) {
      for (const mlir::Region& inner : op->regions) find_multipliers(inner, found);
      const bool copies = (op->name == "tt.splat" || op->name == "arith.extsi") && !op->results.empty();
      if (op->name == "arith.muli" || op->name.starts_with("tt.make_tensor_") ||
          (copies && found.contains(op->results[0].id)))
        found.insert(op->operands.begin(), op->operands.end());
    }
  }
}

Value* declare(Builder& b, const Parameter& parameter, const Argument& argument) {
  if (argument.constant) return b.constant(*argument.constant, parameter.dtype);
  Attributes promised;
  if (argument.divisible_by > 1) promised.set("divisible_by", argument.divisible_by);
  if (parameter.is_pointer) {
    promised.set("alias", argument.alias);
    promised.set("array", parameter.name);
    promised.set_flag("with_gaps");
    return b.parameter(Type::of(Kind::Pointer, parameter.dtype), parameter.name, promised);
  }
  promised.set_flag("nonnegative", argument.nonnegative);
  const DType passed = argument.is_narrowed ? DType::I32 : parameter.dtype;
  return convert(b, b.parameter(Type::scalar(passed), parameter.name, promised), parameter.dtype);
}

// A descriptor's extents and strides are the arguments that follow it.
Item described(Reader& r, const Values& values, std::size_t at, const SourceType& type, bool pads_with_nan) {
  const Shape& block = type.shape;
  if (at + (2 * block.size()) >= values.size()) r.refuse("a descriptor with no shape");
  const double padding = pads_with_nan ? std::numeric_limits<double>::quiet_NaN() : 0;
  Window window{values[at], r.i64(0), r.b.constant(padding, values[at]->dtype()), {}, type};
  for (std::size_t i = at + 1; i <= at + block.size(); ++i) {
    window.axes.push_back(
        {convert(r.b, values[i], DType::I64), convert(r.b, values[i + block.size()], DType::I64), r.i64(0)});
  }
  return window.item();
}

}  // namespace

std::vector<Parameter> parameters_of(const mlir::Module& module) {
  const Operation& entry = entry_of(module);
  Builder builder({}, module.origins[entry.origin].location);
  const Reader reader(module, builder);
  std::vector<Parameter> parameters;
  std::unordered_set<std::string> multipliers;
  find_multipliers(entry.regions[0], multipliers);
  std::size_t end_of_descriptor = 0;
  for (const mlir::Definition& argument : arguments_of(entry)) {
    const SourceType type = reader.type_of(argument);
    if (type.form == Form::Window) end_of_descriptor = parameters.size() + 1 + (2 * type.shape.size());
    const std::string& name = module.origins[argument.origin].name;
    parameters.push_back({name.empty() ? argument.id.substr(1, argument.id.find('#') - 1) : name, type.dtype,
                          type.form != Form::Tile,
                          parameters.size() < end_of_descriptor || multipliers.contains(argument.id)});
  }
  return parameters;
}

Kernel read(const mlir::Module& module, const std::vector<Argument>& arguments) {
  const Operation& entry = entry_of(module);
  const std::vector<Parameter> parameters = parameters_of(module);
  if (arguments.size() != parameters.size()) internal_error("a launch does not match its Triton kernel's parameters");
  Builder builder(entry.text("sym_name"), module.origins[entry.origin].location);
  Reader r(module, builder);
  Values values;
  for (std::size_t i = 0; i < parameters.size(); ++i) values.push_back(declare(builder, parameters[i], arguments[i]));
  Items items;
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    const SourceType type = r.type_of(arguments_of(entry)[i]);
    items.push_back(type.form == Form::Window     ? described(r, values, i, type, arguments[i].pads_with_nan)
                    : type.form == Form::Pointers ? pointers_at(r, values[i], {}).item()
                                                  : item_of(values[i]));
  }
  r.call(entry, items);
  Kernel kernel = builder.finish();
  kernel.attributes.set_flag("stores_keep_owners", !r.has_barrier);  // or they would race in Triton's own code
  kernel.attributes.set_flag(
      "evicts_from_l1");  // Inductor gives every load a hint, which as a policy for L2 only costs
  kernel.attributes.set_flag("may_start_early");
  settle_aliases(kernel);
  relax_unread_sums(kernel);
  verify(kernel);
  return kernel;
}

}  // namespace hocket::triton
