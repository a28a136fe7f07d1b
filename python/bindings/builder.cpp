// The Builder and the operations of the language, for the Python front end.
#include "ir/builder/builder.hpp"

#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "bindings.hpp"
#include "explicit/admit.hpp"
#include "ir/builder/mapping.hpp"
#include "ir/builder/parameters.hpp"
#include "ir/builder/typing.hpp"

namespace hocket::language {
namespace {

using namespace nb::literals;

// The kernel owns its values and ops, and Python only names them.
constexpr auto kBorrow = nb::rv_policy::reference;

std::vector<std::tuple<std::string, int, int>> call_chain(const Location& location) {
  std::vector<std::tuple<std::string, int, int>> chain;
  for (const Location* place = &location; place != nullptr; place = place->caller.get()) {
    chain.emplace_back(place->file, place->line, place->column);
  }
  return chain;
}

// nanobind cannot bind Op itself, which claims to be copyable as any holder of a vector does.
struct OpHandle {
  Op* op;
};

// Nor can it bind a Region.
struct RegionHandle {
  Region* region;
};

using AttributeMap = std::map<std::string, Attribute>;

AttributeMap map_of(const Attributes& attributes) { return {attributes.begin(), attributes.end()}; }

// For reading a finished kernel.
void bind_regions(nb::module_& module) {
  nb::class_<RegionHandle> regions(module, "Region");
  nb::class_<OpHandle>(module, "Op")
      .def(
          "argument", [](OpHandle of, int index) { return of.op->body().arguments[index]; }, kBorrow)
      .def_prop_ro("name", [](OpHandle of) { return of.op->name(); })
      .def_prop_ro("attributes", [](OpHandle of) { return map_of(of.op->attributes); })
      .def_prop_ro(
          "operands", [](OpHandle of) { return of.op->operands; }, kBorrow)
      .def_prop_ro(
          "results", [](OpHandle of) { return of.op->results.all(); }, kBorrow)
      .def_prop_ro("regions", [](OpHandle of) {
        std::vector<RegionHandle> handles;
        for (const auto& region : of.op->regions) handles.push_back({region.get()});
        return handles;
      });
  regions.def_prop_ro(
             "arguments", [](RegionHandle of) { return of.region->arguments.all(); }, kBorrow)
      .def_prop_ro("ops", [](RegionHandle of) {
        std::vector<OpHandle> handles;
        for (Op& op : of.region->ops) handles.push_back({&op});
        return handles;
      });
  module.def("float_of_bits", [](DType dtype, std::int64_t bits) { return decode(float_format(dtype), bits); });
  module.def("body_of", [](const Kernel& kernel) { return RegionHandle{kernel.body.get()}; });
  module.def("attributes_of", [](const Kernel& kernel) { return map_of(kernel.attributes); });
}

void bind_data(nb::module_& module) {
  nb::enum_<Opcode> opcodes(module, "Opcode");
#define OP(opcode, ...) opcodes.value(#opcode, Opcode::opcode);
#include "ir/ops.def"
#undef OP

  nb::class_<Location>(module, "Location")
      .def(nb::init<std::string, int, int>())
      .def("chain", call_chain)
      .def("inlining", [](const Location& caller, std::string file, int line) {
        return Location{std::move(file), line, 1, std::make_shared<const Location>(caller)};
      });
  nb::class_<Value>(module, "Value")
      .def_rw("name", &Value::name)
      .def_prop_ro("dtype", &Value::dtype)
      .def_prop_ro("shape", &Value::shape)
      .def_prop_ro("is_pointer", [](const Value& value) { return value.type.kind == Kind::Pointer; })
      .def_prop_ro("is_future", [](const Value& value) { return value.type.kind == Kind::Future; })
      .def_prop_ro(
          "number", [](Value* value) { return number_of(value); },
          nb::sig("def number(self) -> bool | int | float | None"));
  nb::class_<Type>(module, "Type").def(nb::new_(&Type::tile));

  nb::class_<MathOptions>(module, "MathOptions").def(nb::init<std::string, bool, bool>());
  nb::class_<AccessOptions>(module, "AccessOptions")
      .def(nb::init<bool, std::string, std::string, std::optional<std::int64_t>, bool, std::string,
                    std::optional<std::int64_t>>());
  nb::class_<Array>(module, "ArrayParts")
      .def(nb::init<Value*, Values, Values, Values>())
      .def_ro("base", &Array::base, kBorrow)
      .def_ro("origins", &Array::origins, kBorrow)
      .def_ro("extents", &Array::extents, kBorrow)
      .def_ro("strides", &Array::strides, kBorrow);
  nb::class_<Dimension>(module, "Dimension").def(nb::init<std::optional<std::int64_t>, std::int64_t, bool>());
  nb::class_<ArrayFacts>(module, "ArrayFacts")
      .def(nb::init<DType, DType, std::vector<Dimension>, std::vector<Dimension>, std::int64_t, std::int64_t>());
  nb::class_<List>(module, "ListParts")
      .def(nb::init<Value*, Value*>())
      .def_ro("records", &List::records, kBorrow)
      .def_ro("length", &List::length, kBorrow);
  nb::class_<Selection>(module, "Selection").def_ro("shape", &Selection::shape);
  module.def("describe", describe);
  module.def("dtype_of", dtype_of);
}

Kernel finish(Builder& b) {
  Kernel kernel = b.finish();
  if (kernel.level == kTemporal) admit(kernel);
  return kernel;
}

void bind_structure(nb::class_<Builder>& builder) {
  builder.def(nb::init<std::string, const Location&>())
      .def("finish", finish)
      .def_prop_rw(
          "location", [](Builder& b) { return b.location(); },
          [](Builder& b, const Location& location) { b.location() = location; }, nb::rv_policy::move)
      .def("locate",
           [](Builder& b, int line, int column) {
             b.location().line = line;
             b.location().column = column;
           })
      .def("check_shape", &Builder::check_shape)
      .def("typed", &Builder::typed, kBorrow)
      .def("promise_settled", &Builder::promise_settled)
      .def("effect", [](Builder& b, Opcode opcode) { b.op(opcode, {}); })
      .def("branch", [](Builder& b, Value* condition) { return OpHandle{&b.branch(condition)}; })
      .def("for_loop",
           [](Builder& b, const Operand& start, const Operand& stop, const Operand& step,
              std::optional<std::int64_t> unroll) { return OpHandle{&b.for_loop(start, stop, step, unroll)}; })
      .def("while_loop", [](Builder& b, Value* condition) { return OpHandle{&b.while_loop(condition)}; })
      .def("role", [](Builder& b, const std::string& name, std::int64_t warps,
                      std::optional<std::int64_t> registers) { return OpHandle{&role(b, name, warps, registers)}; })
      .def("block_loop",
           [](Builder& b, const std::map<std::string, std::int64_t>& order) {
             Attributes attributes;
             for (const auto& [name, value] : order) attributes.set(name, value);
             return OpHandle{&block_loop(b, attributes)};
           })
      .def("enter", [](Builder& b, OpHandle of, int region) { b.enter(*of.op->regions.at(region)); })
      .def("leave", &Builder::leave)
      .def_prop_ro("nesting", &Builder::nesting)
      .def("sees", &Builder::sees)
      .def(
          "merge", [](Builder& b, OpHandle branch, Value* x, Value* y) { return b.merge(*branch.op, x, y); },
          "branch"_a, "if_true"_a.none(), "if_false"_a.none(), kBorrow)
      .def(
          "carry", [](Builder& b, OpHandle loop, Value* initial) { return b.carry(*loop.op, initial); }, kBorrow)
      .def(
          "carry_on",
          [](Builder& b, Value* argument, Value* next) {
            Value* result = b.carry_on(argument, next);
            return result != nullptr ? std::optional(result) : std::nullopt;
          },
          kBorrow)
      .def(
          "last", [](Builder& b, OpHandle loop, Value* inner) { return b.last(*loop.op, inner); }, kBorrow)
      .def("repeat_if", [](Builder& b, OpHandle loop, Value* condition) { b.repeat_if(*loop.op, condition); });
}

void bind_operations(nb::class_<Builder>& builder) {
#define BIND(function) builder.def(#function, function, kBorrow)
  BIND(scalar_parameter);
  BIND(convert);
  BIND(as_integer_scalar);
  BIND(unary);
  BIND(binary);
  builder.def("fma", language::fma, kBorrow);  // <cmath> has one too
  BIND(operand_dtype);
  BIND(where);
  BIND(is_nan);
  BIND(sigmoid);
  BIND(derivative);
  BIND(add_gradient);
  BIND(call_elementwise);
  BIND(astype);
  BIND(bitcast);
  BIND(assume_divisible_by);
  BIND(full);
  BIND(arange);
  BIND(from_elements);
  BIND(reshape);
  BIND(expand_dims);
  BIND(broadcast_to);
  BIND(permute);
  BIND(swap_axes);
  BIND(cat);
  BIND(slice_tile);
  BIND(extract);
  BIND(insert);
  BIND(pack_to_bytes);
  BIND(unpack_from_bytes);
  BIND(reduce);
  BIND(scan);
  BIND(reduce_with);
  BIND(scan_with);
  BIND(index_of);
  builder.def("sort", language::sort, kBorrow);
  BIND(take_along_axis);
  BIND(philox);
  BIND(random_bits);
  builder.def("rand", language::rand, kBorrow);
  BIND(randn);
  BIND(mma);
  BIND(matmul);
  BIND(mma_scaled);
  BIND(num_tiles);
  BIND(load);
  BIND(padding_of);
  BIND(store);
  BIND(atomic);
  BIND(grid_query);
  BIND(print_formatted);
  BIND(assert_that);
  BIND(channel);
  BIND(put);
  builder.def("get", language::get, kBorrow);
  BIND(skip);
  BIND(consumed);
  builder.def("copy", language::copy, kBorrow);
  BIND(load_async);
  BIND(mma_async);
  builder.def("wait", language::wait, kBorrow);
#undef BIND
  builder.def("array_parameter", array_parameter)
      .def("list_parameter", list_parameter)
      .def("list_item", list_item)
      .def("slice", slice)
      .def("as_bytes", as_bytes)
      .def("select_tile", select_tile)
      .def("select_elements", select_elements)
      .def("select_slices", select_slices)
      .def("select_offsets", select_offsets);
}

}  // namespace
}  // namespace hocket::language

void hocket::bind_builder(nb::module_& module) {
  language::bind_data(module);
  language::bind_regions(module);
  nb::class_<Builder> builder(module, "Builder");
  language::bind_structure(builder);
  language::bind_operations(builder);
}
