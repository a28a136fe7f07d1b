#include "emit/tile_ptx.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "ir/inserter.hpp"

namespace hocket {
namespace {

constexpr std::int64_t kMovedAtOnce = 8;

// As in prelude/numbers.cuh. Empty for an op that only that has.
std::string instruction_for(const Op& op) {
  using enum Opcode;
  const DType from = op.operands.back()->dtype();
  const std::string_view rounding = op.attributes.text("rounding");
  const char* flush = op.attributes.has("ftz") ? ".ftz" : "";
  if (from != DType::F32 || !rounding.empty()) return "";
  switch (op.opcode) {
    case Add:
    case Sub:
    case Mul:
    case Fma: return fmt::format("{}.rn{}.f32", op.name(), flush);
    case Min:
    case Max: return fmt::format("{}{}{}.f32", op.name(), flush, op.attributes.has("propagate_nan") ? ".NaN" : "");
    case Neg:
    case Abs: return fmt::format("{}.f32", op.name());
    case Exp2: return fmt::format("ex2.approx{}.f32", flush);
    case Select: return "selp.f32";
    case Cast: {
      const Type& to = op.result()->type;
      const bool rounds_pairs = op.attributes.empty() && per_cell(to.dtype) == 2 && has_whole_cells(to);
      return rounds_pairs ? fmt::format("cvt.rn.{}x2.f32", short_name(to.dtype)) : "";
    }
    default: return "";
  }
}

char constraint_for(const Value* value) { return value->dtype() == DType::F32 ? 'f' : 'r'; }

// Statements that each move a few registers between a variable and PTX.
std::string moves_of(const std::string& variable, const Value* value, bool is_inward,
                     const std::function<std::string(std::int64_t)>& named) {
  std::string text;
  const std::int64_t cells = cells_in(value->type);
  for (std::int64_t first = 0; first < cells; first += kMovedAtOnce) {
    std::string moves;
    std::vector<std::string> operands;
    for (std::int64_t i = first; i < std::min(first + kMovedAtOnce, cells); ++i) {
      moves +=
          fmt::format(fmt::runtime(is_inward ? "mov.b32 {0}, %{1}; " : "mov.b32 %{1}, {0}; "), named(i), i - first);
      operands.push_back(
          fmt::format("\"{}{}\"({}.cells[{}])", is_inward ? "" : "=", constraint_for(value), variable, i));
    }
    text += fmt::format(" asm volatile(\"{}\" {} {});", moves, is_inward ? "::" : ":", fmt::join(operands, ", "));
  }
  return text;
}

}  // namespace

// Goes element by element through all the ops that are written out in it, as a loop in C++ would.
class TilePtx::Statement {
 public:
  explicit Statement(const TilePtx& tiles) : named_(tiles.named_), expressions_(tiles.expressions_) {}

  std::string assigning(const std::string& stem, const Type& type, const Op* op, const Value* value) {
    for (std::int64_t i = 0; i < cells_in(type); ++i) {
      const std::string to = stem + std::to_string(i);
      const std::string from = op != nullptr ? result_of(*op, i, to) : operand(value, i, to);
      if (from != to) text_ += fmt::format("mov.b32 {}, {}; ", to, from);
    }
    const std::string temporaries =
        temporaries_ == 0 ? "" : fmt::format(".reg .f32 f_<{0}>; .reg .pred p_<{0}>; ", temporaries_);
    return fmt::format("asm volatile(\"{{ {}{}}}\" :: {});", temporaries, text_, fmt::join(inputs_, ", "));
  }

  // If it takes an instruction, that writes to `to`, or else to a new register.
  std::string operand(const Value* value, std::int64_t cell, const std::string& to = {}) {
    if (const std::string* stem = named_.stem_of(value)) return *stem + std::to_string(cell);
    if (is_zero(value) && per_cell(value->dtype()) > 1) return "0";
    if (const Op* constant = splat_constant(value); constant != nullptr && value->dtype() == DType::F32)
      return fmt::format("0f{:08X}", bits_of(DType::F32, *constant->attributes.find("value")));
    if (expressions_.is_written_out(value) && !is_left_to_cpp(value)) return result_of(*value->op, cell, to);
    const bool is_bool = value->dtype() == DType::Bool;
    const std::string element = expressions_.element(value, std::to_string(cell));
    const std::string input = fmt::format("\"{}\"({}({}))", constraint_for(value), is_bool ? "u32" : "", element);
    const auto [entry, is_new] = known_inputs_.try_emplace(input, fmt::format("%{}", inputs_.size()));
    if (is_new) inputs_.push_back(input);
    if (is_new && is_bool) entry->second = instruction("setp.ne.u32", temporary(DType::Bool), {entry->second, "0"});
    return entry->second;
  }

