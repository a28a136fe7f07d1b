#include "compile/record.hpp"

#include <cstring>

namespace hocket {
namespace {

// Each field follows its size, and the checksum of all those bytes comes last.
using Word = std::size_t;

void append(std::string& bytes, Word word) { bytes.append(reinterpret_cast<const char*>(&word), sizeof word); }

Word word_at(std::string_view bytes) {
  Word word = 0;
  std::memcpy(&word, bytes.data(), sizeof word);
  return word;
}

Word checksum(std::string_view bytes) { return std::hash<std::string_view>{}(bytes); }

}  // namespace

std::string pack_record(std::initializer_list<std::string_view> fields) {
  std::string record;
  for (const std::string_view field : fields) {
    append(record, field.size());
    record += field;
  }
  append(record, checksum(record));
  return record;
}

std::vector<std::string> unpack_record(std::string_view record) {
  if (record.size() < sizeof(Word)) return {};
  std::string_view rest = record.substr(0, record.size() - sizeof(Word));
  if (checksum(rest) != word_at(record.substr(rest.size()))) return {};
  std::vector<std::string> fields;
  while (!rest.empty()) {
    if (rest.size() < sizeof(Word) || word_at(rest) > rest.size() - sizeof(Word)) return {};
    fields.emplace_back(rest.substr(sizeof(Word), word_at(rest)));
    rest.remove_prefix(sizeof(Word) + fields.back().size());
  }
  return fields;
}

}  // namespace hocket
