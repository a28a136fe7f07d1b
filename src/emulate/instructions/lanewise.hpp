// The common case of an instruction: each lane computes one result from its own operands.
#pragma once

#include <array>
#include <tuple>

#include "emulate/decoder.hpp"
#include "emulate/machine.hpp"

namespace hocket::emulate {

// Takes a result and `kSources` sources from the decoder. `function` maps the sources' bits to the result's.
template <size_t kSources, typename Function>
Action lanewise(Decoder& decoder, Function function) {
  const Row result = decoder.result();
  std::array<Row, kSources> sources{};
  for (Row& source : sources) source = decoder.source();
  return std::apply(
      [=](auto... rows) -> Action {
        return [=](Warp& warp) {
          [&](uint64_t* out, const auto*... in) {
            for (const int lane : warp.active) out[lane] = function(in[lane]...);
          }(warp[result], warp[rows]...);
        };
      },
      sources);
}

// Applies `function` to each element of packed operands.
template <typename Function, typename... Operands>
uint64_t elementwise(Type type, Function function, Operands... operands) {
  if (type.count == 1) return function(operands...);
  return type.truncate(function(type.element(operands, 0)...)) | function(type.element(operands, 1)...) << type.bits;
}

}  // namespace hocket::emulate
