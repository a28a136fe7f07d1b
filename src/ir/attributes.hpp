// The constants that an op, a parameter or a kernel carries beside its operands.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "ir/type.hpp"

namespace hocket {

using Attribute = std::variant<std::int64_t, double, std::string, Ints>;

// A small map, kept in order of name. A flag is the integer 1; a flag that is off is absent.
class Attributes {
 public:
  using Entry = std::pair<std::string, Attribute>;

  Attributes() = default;
  Attributes(std::initializer_list<Entry> entries);

  void set(std::string_view name, Attribute value);
  void set_flag(std::string_view name, bool on = true);
  void erase(std::string_view name);
  // These, and those of `other` that have one of the names.
  [[nodiscard]] Attributes with(const Attributes& other, std::initializer_list<std::string_view> names) const;

  [[nodiscard]] const Attribute* find(std::string_view name) const;
  [[nodiscard]] bool has(std::string_view name) const { return find(name) != nullptr; }
  [[nodiscard]] std::int64_t integer(std::string_view name, std::int64_t absent = 0) const;
  [[nodiscard]] double real(std::string_view name) const;
  [[nodiscard]] std::string_view text(std::string_view name, std::string_view absent = {}) const;
  [[nodiscard]] const Ints& ints(std::string_view name) const;  // empty if absent

  [[nodiscard]] auto begin() const { return entries_.begin(); }
  [[nodiscard]] auto end() const { return entries_.end(); }
  [[nodiscard]] bool empty() const { return entries_.empty(); }

  // Reals compare by their bits: 0.0 and -0.0 differ, and a NaN equals itself.
  bool operator==(const Attributes& other) const;

 private:
  std::vector<Entry> entries_;
};

}  // namespace hocket
