#include "emit/tensor_cores.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "target/products.hpp"

namespace hocket {
namespace {

std::string vector_of(std::int64_t size, const std::function<std::string(std::int64_t)>& element) {
  std::string text;
  for (std::int64_t i = 0; i < size; ++i) text += (i == 0 ? "{" : ", ") + element(i);
  return text + "}";
}

// Numbers the operands of one asm statement as they are added.
class Operands {
 public:
  std::string add(std::string_view constraint, std::string_view expression) {
    std::string& list = constraint.size() > 1 ? outputs_ : inputs_;
    list += fmt::format("{}\"{}\"({})", list.empty() ? "" : ", ", constraint, expression);
    return fmt::format("%{}", count_++);
  }

  // "{%0, %1, ...}", for `pattern` with each number from `first` in turn.
  std::string vector(std::string_view constraint, std::string_view pattern, std::int64_t size, std::int64_t first = 0) {
    return vector_of(size,
                     [&](std::int64_t i) { return add(constraint, fmt::format(fmt::runtime(pattern), first + i)); });
  }

  [[nodiscard]] std::string str() const { return fmt::format("\n      : {}\n      : {}", outputs_, inputs_); }

 private:
  std::string outputs_;
  std::string inputs_;
  int count_ = 0;
};

// A tile may have anything in the bits above a narrow float, where the instruction wants padding. Its sign goes to
// bit 5.
std::string padding_mask(std::string_view type) {
  if (type == "e2m1") return " << 2 & 0x3c3c3c3c";
  return type == "e2m3" || type == "e3m2" ? " & 0x3f3f3f3f" : "";
}

struct Instruction {
  explicit Instruction(const Op& op) : is_group(op.is(Opcode::Wgmma)), n(op.attributes.integer("n", 8)) {
    const std::string_view both = op.attributes.text("types");
    const DType left = dtype_from_short_name(both.substr(0, both.find('.'))).value_or(DType::F16);
    element_bytes = byte_width(left);
    masks = {padding_mask(both.substr(0, both.find('.'))), padding_mask(both.substr(both.find('.') + 1))};
    const bool has_scales = op.attributes.has("a_scale_at");
    const bool is_packed = has_scales && left == DType::U8;
    if (has_scales) scales = !is_packed ? 1 : op.operands[3]->dtype() == DType::E8M0 ? 2 : 4;
    is_integral = is_integer(left) && !is_packed;
    std::string types(is_packed ? "e2m1.e2m1" : both);
    is_wide = left == DType::F32;
    if (is_wide) types = "f64.f64";
    for (char& c : types) c = c == 'i' ? 's' : c;
    form = fmt::format("m{}n{}k{}{}.{}.{}", is_group ? 64 : 16, n,
                       is_packed ? 2 * kProductStepBytes : kProductStepBytes / element_bytes,
                       is_group ? "" : ".row.col", sum(), types);
    if (!is_group) return;
    a_in_registers = !op.attributes.has("a_form");
    if (element_bytes != 2) return;
    if (!a_in_registers) transposes += fmt::format(", {}", op.attributes.ints("a_form")[3]);
    transposes += fmt::format(", {}", op.attributes.ints("b_form")[3]);
  }

  [[nodiscard]] const char* sum() const { return is_integral ? "s32" : is_wide ? "f64" : "f32"; }

  [[nodiscard]] std::string name() const {
    return identifier_from(is_group     ? "wgmma_" + form
                           : scales > 0 ? fmt::format("mma_{}x_{}", scales, form)
                                        : "mma_" + form);
  }

  // Of mma.sync, from its parameters on.
  [[nodiscard]] std::string definition() const {
    Operands operands;
    const std::string acc = operands.vector(is_integral ? "+r" : is_wide ? "+d" : "+f", "acc[{}]", n / 2);
    const auto fragment = [&](const std::string& which, int words, const std::string& mask) {
      return is_wide ? operands.vector("d", "f64(" + which + ".element<f32>({}))", words)
                     : operands.vector("r", which + ".at[{}]" + mask, words);
    };
    const std::string a = fragment("a", 4, masks[0]);
    const std::string matrices = fmt::format("{0}, {1}, {2}, {0}", acc, a, fragment("b", 2, masks[1]));
    if (scales > 0) return scaled_definition(operands, matrices);
    return fmt::format(
        "({}* acc, hk::Words<4> a, hk::Words<2> b) {{\n  asm volatile(\"mma.sync.aligned.{}.{} {};\"{});\n}}",
        is_integral ? "i32" : sum(), form, sum(), matrices, operands.str());
  }

