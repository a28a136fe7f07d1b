// Tries every interleaving of one concrete run. The proof rests on one schedule and on happens-before; this uses
// neither, and so is what tests hold the proof against. No compile calls it.
//
// Warps move one at a time, and copies land at any moment. A fault is a state that shows it outright: nobody can move,
// a barrier overflows, two conflicting accesses are under way at once, a block that has ended is signalled, or all have
// ended and a copy has not. Lanes, proxy fences and registers are not modelled.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>

#include "ir/kernel.hpp"

namespace hocket {

enum class Interleavings : std::uint8_t { Sound, Faulty, TooMany };

// `input` gives the number for each parameter, grid extent and loaded scalar that steers the run. Without it, the
// run is that by which the checker refutes the protocol, and nothing is tried if it has none.
std::optional<Interleavings> interleave(const Kernel& machine, const std::function<std::int64_t(const Value&)>& input);

}  // namespace hocket
