// The common case of an instruction: each lane computes one result from its own operands.
#pragma once

#include <array>
#include <tuple>

#include "emulate/decoder.hpp"
#include "emulate/machine.hpp"

namespace hocket::emulate {

// `function` is a copy, so that the compiler knows that writing a result does not change it.
template <typename Function, typename... Values>
[[gnu::flatten]] void map_lanes(Lanes lanes, const Function function, uint64_t* out, const Values*... in) {
  if (lanes == Lanes::first(kLanes)) {
    for (int lane = 0; lane < kLanes; ++lane) out[lane] = function(in[lane]...);
  } else {
    for (const int lane : lanes) out[lane] = function(in[lane]...);
  }
}

// Takes a result and `kSources` sources from the decoder. `function` maps the sources' bits to the result's.
template <size_t kSources, typename Function>
Action lanewise(Decoder& decoder, Function function) {
  const Row result = decoder.result();
  std::array<Row, kSources> sources{};
  for (Row& source : sources) source = decoder.source();
  const auto bind = [&](auto... rows) -> Action {
    return [=](Warp& warp) { map_lanes(warp.active, function, warp[result], warp[rows]...); };
  };
  return std::apply(bind, sources);
}

// Applies `function` to each element of packed operands.
template <typename Function, typename... Operands>
uint64_t elementwise(Type type, Function function, Operands... operands) {
  if (type.count == 1) return function(operands...);
  return type.truncate(function(type.element(operands, 0)...)) | function(type.element(operands, 1)...) << type.bits;
}

}  // namespace hocket::emulate
