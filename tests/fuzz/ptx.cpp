// Any text is refused with a Fault, or is parsed, decoded and linked.
#include <cstdint>

#include "emulate/emulator.hpp"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {  // NOLINT(*-identifier-naming)
  try {
    const hocket::emulate::Program program({reinterpret_cast<const char*>(data), size});
  } catch (const hocket::emulate::Fault& fault) {
    if (fault.kind() != hocket::emulate::FaultKind::Unsupported) throw;
  }
  return 0;
}