  [[nodiscard]] std::string scaled_definition(Operands& operands, std::string_view matrices) const {
    const std::string a_scale = operands.add("r", "a_scale.at[0]");
    const std::string b_scale = operands.add("r", "b_scale.at[0]");
    return fmt::format(
        "(f32* acc, hk::Words<4> a, hk::Words<2> b, hk::Words<1> a_scale, hk::Words<1> b_scale) {{\n"
        "  asm volatile(\"mma.sync.aligned.kind::{}.block_scale.scale_vec::{}X.{}.f32.{} "
        "{}, {}, {{0, 0}}, {}, {{0, 0}};\"{});\n}}",
        scales == 1 ? "mxf8f6f4" : "mxf4nvf4", scales, form, scales == 4 ? "ue4m3" : "ue8m0", matrices, a_scale,
        b_scale, operands.str());
  }

  bool is_group;
  int scales = 0;  // for each row of A
  std::int64_t n;
  int element_bytes;
  bool is_integral;
  bool is_wide;  // operands of f32 are taken as f64
  bool a_in_registers = true;
  std::array<std::string, 2> masks;
  std::string form;
  std::string transposes;
};

// The elements at which the instructions of a product find one of its operands, `count` of them in registers.
const Ints& starts_of(const Op& op, const std::string& which, int count) {
  const Ints& starts = op.attributes.ints(which + "_at");
  if (std::ranges::any_of(starts, [&](std::int64_t first) { return first % count != 0; }))
    internal_error("an operand of a product starts within another's registers");
  return starts;
}

// PTX that puts into the register `which` the descriptor of what lies `offset` bytes after `start`.
std::string descriptor(std::string_view which, const Ints& form, std::string_view start, std::int64_t offset) {
  const std::int64_t swizzle = form[0] == 128 ? 1 : form[0] == 64 ? 2 : form[0] == 32 ? 3 : 0;
  return fmt::format("add.u32 low, {}, {:#x}; mov.b64 {}, {{low, {:#x}}}; ", start,
                     static_cast<std::uint32_t>((offset / 16) + (form[1] / 16 << 16)), which,
                     (swizzle << 30) | (form[2] / 16));
}

bool has_fence(const Op& product) {
  return product.position != product.parent->ops.begin() && std::prev(product.position)->is(Opcode::MmaFence);
}

// Of all the instructions of a wgmma op, from the function's parameters on.
std::string group_definition(const Op& op, const Instruction& instruction, const Expressions& expressions,
                             const NamedTiles& named) {
  const TilePtx tiles(named, expressions);
  const auto names = [&](const Value* value, std::int64_t count, std::int64_t first) {
    return vector_of(count, [&](std::int64_t i) { return tiles.register_of(value, first + i); });
  };
  const bool has_named_sum = named.is_in_ptx(op.result());
  const bool has_named_left = named.takes_names(op, 1);
  const Attributes& own = op.attributes;
  const Ints& acc_at = own.ints("acc_at");
  const std::int64_t overwriting = own.integer("overwrite");
  Operands operands;
  std::map<std::int64_t, std::string> sums;
  for (std::int64_t i = 0; i < std::ssize(acc_at); ++i) {
    const std::string constraint{i < overwriting ? '=' : '+', instruction.is_integral ? 'r' : 'f'};
    if (sums.contains(acc_at[i])) continue;
    sums[acc_at[i]] = has_named_sum ? names(op.result(), instruction.n / 2, acc_at[i])
                                    : operands.vector(constraint, "acc.cells[{}]", instruction.n / 2, acc_at[i]);
  }
  const int per_word = 4 / instruction.element_bytes;
  const Ints& a_at = starts_of(op, "a", instruction.a_in_registers ? 4 * per_word : 1);
  const std::string a_start = instruction.a_in_registers ? "" : operands.add("r", "hk::descriptor_start(a)");
  const std::string b_start = operands.add("r", "hk::descriptor_start(b)");

  std::string text = has_fence(op) ? "wgmma.fence.sync.aligned;" : "";
  for (std::int64_t i = 0; i < std::ssize(acc_at); ++i) {
    text += "\\n\"\n      \"";
    std::string a = "a";
    if (has_named_left) {
      a = names(op.operands[1], 4, a_at[i] / per_word);
    } else if (instruction.a_in_registers) {
      a = operands.vector("r", per_word == 1 ? "hk::to_bits(a.cells[{}])" : "a.cells[{}]", 4, a_at[i] / per_word);
    } else {
      text += descriptor("a", own.ints("a_form"), a_start, a_at[i]);
    }
    text += descriptor("b", own.ints("b_form"), b_start, own.ints("b_at")[i]);
    text += fmt::format("wgmma.mma_async.sync.aligned.{} {}, {}, b, {:d}{}{};", instruction.form, sums[acc_at[i]], a,
                        i >= overwriting, instruction.is_integral ? "" : ", 1, 1", instruction.transposes);
  }
  const std::string left =
      instruction.a_in_registers ? fmt::format("const {}&", cpp_type(op.operands[1]->type)) : "u32";
  return fmt::format(
      "({}{}u32 b) {{\n  asm volatile(\n      \"{{ .reg .b32 low; .reg .b64 a, b; {} }}\"{}\n      : "
      "\"memory\");\n}}",
      has_named_sum ? "" : cpp_type(op.result()->type) + "& acc, ", has_named_left ? "" : left + " a, ", text,
      operands.str());
}

}  // namespace

const Op* fenced_by(const Op& op) {
  const auto next = std::next(op.position);
  return op.is(Opcode::MmaFence) && next != op.parent->ops.end() && next->is(Opcode::Wgmma) ? &*next : nullptr;
}

bool overwrites_all(const Op& product) {
  const Attributes& own = product.attributes;
  return own.integer("overwrite") * own.integer("n") / 2 >= product.result()->type.size();
}

std::string TensorCores::statement(const Op& op, const std::string& acc, const Expressions& expressions,
                                   const NamedTiles& named) {
  const Instruction instruction(op);
  if (instruction.is_group) {
    const auto address = [&](int index) {
      return fmt::format("{} + {}", expressions.element(op.operands[index]),
                         expressions.element(op.operands[index + 1]));
    };
    std::string arguments = acc.empty() ? "" : acc + ", ";
    if (!named.takes_names(op, 1))
      arguments += (instruction.a_in_registers ? expressions.whole(op.operands[1]) : address(1)) + ", ";
    return fmt::format("{}({}{});", function(instruction.name(), group_definition(op, instruction, expressions, named)),
                       arguments, address(3));
  }
  const auto registers = [&](const std::string& which, int index, int count) {
    return fmt::format("hk::words<{}>({}, {})", count, expressions.each(op.operands[index]),
                       element_of(DType::I32, starts_of(op, which, count), "i"));
  };
  const auto fragment = [&](const std::string& which, int index, int words) {
    if (instruction.scales == 1 && op.operands[index]->dtype() == DType::U8)
      return fmt::format("hk::spread_nibbles({})", registers(which, index, 2 * words));
    return registers(which, index, 4 * words / instruction.element_bytes);
  };
  std::string operands = fmt::format(", {}, {}", fragment("a", 1, 4), fragment("b", 2, 2));
  if (instruction.scales > 0) {
    operands += fmt::format(", {}, {}", registers("a_scale", 3, instruction.scales),
                            registers("b_scale", 4, instruction.scales));
  }
  const Ints& acc_at = op.attributes.ints("acc_at");
  return fmt::format("HK_FOR(i, {}) {}(&{}.cells[{}]{});", acc_at.size(),
                     function(instruction.name(), instruction.definition()), acc, element_of(DType::I32, acc_at, "i"),
                     operands);
}

const std::string& TensorCores::function(const std::string& stem, const std::string& definition) {
  const auto [entry, is_new] = names_.try_emplace(definition);
  if (!is_new) return entry->second;
  entry->second = fmt::format("{}_{}", stem, names_.size());
  definitions_ += fmt::format("HK_FN void {}{}\n\n", entry->second, definition);
  return entry->second;
}

}  // namespace hocket
