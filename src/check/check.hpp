// Proves that a kernel's warps and asynchronous units hand shared memory and registers over soundly, for every trip
// count and every interleaving. docs/checker.md says exactly what that covers.
//
// Three ideas carry the proof.
//
// One schedule stands for all. If each arrival at a barrier is ordered after the end of the phase before, and each wait
// lies between the ends of the phases on either side of its own, then every interleaving pairs the same arrivals with
// the same waits. So it is enough to run one schedule (machine.hpp), and to check these orderings along with the races.
//
// That schedule has finitely many states, once ring positions count from a cursor and numbers are known only by how
// they compare. Exploring them gives a graph whose paths include every run (explore.hpp).
//
// What is ordered before what is then a bit-vector dataflow problem on the graph (ordering.hpp).
//
// A fault in the graph may lie on no real run. The verdict is "refuted" only if a run with concrete inputs shows one.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "ir/kernel.hpp"

namespace hocket {

struct Verdict {
  enum class Kind : std::uint8_t { Proved, Refuted, Unknown };

  Kind kind = Kind::Proved;
  Location location;
  std::string message;  // the fault with its trip counts and trace, or why nothing is known
  std::string help;

  [[nodiscard]] std::string_view name() const;  // "proved", "refuted" or "unknown"
};

// Needs: machine IR whose shared memory is planned.
Verdict check(const Kernel& machine);

}  // namespace hocket
