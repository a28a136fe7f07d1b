#include "ir/attributes.hpp"

#include <algorithm>
#include <bit>

#include "ir/diagnostic.hpp"

namespace hocket {
namespace {

template <class T>
const T& as(const Attribute* attribute, std::string_view name) {
  const T* value = std::get_if<T>(attribute);
  if (value == nullptr) internal_error("the attribute '" + std::string(name) + "' is missing or of the wrong kind");
  return *value;
}

bool identical(const Attributes::Entry& a, const Attributes::Entry& b) {
  const double* x = std::get_if<double>(&a.second);
  const double* y = std::get_if<double>(&b.second);
  if (x == nullptr || y == nullptr) return a == b;
  return a.first == b.first && std::bit_cast<std::uint64_t>(*x) == std::bit_cast<std::uint64_t>(*y);
}

}  // namespace

Attributes::Attributes(std::initializer_list<Entry> entries) {
  for (const auto& [name, value] : entries) set(name, value);
}

void Attributes::set(std::string_view name, Attribute value) {
  erase(name);
  const auto later = std::ranges::find_if(entries_, [&](const Entry& entry) { return entry.first > name; });
  entries_.emplace(later, name, std::move(value));
}

void Attributes::set_flag(std::string_view name, bool on) { on ? set(name, 1) : erase(name); }

Attributes Attributes::with(const Attributes& other, std::initializer_list<std::string_view> names) const {
  Attributes both = *this;
  for (const std::string_view name : names) {
    if (const Attribute* attribute = other.find(name)) both.set(name, *attribute);
  }
  return both;
}

void Attributes::erase(std::string_view name) {
  std::erase_if(entries_, [&](const Entry& entry) { return entry.first == name; });
}

const Attribute* Attributes::find(std::string_view name) const {
  for (const auto& [key, value] : entries_) {
    if (key == name) return &value;
  }
  return nullptr;
}

std::int64_t Attributes::integer(std::string_view name, std::int64_t absent) const {
  return has(name) ? as<std::int64_t>(find(name), name) : absent;
}

double Attributes::real(std::string_view name) const { return as<double>(find(name), name); }

std::string_view Attributes::text(std::string_view name, std::string_view absent) const {
  return has(name) ? std::string_view(as<std::string>(find(name), name)) : absent;
}

const Ints& Attributes::ints(std::string_view name) const {
  static const Ints none;
  return has(name) ? as<Ints>(find(name), name) : none;
}

bool Attributes::operator==(const Attributes& other) const {
  return std::ranges::equal(entries_, other.entries_, identical);
}

}  // namespace hocket
