// Any text is refused with a syntax error, or gives a kernel that the verifier can judge and whose text round-trips.
#include <fmt/format.h>

#include <cstdint>
#include <optional>
#include <stdexcept>

#include "ir/text.hpp"
#include "ir/verify.hpp"

namespace {

using namespace hocket;

std::optional<Kernel> parsed(std::string_view text) {
  try {
    return parse(text);
  } catch (const Error& error) {
    if (error.kind != ErrorKind::Syntax) throw;
    return std::nullopt;
  }
}

bool is_valid(const Kernel& kernel) {
  try {
    verify(kernel);
    return true;
  } catch (const Error&) {
    return false;
  }
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {  // NOLINT(*-identifier-naming)
  const std::optional<Kernel> kernel = parsed({reinterpret_cast<const char*>(data), size});
  if (!kernel) return 0;
  const std::string text = print(*kernel, /*locations=*/true);
  if (!is_valid(*kernel)) return 0;

  const Kernel again = parse(text);
  verify(again);
  if (print(again, /*locations=*/true) != text)
    throw std::logic_error(fmt::format("this does not round-trip:\n{}", text));
  return 0;
}
