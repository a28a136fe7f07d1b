#include "target/products.hpp"

#include <fmt/format.h>

#include <numeric>

namespace hocket {
namespace {

constexpr std::int64_t kMostAccumulators = 208;  // of a thread's 255 registers
constexpr std::int64_t kWidestInstruction = 256;

bool has_instruction(DType dtype) {
  switch (dtype) {
    case DType::F16:
    case DType::BF16:
    case DType::TF32:
    case DType::I8:
    case DType::U8:
    case DType::E4M3:
    case DType::E5M2: return true;
    default: return false;
  }
}

ProductPlan plan_warp_groups(const ProductShape& shape, int warps, int other_warps) {
  if (shape.m % 64 != 0) return {.reason = fmt::format("wgmma needs a multiple of 64 rows, not {}", shape.m)};
  if (warps % kWarpsPerGroup != 0) return {.reason = "wgmma needs whole warp groups"};

  const std::int64_t groups = warps / kWarpsPerGroup;
  ProductPlan plan{.unit = ProductUnit::WarpGroup, .down = std::gcd(groups, shape.m / 64)};
  if (shape.n % 64 == 0) plan.across = std::gcd(groups / plan.down, shape.n / 64);
  const std::int64_t columns = shape.n / plan.across;
  const std::int64_t registers = shape.batch * shape.m / plan.down * columns / 128;
  if (registers > kMostAccumulators || warps > 4 * kWarpsPerGroup) {
    return {.reason = fmt::format("the {}x{} result does not fit the registers that wgmma can use", shape.m, shape.n)};
  }
  const std::int64_t room = entry_registers(warps + other_warps) - kRegistersBesideInstruction;
  for (std::int64_t n = 8; n <= kWidestInstruction && n / 2 <= room; n += 8) {
    const bool exists = is_float(shape.dtype) || n <= 32 || n % 16 == 0;
    if (exists && columns % n == 0) plan.instruction_n = n;
  }
  return plan;
}

// Each warp reads its rows of A and its columns of B, so the squarest parts read least.
ProductPlan plan_warps(const ProductShape& shape, int warps, bool whole_rows) {
  ProductPlan best{.unit = ProductUnit::Warp};
  const auto cost = [&](const ProductPlan& plan) {
    return std::pair(-plan.down * plan.across,
                     whole_rows ? plan.across : (shape.m / plan.down) + (shape.n / plan.across));
  };
  for (std::int64_t down = 1; down <= warps; ++down) {
    if (warps % down != 0 || shape.m / 16 % down != 0) continue;
    const ProductPlan plan{.unit = ProductUnit::Warp, .down = down, .across = std::gcd(warps / down, shape.n / 8)};
    if (cost(plan) < cost(best)) best = plan;
  }
  return best;
}

}  // namespace

ProductShape::ProductShape(const Op& product) : dtype(product.operands[0]->dtype()) {
  const Shape& a = product.operands[0]->shape();
  batch = a.size() == 3 ? a[0] : 1;
  m = a[a.size() - 2];
  n = product.operands[1]->shape().back();
  k = a.back();
}

bool suits_tensor_cores(const ProductShape& shape) {
  return has_instruction(shape.dtype) && shape.m % 16 == 0 && shape.n % 8 == 0 &&
         shape.k * byte_width(shape.dtype) % kProductStepBytes == 0;
}

int consumer_registers(int warps, int blocks_per_sm) {
  constexpr int kOfLoader = 32;
  const int entry = entry_registers(warps + kWarpsPerGroup, blocks_per_sm);
  return blocks_per_sm > 1 ? entry : std::min(entry + ((entry - kOfLoader) * kWarpsPerGroup / warps), 255) / 8 * 8;
}

std::int64_t arithmetic_cycles(const Op& op, int warps) {
  const bool is_slow = op.opcode >= Opcode::Sqrt && op.opcode <= Opcode::Erf;
  if ((!op.has(kElementwise) && !op.is(Opcode::Reduce)) || !is_float(op.operands[0]->dtype())) return 0;
  return op.operands[0]->type.size() / (std::int64_t{kLanes} * warps) * (is_slow ? 8 : 3);
}

std::int64_t product_cycles(const ProductShape& shape, int warps) {
  constexpr std::int64_t kBytesMultipliedInCycle = 4096;
  const std::int64_t bytes = shape.batch * shape.m * shape.n * shape.k * byte_width(shape.dtype);
  return bytes / kBytesMultipliedInCycle * kWarpsPerGroup / warps;
}

ProductPlan plan_product(const Target& target, const ProductShape& shape, int warps, bool whole_rows, int other_warps) {
  if (!has_instruction(shape.dtype)) {
    return {.reason = fmt::format("tensor cores do not take {}{}", public_name(shape.dtype),
                                  shape.dtype == DType::F32 ? "; cast the operands to tfloat32 to use them" : "")};
  }
  if (!suits_tensor_cores(shape)) {
    return {.reason = fmt::format("tensor cores need M, N and K to be multiples of 16, 8 and {}, not {}, {} and {}",
                                  kProductStepBytes / byte_width(shape.dtype), shape.m, shape.n, shape.k)};
  }
  ProductPlan wide = target.hopper ? plan_warp_groups(shape, warps, other_warps) : ProductPlan{};
  if (wide.unit == ProductUnit::WarpGroup) return wide;
  ProductPlan plan = plan_warps(shape, warps, whole_rows);
  plan.reason = std::move(wide.reason);
  return plan;
}

}  // namespace hocket
