// The parameters that stand for a kernel's arguments, whichever language the kernel is written in.
//
// A launch passes one word for each, in the order in which they are made here (runtime/arguments.hpp).
#pragma once

#include "ir/builder/operations.hpp"
#include "ir/dimension.hpp"

namespace hocket::language {

// What a specialization may assume of an array, or of every array of a list. For e2m1 it counts bytes.
struct ArrayFacts {
  DType dtype = DType::F32;
  DType index_dtype = DType::I32;
  std::vector<Dimension> extents;
  std::vector<Dimension> strides;
  std::int64_t alignment = 1;  // of the address, in bytes
  std::int64_t alias = 0;      // arrays of different classes do not overlap
};

// Each array of a list is a record of 64-bit words: its address, all its extents and all its strides.
struct List {
  Value* records = nullptr;
  Value* length = nullptr;
};

Value* scalar_parameter(Builder& b, const std::string& name, DType dtype, std::int64_t divisible_by = 1);

// A pointer, then each extent that is not constant, then each such stride.
Array array_parameter(Builder& b, const std::string& name, const ArrayFacts& facts);

// A pointer to the records, and then their number.
List list_parameter(Builder& b, const std::string& name);
Array list_item(Builder& b, const List& list, const ArrayFacts& facts, const Operand& index);

}  // namespace hocket::language
