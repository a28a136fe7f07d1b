#include "api/parameters.hpp"

#include <fmt/format.h>

#include <functional>
#include <stdexcept>

#include "api/spelling.hpp"

namespace hocket::api {
namespace {

using v1::detail::Bits;
using v1::detail::Passed;
using v1::detail::Received;
using v1::detail::WideArray;

constexpr int kRecordAlignment = 8;
constexpr int kRecordAlias = -1;

template <class... Cases>
struct Overloaded : Cases... {
  using Cases::operator()...;
};

template <std::integral T>
constexpr DType kIntegerDType = std::same_as<T, bool> ? DType::Bool
                                : sizeof(T) == 4      ? DType::I32
                                                      : DType::I64;

Value* scalar_parameter(Builder& b, DType dtype, std::string name, std::int64_t divisible_by, bool nonnegative) {
  Attributes promised;
  if (divisible_by > 1) promised.set("divisible_by", divisible_by);
  promised.set_flag("nonnegative", nonnegative);
  return b.parameter(Type::scalar(dtype), std::move(name), std::move(promised));
}

Value* pointer_parameter(Builder& b, DType dtype, const std::string& name, std::int64_t alignment, std::int64_t alias) {
  return b.parameter(Type::of(Kind::Pointer, dtype), name,
                     {{"divisible_by", alignment}, {"alias", alias}, {"array", name}});
}

// `read` gives each extent and stride that is not constant, from its position among them all.
language::Array array_parts(Builder& b, const ArrayArgument& facts, Value* base,
                            const std::function<Value*(std::size_t position, const Dimension&)>& read) {
  const std::size_t rank = facts.axes.size();
  language::Array parts{.base = base, .origins = Values(rank, b.constant(0, facts.index_dtype))};
  for (std::size_t position = 0; position < 2 * rank; ++position) {
    const Dimension& known = position < rank ? facts.axes[position].extent : facts.axes[position - rank].stride;
    Value* part = known.constant ? b.constant(*known.constant, facts.index_dtype) : read(position, known);
    (position < rank ? parts.extents : parts.strides).push_back(part);
  }
  return parts;
}

v1::Array declare_array(Builder& b, const std::string& name, const ArrayArgument& facts) {
  Value* base = pointer_parameter(b, facts.arrays[0].dtype, name, facts.alignment, facts.alias);
  return array_of(array_parts(b, facts, base, [&](std::size_t position, const Dimension& known) {
    const std::size_t rank = facts.axes.size();
    return scalar_parameter(b, facts.index_dtype,
                            fmt::format("{}_{}{}", name, position < rank ? "extent" : "stride", position % rank),
                            known.divisible_by, known.nonnegative);
  }));
}

v1::ArrayList declare_list(Trace& trace, const std::string& name, const ArrayArgument& facts) {
  Value* records = pointer_parameter(trace.builder, DType::I64, name, kRecordAlignment, kRecordAlias);
  Value* length = scalar_parameter(trace.builder, DType::I32, name + "_length", 1, true);
  trace.lists.push_back({{records, length, 1 + (2 * std::ssize(facts.axes))}, &facts});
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
              return tile_of(scalar_parameter(b, kIntegerDType<T>, name, divisor, false));
            },
            [&](float) -> Received { return tile_of(scalar_parameter(b, DType::F32, name, 1, false)); },
            [&](Bits constant) -> Received { return constant; },
            [&](const v1::ArrayRef&) -> Received { return declare_array(b, name, *facts++); },
            [&](const WideArray&) -> Received { return declare_array(b, name, *facts++); },
            [&](const std::vector<v1::ArrayRef>&) -> Received { return declare_list(trace, name, *facts++); },
        },
        passed[i]));
  }
  return received;
}

language::Array list_element(Builder& b, const TracedList& list, const Operand& index) {
  const ArrayArgument& facts = *list.facts;
  language::ListItem item = list.item;
  item.index = index;
  Value* base = language::list_pointer(b, item, facts.arrays[0].dtype, facts.alias, facts.alignment);
  return array_parts(b, facts, base, [&](std::size_t position, const Dimension& known) {
    Value* word = language::list_integer(b, item, 1 + static_cast<std::int64_t>(position), facts.index_dtype);
    return language::assume_divisible_by(b, word, known.divisible_by);
  });
}

}  // namespace hocket::api
