#include "ir/print_format.hpp"

namespace hocket {

std::optional<std::vector<FormatPiece>> split_format(std::string_view format) {
  const auto take = [&](std::size_t count) {
    const std::string_view front = format.substr(0, count);
    format.remove_prefix(front.size());
    return front;
  };
  const auto take_any = [&](std::string_view characters) { return take(format.find_first_not_of(characters)); };
  constexpr std::string_view kDigits = "0123456789";
  constexpr std::string_view kConversions = "diuoxXcfFeEgGaA";

  std::vector<FormatPiece> pieces(1);
  while (true) {
    FormatPiece& piece = pieces.back();
    piece.text += take(format.find('%'));
    if (take(1).empty()) return pieces;
    if (format.starts_with('%')) {
      piece.text += take(1);
      continue;
    }
    piece.options += take_any("-+ #0");
    piece.options += take_any(kDigits);
    if (format.starts_with('.')) piece.options += take(1);
    piece.options += take_any(kDigits);
    if (format.empty() || kConversions.find(format[0]) == std::string_view::npos) return std::nullopt;
    piece.conversion = take(1)[0];
    pieces.emplace_back();
  }
}

}  // namespace hocket
