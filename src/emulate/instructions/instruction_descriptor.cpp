#include "emulate/instructions/instruction_descriptor.hpp"

#include <fmt/format.h>

#include <string_view>

namespace hocket::emulate {
namespace {

using TypeNames = std::array<std::string_view, 8>;

// By their codes.
struct TypesOfKind {
  TypeNames operands;
  TypeNames accumulators;  // a kind with scales has no code for them
  uint32_t depth;
  uint32_t reserved;  // the bits that must be clear
};

constexpr TypeNames kNarrowFloats = {"e4m3", "e5m2", "", "e2m3", "e3m2", "e2m1"};
constexpr uint32_t kReservedWithScales = 0x0700004b;
constexpr uint32_t kTransposes = 3 << 15;

constexpr auto kTypesOfKinds = std::to_array<TypesOfKind>({
    {{"f16", "bf16"}, {"f16", "f32"}, 16, 0x20800048},
    {{"", "", "tf32"}, {"", "f32"}, 8, 0x20800048},
    {{"u8", "s8"}, {"", "", "s32"}, 32, 0x20806040},
    {kNarrowFloats, {"f16", "f32"}, 32, 0x20800048},
    {kNarrowFloats, {"f32"}, 32, kReservedWithScales | 1U << 31},
    {{"", "e2m1"}, {"f32"}, 64, kReservedWithScales | kTransposes},
    {{"", "e2m1"}, {"f32"}, 64, kReservedWithScales | kTransposes},
});

uint32_t column_step(const InstructionDescriptor& product, uint32_t blocks) {
  const ProductForm& form = product.form;
  const bool is_coarse =
      form.b.bits == 8 && (product.is_mn_major[1] || (!form.b.is_float() && (blocks == 2 || form.columns > 32)));
  return (is_coarse ? 16 : 8) * blocks;
}

}  // namespace

InstructionDescriptor::InstructionDescriptor(const Warp& warp, uint32_t bits, ProductKind kind, uint32_t blocks) {
  const auto field = [=](int first, int width) { return bits >> first & ((1U << width) - 1); };
  const auto require = [&](bool holds, std::string_view problem, FaultKind fault = FaultKind::IllegalInstruction) {
    if (!holds) warp.fail(fault, fmt::format("has the instruction descriptor {:#010x}, with {}", bits, problem));
  };
  const auto type_in = [&](const TypeNames& names, uint32_t code) {
    const std::optional<Type> type = Type::named(names[code]);
    require(type.has_value(), "a type that its kind does not take");
    return type.value_or(Type{});
  };
  const TypesOfKind& types = kTypesOfKinds[kind.name];
  require((bits & types.reserved) == 0, "a bit that its kind reserves");
  require(field(2, 1) == 0 && (!kind.is_packed() || field(31, 1) == 0),
          "sparsity or a depth of 96, which the emulator does not know", FaultKind::Unsupported);

  form = {.a = type_in(types.operands, field(7, 3)),
          .b = type_in(types.operands, field(10, 3)),
          .accumulator = type_in(types.accumulators, kind.scales > 0 ? 0 : field(4, 2)),
          .columns = 8 * field(17, 6),
          .depth = types.depth,
          .scale = field(13, 1) == field(14, 1) ? 1.0F : -1.0F,
          .saturates = field(3, 1) != 0,
          .scales = kind.scales,
          .scale_format = field(23, 1) != 0 ? FloatFormat::E8M0 : FloatFormat::E4M3};
  rows = 16 * field(24, 5) / blocks;
  is_mn_major = {field(15, 1) != 0, field(16, 1) != 0};

  require(rows == 64 || rows == 128, "neither 64 nor 128 rows for each block");
  require(form.columns > 0 && form.columns <= Product::kMaxColumns && form.columns % column_step(*this, blocks) == 0,
          "a number of columns that this form does not take");
  require(form.accumulator.bits == 32 || (form.a.format != FloatFormat::BF16 && form.b.format != FloatFormat::BF16),
          "bf16 operands and an f16 result");
  for (const auto& [type, is_across] : {std::pair(form.a, is_mn_major[0]), {form.b, is_mn_major[1]}}) {
    require(!is_across || type.bits >= 8, "a transposed operand of under 8 bits");
    require(!is_across || type.bits < 32, "transposed tf32, which the emulator does not know", FaultKind::Unsupported);
  }
  const auto note = [&](std::string_view name, uint32_t value) {
    warp.machine.fields.insert(
        fmt::format("kind {} with {} scales: {} = {}", int{kind.name}, kind.scales, name, value));
  };
  note("type of A", field(7, 3));
  note("type of B", field(10, 3));
  note("signs and saturation", bits & 0x6008);
  warp.machine.fields.insert(fmt::format("{} rows in each of {} blocks", rows, blocks));
  note(kind.scales == 0 ? "type of the result" : "byte of B's scales", field(4, 2));
  if (kind.scales == 0) return;
  note("type of the scales", field(23, 1));
  note("byte of A's scales", field(29, 2));
  scale_byte = {field(29, 2), field(4, 2)};
  for (const uint32_t byte : scale_byte)
    require(kind.allows_scales(form.scale_format, byte), "a type or a byte of scales that this form does not take");
  require(rows == 128, "scales for 64 rows, which the emulator does not know", FaultKind::Unsupported);
}

}  // namespace hocket::emulate
