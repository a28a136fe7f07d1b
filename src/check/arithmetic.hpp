// The integer arithmetic of machine IR, on numbers.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "ir/kernel.hpp"

namespace hocket::checker {

bool is_integral(const Value* value);  // an integer or a bool, or a tile of them

// Whether the op is elementwise, on integral values alone.
bool is_integral_arithmetic(const Op& op);

// One element of such an op's result, as wrap() leaves it. Nothing for a division by zero.
std::optional<std::int64_t> calculate(const Op& op, std::span<const std::int64_t> operands);

std::int64_t floor_divide(std::int64_t x, std::int64_t y);

}  // namespace hocket::checker
