#include "ir/builder/parameters.hpp"

#include <fmt/format.h>

#include <functional>

#include "ir/builder/nibble_arrays.hpp"
#include "ir/builder/typing.hpp"

namespace hocket::language {
namespace {

constexpr std::int64_t kRecordAlignment = 8;
constexpr std::int64_t kRecordAlias = -1;

Value* promised_scalar(Builder& b, const std::string& name, DType dtype, const Dimension& known,
                       bool is_stride = false) {
  Attributes promised;
  promised.set_flag("reversed", is_stride && !known.nonnegative);  // so no guard tries for its sign
  if (known.divisible_by > 1) promised.set("divisible_by", known.divisible_by);
  promised.set_flag("nonnegative", known.nonnegative);
  return b.parameter(Type::scalar(dtype), name, std::move(promised));
}

Value* pointer_parameter(Builder& b, const std::string& name, DType dtype, std::int64_t alignment, std::int64_t alias) {
  return b.parameter(Type::of(Kind::Pointer, dtype), name,
                     {{"divisible_by", alignment}, {"alias", alias}, {"array", name}});
}

// `read` gives each extent and stride that is not constant, from its position among them all.
Array whole_array(Builder& b, const ArrayFacts& facts, Value* base,
                  const std::function<Value*(std::int64_t position, const Dimension&)>& read) {
  Array array{.base = base};
  std::int64_t position = 0;
  const auto part = [&](const Dimension& known) {
    Value* value = known.constant ? b.constant(*known.constant, facts.index_dtype) : read(position, known);
    ++position;
    return value;
  };
  for (const Dimension& extent : facts.extents) array.extents.push_back(part(extent));
  for (const Dimension& stride : facts.strides) array.strides.push_back(part(stride));
  array.origins.assign(facts.extents.size(), b.constant(0, facts.index_dtype));
  return array;
}

}  // namespace

Value* scalar_parameter(Builder& b, const std::string& name, DType dtype, std::int64_t divisible_by) {
  return promised_scalar(b, name, dtype, {.divisible_by = divisible_by, .nonnegative = false});
}

Array array_parameter(Builder& b, const std::string& name, const ArrayFacts& facts) {
  if (facts.dtype == DType::E2M1) {
    ArrayFacts of_bytes = facts;
    of_bytes.dtype = DType::U8;
    return as_nibbles(b, array_parameter(b, name, of_bytes), facts.alias);
  }
  Value* base = pointer_parameter(b, name, facts.dtype, facts.alignment, facts.alias);
  return whole_array(b, facts, base, [&](std::int64_t position, const Dimension& known) {
    const std::int64_t rank = std::ssize(facts.extents);
    const std::string part = fmt::format("{}_{}{}", name, position < rank ? "extent" : "stride", position % rank);
    return promised_scalar(b, part, facts.index_dtype, known, /*is_stride=*/position >= rank);
  });
}

List list_parameter(Builder& b, const std::string& name) {
  return {pointer_parameter(b, name, DType::I64, kRecordAlignment, kRecordAlias),
          promised_scalar(b, name + "_length", DType::I32, {})};
}

Array list_item(Builder& b, const List& list, const ArrayFacts& facts, const Operand& index) {
  require_integer_scalar(b, index, "the index of a list");
  if (integer_of(index).value_or(0) < 0) b.type_error("the index of a list cannot be negative", "add len() to it");
  b.require_within(index, 0, binary(b, Opcode::Sub, list.length, 1), "the index of a list", "compare it with len()");
  Value* zero = b.typed(0);
  Value* words = b.typed(1 + (2 * std::ssize(facts.extents)));
  const Array records{list.records, {zero, zero}, {list.length, words}, {words, b.typed(1)}};
  const auto word = [&](std::int64_t number) {
    return load(b, select_elements(b, records, {index, number}, std::nullopt), 0, {});
  };
  Value* base = b.value(Opcode::ToPointer, {word(0)}, Type::of(Kind::Pointer, facts.dtype),
                        {{"alias", facts.alias}, {"divisible_by", facts.alignment}});
  return whole_array(b, facts, base, [&](std::int64_t position, const Dimension& known) {
    Value* part = convert(b, word(1 + position), facts.index_dtype);
    Attributes promised{{"divisible_by", known.divisible_by}};
    promised.set_flag("nonnegative", known.nonnegative);
    return b.value(Opcode::Assume, {part}, part->type, std::move(promised));
  });
}

}  // namespace hocket::language
