// Takes apart the `format` of a print op.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace hocket {

struct FormatPiece {
  std::string text;     // to print as it stands: "%%" has become "%"
  std::string options;  // flags, width and precision of the conversion that follows the text, as in "-8.3"
  char conversion = 0;  // one of "diuoxXcfFeEgGaA"; 0 in the last piece alone
};

// One piece for each conversion, and one for the rest. Gives nothing if the format is malformed.
std::optional<std::vector<FormatPiece>> split_format(std::string_view format);

}  // namespace hocket
