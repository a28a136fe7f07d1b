#include "emit/expressions.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <bit>

#include "emit/foreign.hpp"
#include "ir/inserter.hpp"

namespace hocket {
namespace {

constexpr int kDeepestExpression = 5;
constexpr std::int64_t kFewestQuotients = 32;
constexpr std::int64_t kLongestList = 4;
constexpr std::int64_t kMostListedCalls = 16;

// The exponent of an integer constant that is one.
std::optional<int> power_of_two(const Value* value) {
  const std::int64_t known = constant_integer(value).value_or(0);
  const auto bits = static_cast<std::uint64_t>(known);
  return known > 0 && std::has_single_bit(bits) ? std::optional(std::countr_zero(bits)) : std::nullopt;
}

// Whether its function is an instruction or two. Any other may have branches, or come from the library of mathematics.
bool is_short(const Op& op) {
  using enum Opcode;
  constexpr std::array kShort{Add, Sub, Mul, Fma, Div, Min, Max, And,  Or,    Xor,  Not,    Shl,
                              Shr, Eq,  Ne,  Lt,  Le,  Neg, Abs, Sqrt, Rsqrt, Exp2, Select, Bitcast};
  if (op.is(FloorDiv) || op.is(Mod)) return power_of_two(op.operands[1]).has_value();
  return op.is(Cast) ? op.attributes.empty() : std::ranges::count(kShort, op.opcode) > 0;
}

bool is_listed(const Type& type, std::int64_t calls) {
  return per_cell(type.dtype) == 1 && type.size() <= kLongestList &&
         (type.size() == 1 || type.size() * calls <= kMostListedCalls);
}

std::string list_of(const Type& type, const Expressions::ByIndex& cell) {
  std::vector<std::string> cells;
  for (std::int64_t i = 0; i < type.size() / per_cell(type.dtype); ++i) cells.push_back(cell(std::to_string(i)));
  return fmt::format("{}{{{}}}", cpp_type(type), fmt::join(cells, ", "));
}

// A register full of a narrow constant.
std::optional<std::string> constant_cell(const Value* value) {
  const Op* constant = splat_constant(value);
  if (constant == nullptr || per_cell(value->dtype()) == 1) return std::nullopt;
  const std::uint64_t ones = per_cell(value->dtype()) == 2 ? 0x00010001 : 0x01010101;
  return fmt::format("{:#x}u", ones * bits_of(value->dtype(), *constant->attributes.find("value")));
}

// Whether a select chooses between whole registers.
bool chooses_cells(const Op& op) {
  const Op* spread = op.is(Opcode::Select) ? op.operands[0]->made_by(Opcode::Take) : nullptr;
  const Op* table = spread != nullptr ? spread->operands[1]->made_by(Opcode::Table) : nullptr;
  if (table == nullptr || op.operands[1]->type.rank() == 0 || op.operands[2]->type.rank() == 0) return false;
  const Ints& places = table->attributes.ints("values");
  for (std::int64_t i = 0; i < std::ssize(places); ++i) {
    if (places[i] != places[i - (i % per_cell(op.result()->dtype()))]) return false;
  }
  return true;
}

// A cast that the hardware does for two elements at once.
bool casts_pairs(const Op& op) {
  const Type& to = op.result()->type;
  const bool has_instruction =
      to.dtype == DType::F16 || to.dtype == DType::BF16 || to.dtype == DType::E4M3 || to.dtype == DType::E5M2;
  return op.is(Opcode::Cast) && op.attributes.empty() && op.operands[0]->dtype() == DType::F32 && has_instruction &&
         to.size() % 2 == 0;
}

// From 8-bit floats to 16-bit ones, likewise.
bool widens_pairs(const Op& op) {
  const Type& to = op.result()->type;
  if (!op.is(Opcode::Cast) || (to.dtype != DType::F16 && to.dtype != DType::BF16) || to.size() % 2 != 0) return false;
  return op.operands[0]->dtype() == DType::E4M3 || op.operands[0]->dtype() == DType::E5M2;
}

// Arithmetic on 16-bit floats, likewise.
bool computes_pairs(const Op& op) {
  const Type& type = op.result()->type;
  return (op.is(Opcode::Add) || op.is(Opcode::Sub) || op.is(Opcode::Mul) || op.is(Opcode::Fma)) &&
         op.attributes.empty() && (type.dtype == DType::F16 || type.dtype == DType::BF16) && type.size() % 2 == 0;
}

bool is_rough_reciprocal(const Op& op) {
  const Op* dividend =
      op.is(Opcode::Div) && op.result()->dtype() == DType::F32 ? splat_constant(op.operands[0]) : nullptr;
  return dividend != nullptr && dividend->attributes.real("value") == 1 && op.attributes.text("rounding") == "approx" &&
         op.attributes.has("ftz");
}

// Many correctly rounded divisions by a few numbers. Other divisions gain too little to repay the longer code.
bool divides_in_runs(const Op& op) {
  const Type& type = op.result()->type;
  if (!op.is(Opcode::Div) || !op.attributes.empty() || type.dtype != DType::F32) return false;
  const Op* spread = op.operands[1]->made_by(Opcode::Take);
  const Value* divisors = spread != nullptr ? spread->operands[0] : op.operands[1];
  return type.size() >= kFewestQuotients && type.size() % 8 == 0 && 8 * divisors->type.size() <= type.size();
}

bool makes_waves(const Op& op) {
  const Type& type = op.result()->type;
  return (op.is(Opcode::Sin) || op.is(Opcode::Cos)) && type.dtype == DType::F32 && type.size() % 2 == 0;
}

// By one that only the launch knows.
bool divides_by_one_integer(const Op& op) {
  const Type& type = op.result()->type;
  const bool divides =
      op.is(Opcode::FloorDiv) || op.is(Opcode::Mod) || op.is(Opcode::TruncDiv) || op.is(Opcode::TruncMod);
  return divides && is_integer(type.dtype) && bit_width(type.dtype) >= 32 && type.size() % 4 == 0 &&
         op.operands[1]->type.is_scalar() && splat_constant(op.operands[1]) == nullptr;
}

// A take that reorders whole registers of bytes, which prmt does a register at a time.
bool permutes_bytes(const Op& op) {
  const Type& type = op.result()->type;
  return op.is(Opcode::Take) && op.operands[0]->made_by(Opcode::LoadMatrices) != nullptr &&
         bit_width(type.dtype) == 8 && type.size() % 4 == 0 && op.operands[1]->made_by(Opcode::Table) != nullptr;
}

// The `and` of `(x & mask) | bits`, with two constants of 32 bits. ptxas would spend an instruction on each.
const Op* masking_under(const Op& op) {
  const Type& type = op.result()->type;
  const Op* masking = op.is(Opcode::Or) ? op.operands[0]->made_by(Opcode::And) : nullptr;
  const bool fuses = masking != nullptr && type.rank() > 0 && bit_width(type.dtype) == 32 &&
                     constant_integer(op.operands[1]) && constant_integer(masking->operands[1]);
  return fuses ? masking : nullptr;
}

std::string function_for(const Op& op) {
  std::vector<std::string> flags;
  if (const std::string_view rounding = op.attributes.text("rounding"); !rounding.empty()) {
    flags.push_back(fmt::format("hk::k{:c}{}", rounding[0] - 'a' + 'A', rounding.substr(1)));
  }
  if (op.attributes.has("ftz")) flags.emplace_back("hk::kFtz");
  if (op.attributes.has("propagate_nan")) flags.emplace_back("hk::kPropagateNan");

  std::vector<std::string> arguments;
  if (op.is(Opcode::Cast) || op.is(Opcode::Bitcast)) arguments.emplace_back(short_name(op.result()->dtype()));
  if (!flags.empty()) arguments.push_back(fmt::format("{}", fmt::join(flags, " | ")));
  const bool is_keyword = op.opcode >= Opcode::And && op.opcode <= Opcode::Not;
  const std::string name = fmt::format("hk::{}{}", op.name(), is_keyword ? "_" : "");
  return arguments.empty() ? name : fmt::format("{}<{}>", name, fmt::join(arguments, ", "));
}

// Within parentheses, unless it is one term already.
std::string grouped(const std::string& text) {
  int depth = 0;
  for (const char c : text) {
    depth += static_cast<int>(c == '(' || c == '[') - static_cast<int>(c == ')' || c == ']');
    if (c == ' ' && depth == 0) return "(" + text + ")";
  }
  return text;
}

// An op on integers that C++ itself has, with the same meaning. That spares NVRTC a call to inline.
std::optional<std::string> by_operator(const Op& op, const std::vector<std::string>& operands) {
  if (operands.empty() || !is_integer(op.operands[0]->dtype())) return std::nullopt;
  const DType dtype = op.operands[0]->dtype();
  if (op.is(Opcode::Cast) && is_integer(op.result()->dtype()))
    return fmt::format("{}({})", short_name(op.result()->dtype()), operands[0]);
  if (operands.size() != 2 || bit_width(dtype) < 32) return std::nullopt;

  const auto infix = [&](bool is_alike, std::string_view sign, const std::string& right) {
    return is_alike ? std::optional(fmt::format("({} {} {})", grouped(operands[0]), sign, grouped(right)))
                    : std::nullopt;
  };
  const std::string& y = operands[1];
  const std::int64_t known = constant_integer(op.operands[1]).value_or(0);
  const std::optional<int> exponent = power_of_two(op.operands[1]);
  switch (op.opcode) {
    case Opcode::Add: return infix(is_unsigned(dtype), "+", y);
    case Opcode::Sub: return infix(is_unsigned(dtype), "-", y);
    case Opcode::Mul: return infix(is_unsigned(dtype), "*", y);
    case Opcode::FloorDiv: return exponent ? infix(true, ">>", std::to_string(*exponent)) : std::nullopt;
    case Opcode::Mod: return exponent ? infix(true, "&", literal(dtype, known - 1)) : std::nullopt;
    case Opcode::Shr: return infix(known > 0 && known < bit_width(dtype), ">>", std::to_string(known));
    case Opcode::And: return infix(true, "&", y);
    case Opcode::Or: return infix(true, "|", y);
    case Opcode::Xor: return infix(true, "^", y);
    case Opcode::Eq: return infix(true, "==", y);
    case Opcode::Ne: return infix(true, "!=", y);
    case Opcode::Lt: return infix(true, "<", y);
    case Opcode::Le: return infix(true, "<=", y);
    default: return std::nullopt;
  }
}

}  // namespace

std::int64_t per_cell(DType dtype) { return dtype == DType::Bool ? 1 : std::max(1, 4 / byte_width(dtype)); }

std::optional<Ints> cells_picked(const Op& take) {
  const Op* table = take.operands[1]->made_by(Opcode::Table);
  if (table == nullptr) return std::nullopt;
  const Ints& places = table->attributes.ints("values");
  const std::int64_t together = per_cell(take.result()->dtype());
  Ints cells;
  for (std::int64_t i = 0; i < std::ssize(places); ++i) {
    if (i % together == 0) cells.push_back(places[i] / together);
    if (places[i] != (cells.back() * together) + (i % together)) return std::nullopt;
  }
  return cells;
}

bool Expressions::is_by_element(const Op& op) {
  if (op.is(Opcode::Take)) return !permutes_bytes(op);
  return op.has(kElementwise) && !casts_pairs(op) && !widens_pairs(op) && !computes_pairs(op) && !divides_in_runs(op) &&
         !makes_waves(op) && !divides_by_one_integer(op);
}

Expressions::Expressions(Region& body) : uses_(body) {
  for (const Op* op : all_ops(body)) {
    if (const std::optional<int> depth = depth_if_written_out(*op)) depths_[op->result()] = *depth;
  }
}

std::optional<int> Expressions::depth_if_written_out(const Op& op) const {
  if (op.is(Opcode::Constant) || op.is(Opcode::Table) || op.is(Opcode::Broadcast)) return 0;
  if (!is_by_element(op)) return std::nullopt;
  int depth = 1;
  for (const Value* operand : op.operands)
    depth = std::max(depth, is_written_out(operand) ? depths_.at(operand) + 1 : 1);
  if (op.has(kElementwise)) {
    const Op* user = uses_.only_user(op.result());
    if (user == nullptr || user->parent != op.parent || user->location.line != op.location.line) return std::nullopt;
    const bool feeds_many = user->is(Opcode::Take) || user->is(Opcode::Broadcast) || !user->regions.empty() ||
                            (op.result()->type.rank() == 0 &&
                             std::ranges::any_of(user->operands, [](const Value* x) { return x->type.rank() > 0; }));
    if ((feeds_many && !user->is(Opcode::If)) || !op.result()->name.empty()) return std::nullopt;
  }
  return depth <= kDeepestExpression ? std::optional(depth) : std::nullopt;
}

std::vector<const Value*> Expressions::sources(const Value* value) const {
  if (!is_written_out(value)) return {value};
  std::vector<const Value*> all;
  for (const Value* operand : value->op->operands) std::ranges::copy(sources(operand), std::back_inserter(all));
  return all;
}

const std::string* Expressions::reusable(const Value* value, const Op& op) const {
  const auto found = variables_.find(value);
  return found != variables_.end() && uses_.only_user(value) == &op && value->scope() == op.parent ? &found->second
                                                                                                   : nullptr;
}

std::string Expressions::element(const Value* value, const std::string& index) const {
  const auto found = variables_.find(value);
  if (found == variables_.end()) return computed(*value->op, index);
  return value->type.rank() == 0 ? found->second : fmt::format("{}[{}]", found->second, index);
}

std::string Expressions::each(const Value* value) const {
  const auto found = variables_.find(value);
  if (found != variables_.end() && value->type.rank() > 0) return fmt::format("hk::each({})", found->second);
  if (const auto moved = value->type.rank() == 0 ? constant_cell(value) : cell(value))
    return fmt::format("hk::cells<{}>(EACH({}))", short_name(value->dtype()), *moved);
  return fmt::format("EACH({})", element(value));
}

std::optional<std::string> Expressions::cell(const Value* value, const std::string& index) const {
  const std::int64_t together = per_cell(value->dtype());
  if (together == 1 || value->type.size() % together != 0) return std::nullopt;
  const auto found = variables_.find(value);
  return found != variables_.end() ? fmt::format("{}.cells[{}]", found->second, index) : moved_cell(*value->op, index);
}

std::optional<std::string> Expressions::moved_cell(const Op& op, const std::string& index) const {
  const Type& type = op.result()->type;
  if (per_cell(type.dtype) == 1 || type.size() % per_cell(type.dtype) != 0) return std::nullopt;
  if (const auto constant = constant_cell(op.result())) return constant;
  if (op.is(Opcode::Bitcast)) return cell(op.operands[0], index);
  if (chooses_cells(op)) {
    const auto chosen = cell(op.operands[1], index);
    const auto other = cell(op.operands[2], index);
    const std::string first = fmt::format("({}) * {}", index, per_cell(type.dtype));
    if (chosen && other) return fmt::format("hk::select({}, {}, {})", element(op.operands[0], first), *chosen, *other);
  }
  const std::optional<Ints> picked = op.is(Opcode::Take) ? cells_picked(op) : std::nullopt;
  return picked ? cell(op.operands[0], element_of(DType::I32, *picked, index)) : std::nullopt;
}

std::int64_t Expressions::calls_in(const Op& op) const {
  std::int64_t calls = !op.has(kElementwise) ? 0 : is_short(op) ? 1 : kMostListedCalls;
  for (const Value* operand : op.operands) calls += variables_.contains(operand) ? 0 : calls_in(*operand->op);
  return calls;
}

bool Expressions::is_a_loop(const Op& op) const {
  const Type& type = op.result()->type;
  return type.rank() > 0 && !is_listed(type, calls_in(op)) && !moved_cell(op, "i");
}

std::string Expressions::made_of(const Type& type, std::int64_t calls, const ByIndex& element) {
  if (type.rank() == 0) return element("0");
  if (is_listed(type, calls)) return list_of(type, element);
  return fmt::format("hk::tile<{}>(EACH({}))", type.size(), element("i"));
}

std::string Expressions::whole(const Value* value) const {
  const auto found = variables_.find(value);
  return found != variables_.end() ? found->second : definition(*value->op);
}

std::string Expressions::definition(const Op& op) const {
  const Type& type = op.result()->type;
  if (type.rank() == 0) return computed(op, "0");
  if (is_zero(op.result())) return cpp_type(type) + "{}";
  if (const auto moved = moved_cell(op, "i")) {
    if (type.size() > kLongestList * per_cell(type.dtype))
      return fmt::format("hk::from_cells<{}, {}>(EACH({}))", short_name(type.dtype), type.size(), *moved);
    return list_of(type, [&](const std::string& index) { return moved_cell(op, index).value_or(""); });
  }
  if (permutes_bytes(op))
    return fmt::format("hk::permuted<{}>({}, {})", type.size(), whole(op.operands[0]), each(op.operands[1]));
  if (casts_pairs(op))
    return fmt::format("hk::narrowed<{}, {}>({})", short_name(type.dtype), type.size(), each(op.operands[0]));
  if (widens_pairs(op))
    return fmt::format("hk::widened<{}, {}>({})", short_name(type.dtype), type.size(), each(op.operands[0]));
  if (computes_pairs(op)) {
    std::vector<std::string> operands;
    for (const Value* operand : op.operands) operands.push_back(each(operand));
    return fmt::format("hk::{}_pairs<{}>({})", op.name(), type.size(), fmt::join(operands, ", "));
  }
  if (divides_in_runs(op))
    return fmt::format("hk::quotients<{}>({}, {})", type.size(), each(op.operands[0]), each(op.operands[1]));
  if (makes_waves(op))
    return fmt::format("hk::waves<{}>({}, [](f32 x) {{ return {}(x); }})", type.size(), each(op.operands[0]),
                       function_for(op));
  if (divides_by_one_integer(op)) {
    return fmt::format("hk::divided<{0}, {1}>({2}, {3}, []({4} x, {4} y) {{ return {5}(x, y); }})", type.size(),
                       op.is(Opcode::Mod) || op.is(Opcode::TruncMod), each(op.operands[0]), element(op.operands[1]),
                       short_name(type.dtype), function_for(op));
  }
  return made_of(type, calls_in(op), [&](const std::string& index) { return computed(op, index); });
}

std::string Expressions::computed(const Op& op, const std::string& index) const {
  switch (op.opcode) {
    case Opcode::Constant: return literal(op.result()->dtype(), *op.attributes.find("value"));
    case Opcode::Table: return element_of(op.result()->dtype(), op.attributes.ints("values"), index);
    case Opcode::Broadcast: return element(op.operands[0], "0");
    case Opcode::Take: return element(op.operands[0], element(op.operands[1], index));
    default: break;
  }
  if (const Op* masking = masking_under(op); masking != nullptr && !variables_.contains(masking->result())) {
    return fmt::format("hk::and_or({}, {}, {})", element(masking->operands[0], index),
                       element(masking->operands[1], index), element(op.operands[1], index));
  }
  if (is_rough_reciprocal(op)) return fmt::format("hk::reciprocal({})", element(op.operands[1], index));
  std::vector<std::string> operands;
  for (const Value* operand : op.operands) operands.push_back(element(operand, index));
  if (is_foreign(op.opcode)) return foreign_call(op, operands);
  if (const auto text = by_operator(op, operands)) return *text;
  return fmt::format("{}({})", function_for(op), fmt::join(operands, ", "));
}

}  // namespace hocket
