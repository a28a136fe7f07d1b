// A few strings packed into one, for a file or a pipe. A checksum tells a whole record from a damaged one.
#pragma once

#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

namespace hocket {

std::string pack_record(std::initializer_list<std::string_view> fields);

// Empty unless `record` is exactly what pack_record made.
std::vector<std::string> unpack_record(std::string_view record);

}  // namespace hocket
