#include "api/parameters.hpp"

#include <fmt/format.h>

#include <stdexcept>

#include "api/spelling.hpp"

namespace hocket::api {
namespace {

using v1::detail::Bits;
using v1::detail::Passed;
using v1::detail::Received;
using v1::detail::WideArray;

template <class... Cases>
struct Overloaded : Cases... {
  using Cases::operator()...;
};

template <std::integral T>
constexpr DType kIntegerDType = std::same_as<T, bool> ? DType::Bool
                                : sizeof(T) == 4      ? DType::I32
                                                      : DType::I64;

language::ArrayFacts facts_of(const ArrayArgument& argument) {
  language::ArrayFacts facts{.dtype = argument.arrays[0].dtype,
                             .index_dtype = argument.index_dtype,
                             .alignment = argument.alignment,
                             .alias = argument.alias};
  for (const auto& [extent, stride] : argument.axes) {
    facts.extents.push_back(extent);
    facts.strides.push_back(stride);
  }
  return facts;
}

v1::Array declare_array(Builder& b, const std::string& name, const ArrayArgument& argument) {
  return array_of(language::array_parameter(b, name, facts_of(argument)));
}

v1::ArrayList declare_list(Trace& trace, const std::string& name, const ArrayArgument& argument) {
  trace.lists.push_back({language::list_parameter(trace.builder, name), facts_of(argument)});
  return Inside::make<v1::ArrayList>(trace.handle(trace.lists.size() - 1));
}

}  // namespace

Array inner_array(std::string_view name, const v1::ArrayRef& array) {
  if (!array.strides.empty() && array.strides.size() != array.shape.size()) {
    throw std::invalid_argument(
        fmt::format("argument `{}` has {} extents, but {} strides", name, array.shape.size(), array.strides.size()));
  }
  if (array.gpu && *array.gpu < 0) {
    throw std::invalid_argument(fmt::format("argument `{}` is on GPU {}, which cannot exist", name, *array.gpu));
  }
  Array inner{.address = reinterpret_cast<std::uint64_t>(array.data),
              .dtype = inner_dtype(array.dtype),
              .device = array.gpu.value_or(kHost),
              .writable = array.writable};
  inner.axes.resize(array.shape.size());
  std::uint64_t dense = 1;
  for (std::size_t axis = array.shape.size(); axis-- > 0; dense *= array.shape[axis]) {
    inner.axes[axis] = {array.shape[axis],
                        array.strides.empty() ? static_cast<std::int64_t>(dense) : array.strides[axis]};
  }
  return inner;
}

Arguments read_arguments(std::span<const std::string> names, std::span<const Passed> passed) {
  Arguments arguments;
  for (std::size_t i = 0; i < passed.size(); ++i) {
    const std::string& name = names[i];
    std::visit(Overloaded{
                   [&]<std::integral T>(T integer) { arguments.add_integer(kIntegerDType<T>, integer); },
                   [&](float real) { arguments.add_float(real); },
                   [&](Bits constant) { arguments.add_to_key(static_cast<std::int64_t>(constant.bits)); },
                   [&](const v1::ArrayRef& array) { arguments.add_array(name, inner_array(name, array), {}); },
                   [&](const WideArray& wide) {
                     arguments.add_array(name, inner_array(name, wide.array), {.index_dtype = DType::I64});
                   },
                   [&](const std::vector<v1::ArrayRef>& list) {
                     std::vector<Array> arrays;
                     for (const v1::ArrayRef& array : list) arrays.push_back(inner_array(name, array));
                     arguments.add_list(name, std::move(arrays), {});
                   },
               },
               passed[i]);
  }
  arguments.finish();
  return arguments;
}

std::vector<Received> declare_parameters(Trace& trace, std::span<const std::string> names,
                                         std::span<const Passed> passed, const Arguments& arguments) {
  Builder& b = trace.builder;
  std::vector<Received> received;
  auto facts = arguments.arrays().begin();
  for (std::size_t i = 0; i < passed.size(); ++i) {
    const std::string& name = names[i];
    received.push_back(std::visit(
        Overloaded{
            [&]<std::integral T>(T integer) -> Received {
              const std::int64_t divisor = std::same_as<T, bool> ? 1 : scalar_divisor(integer);
              return tile_of(language::scalar_parameter(b, name, kIntegerDType<T>, divisor));
            },
            [&](float) -> Received { return tile_of(language::scalar_parameter(b, name, DType::F32)); },
            [&](Bits constant) -> Received { return constant; },
            [&](const v1::ArrayRef&) -> Received { return declare_array(b, name, *facts++); },
            [&](const WideArray&) -> Received { return declare_array(b, name, *facts++); },
            [&](const std::vector<v1::ArrayRef>&) -> Received { return declare_list(trace, name, *facts++); },
        },
        passed[i]));
  }
  return received;
}

}  // namespace hocket::api