 private:
  std::string result_of(const Op& op, std::int64_t cell, const std::string& to) {
    const DType dtype = op.result()->dtype();
    const std::int64_t together = per_cell(dtype);
    if (op.is(Opcode::Broadcast)) return operand(op.operands[0], 0, to);
    if (op.is(Opcode::Take))
      return operand(op.operands[0], op.operands[1]->op->attributes.ints("values")[cell * together] / together, to);

    std::vector<std::string> operands;
    for (const Value* each : op.operands) operands.push_back(operand(each, cell * together));
    if (op.is(Opcode::Cast)) operands.insert(operands.begin(), operand(op.operands[0], (2 * cell) + 1));
    if (op.is(Opcode::Select)) std::ranges::rotate(operands, operands.begin() + 1);
    return instruction(instruction_for(op), to.empty() ? temporary(dtype) : to, operands);
  }

  std::string temporary(DType dtype) { return fmt::format("{}_{}", dtype == DType::Bool ? 'p' : 'f', temporaries_++); }

  std::string instruction(std::string_view name, std::string to, const std::vector<std::string>& operands) {
    text_ += fmt::format("{} {}, {}; ", name, to, fmt::join(operands, ", "));
    return to;
  }

  const NamedTiles& named_;
  const Expressions& expressions_;
  std::string text_;
  std::vector<std::string> inputs_;
  std::map<std::string, std::string> known_inputs_;
  int temporaries_ = 0;
};

std::int64_t cells_in(const Type& type) { return type.size() / per_cell(type.dtype); }

bool has_whole_cells(const Type& type) {
  const bool is_half = type.dtype == DType::F16 || type.dtype == DType::BF16;
  return type.rank() > 0 && (type.dtype == DType::F32 || type.dtype == DType::I32 || (is_half && type.size() % 2 == 0));
}

bool is_left_to_cpp(const Value* value) { return value->type.rank() == 0 || !is_float(value->dtype()); }

bool has_ptx(const Op& op) {
  if (op.results.size() != 1 || !has_whole_cells(op.result()->type)) return false;
  const Type& type = op.result()->type;
  if (op.is(Opcode::Take))
    return cells_picked(op).has_value() && op.operands[0]->type.size() % per_cell(type.dtype) == 0;
  if (op.is(Opcode::Constant) || op.is(Opcode::Broadcast)) return type.dtype == DType::F32;
  return op.has(kElementwise) && !op.operands.empty() && !instruction_for(op).empty();
}

std::string TilePtx::computing(const Op& op) const {
  return Statement(*this).assigning(*named_.stem_of(op.result()), op.result()->type, &op, nullptr);
}

std::string TilePtx::storing(const Op& store_matrices) const {
  const Attributes& own = store_matrices.attributes;
  const std::int64_t matrices = own.integer("matrices");
  std::string text;
  std::vector<std::string> addresses;
  for (std::int64_t run = 0; 2 * matrices * run < own.integer("count"); ++run) {
    std::vector<std::string> registers;
    for (std::int64_t i = 0; i < matrices; ++i)
      registers.push_back(register_of(store_matrices.operands[2], (matrices * run) + i));
    text += fmt::format("stmatrix.sync.aligned.m8n8.x{}{}.shared.b16 [%{}], {{{}}}; ", matrices,
                        own.integer("transpose") != 0 ? ".trans" : "", run, fmt::join(registers, ", "));
    addresses.push_back(fmt::format("\"r\"({} + ({}))", expressions_.element(store_matrices.operands[0]),
                                    expressions_.element(store_matrices.operands[1], std::to_string(run))));
  }
  return fmt::format("asm volatile(\"{}\" :: {} : \"memory\");", text, fmt::join(addresses, ", "));
}

std::string TilePtx::moving_in(const std::string& stem, const Value* value) const {
  if (is_zero(value) || named_.is_in_ptx(value)) return Statement(*this).assigning(stem, value->type, nullptr, value);
  return fmt::format("{{ const auto& HK_from = {};{} }}", expressions_.whole(value),
                     moves_of("HK_from", value, true, [&](std::int64_t i) { return stem + std::to_string(i); }));
}

std::string TilePtx::moving_out(const std::string& variable, const Value* value) const {
  return fmt::format("{} {};{}", cpp_type(value->type), variable,
                     moves_of(variable, value, false, [&](std::int64_t i) { return register_of(value, i); }));
}

std::string TilePtx::register_of(const Value* value, std::int64_t cell) const {
  return Statement(*this).operand(value, cell);
}

}  // namespace hocket
