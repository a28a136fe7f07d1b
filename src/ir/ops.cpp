#include "ir/ops.hpp"

#include <array>

namespace hocket {
namespace {

constexpr auto kOps = std::to_array<OpInfo>({
#define OP(opcode, ...) {__VA_ARGS__},
#include "ir/ops.def"
#undef OP
});

}  // namespace

const OpInfo& info(Opcode opcode) { return kOps[static_cast<std::size_t>(opcode)]; }

std::optional<Opcode> opcode_named(std::string_view name) {
  for (std::size_t i = 0; i < kOps.size(); ++i) {
    if (kOps[i].name == name) return static_cast<Opcode>(i);
  }
  return std::nullopt;
}

}  // namespace hocket
