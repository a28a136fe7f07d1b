#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <unordered_map>

#include "ir/spelling.hpp"
#include "ir/text.hpp"

namespace hocket {
namespace {

std::string quoted(std::string_view text) {
  std::string result = "\"";
  for (const char c : text) {
    const auto code = static_cast<unsigned char>(c);
    if (c == '"' || c == '\\') {
      result += {'\\', c};
    } else if (c == '\n') {
      result += "\\n";
    } else if (code < 0x20 || code == 0x7f) {
      result += fmt::format("\\x{:02x}", code);
    } else {
      result += c;
    }
  }
  return result + '"';
}

std::string word_or_quoted(std::string_view text) {
  const bool is_word = !text.empty() && !is_digit(text[0]) && std::ranges::all_of(text, is_word_character);
  return is_word ? std::string(text) : quoted(text);
}

// A list with commas, of what `spell` makes of each item.
template <class Items, class Spell>
std::string listed(const Items& items, Spell spell) {
  std::string text;
  for (const auto& item : items) text += (text.empty() ? "" : ", ") + spell(item);
  return text;
}

std::string spell(std::int64_t value) { return std::to_string(value); }
std::string spell(const std::string& text) { return quoted(text); }
std::string spell(const Ints& values) {
  return "[" + listed(values, [](std::int64_t value) { return spell(value); }) + "]";
}

std::string spell(double value) {
  const auto bits = std::bit_cast<std::uint64_t>(value);
  if (std::isnan(value) && bits != std::bit_cast<std::uint64_t>(std::numeric_limits<double>::quiet_NaN())) {
    return fmt::format("nan({:#x})", bits);
  }
  const std::string shortest = fmt::format("{}", value);
  return shortest.find_first_of(".en") == std::string::npos ? shortest + ".0" : shortest;
}

std::string spell(const Attributes& attributes) {
  if (attributes.empty()) return {};
  const auto spell_entry = [](const Attributes::Entry& entry) {
    const auto& [name, value] = entry;
    if (is_flag(name) && value == Attribute(1)) return name;
    return word_or_quoted(name) + " = " + std::visit([](const auto& held) { return spell(held); }, value);
  };
  return " {" + listed(attributes, spell_entry) + "}";
}

std::string spell(const Type& type) {
  const std::string text = type.str();
  const bool complete = type.kind == Kind::Tile || text.ends_with('>') || type == Type::of(type.kind);
  return complete ? text : text + "<" + type.with(Kind::Tile).str() + ">";
}

bool is_bare_yield(const Op& op) { return op.is(Opcode::Yield) && op.operands.empty(); }

class Printer {
 public:
  explicit Printer(bool locations) : locations_(locations) {}

  std::string kernel(const Kernel& kernel) {
    const std::string parameters = listed(kernel.body->arguments.all(), [&](const Value* parameter) {
      const bool has_promises = parameter->index < std::ssize(kernel.promises);
      return declare(parameter) + (has_promises ? spell(kernel.promises[parameter->index]) : "");
    });
    text_ = fmt::format("{} kernel {}({}){}{}", level_name(kernel.level), word_or_quoted(kernel.name), parameters,
                        spell(kernel.attributes), place(kernel.location));
    body(*kernel.body, 0);
    return text_ + "\n";
  }

 private:
  std::string define(const Value* value) {
    const int earlier = counts_[value->name]++;
    std::string& spelling = spellings_[value];
    if (value->name.empty()) return spelling = fmt::format("%{}", earlier);
    return spelling = "%" + word_or_quoted(value->name) + (earlier == 0 ? "" : fmt::format(".{}", earlier));
  }

  std::string declare(const Value* value) { return define(value) + ": " + spell(value->type); }

  std::string use(const Value* value) const {
    const auto found = spellings_.find(value);
    return found == spellings_.end() ? "%<undefined>" : found->second;
  }

  std::string place(const Location& location) const {
    if (!locations_) return {};
    std::string text;
    for (const Location* at = &location; at != nullptr; at = at->caller.get()) {
      text += fmt::format(" {} {}:{}:{}", at == &location ? "at" : "from", quoted(at->file), at->line, at->column);
    }
    return text;
  }

  void new_line(std::size_t depth) { text_.append("\n").append(2 * depth, ' '); }

  void body(const Region& region, std::size_t depth) {
    text_ += " {";
    for (const Op& inner : region.ops) {
      if (is_bare_yield(inner) && &inner == &region.yield()) break;
      new_line(depth + 1);
      op(inner, depth + 1);
    }
    new_line(depth);
    text_ += "}";
  }

  void op(const Op& op, std::size_t depth) {
    const Values results = op.results.all();
    if (!results.empty()) text_ += listed(results, [&](const Value* value) { return define(value); }) + " = ";
    text_ += op.name();
    if (!op.operands.empty()) text_ += " " + listed(op.operands, [&](const Value* value) { return use(value); });
    text_ += spell(op.attributes);
    if (!results.empty()) text_ += " : " + listed(results, [](const Value* value) { return spell(value->type); });
    text_ += place(op.location);

    for (const auto& region : op.regions) {
      if (region != op.regions[0]) {
        if (op.is(Opcode::If) && region->ops.size() == 1 && is_bare_yield(region->yield())) break;
        text_ += " else";
      }
      const Values arguments = region->arguments.all();
      if (!arguments.empty()) text_ += " (" + listed(arguments, [&](const Value* x) { return declare(x); }) + ")";
      body(*region, depth);
    }
  }

  bool locations_;
  std::string text_;
  std::unordered_map<std::string, int> counts_;  // of the values so far with each name
  std::unordered_map<const Value*, std::string> spellings_;
};

}  // namespace

std::string print(const Kernel& kernel, bool locations) { return Printer(locations).kernel(kernel); }

}  // namespace hocket
