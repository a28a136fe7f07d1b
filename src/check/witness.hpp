// Looks for inputs on which the protocol really goes wrong, by running it on seeded numbers of growing size, and then
// makes those as small as it can.
//
// Parameters, the grid, loaded scalars and the results of atomics are free to choose. A run that branches on anything
// else, such as a reduction or a float, is given up: no input need lead that way.
#pragma once

#include <optional>
#include <vector>

#include "check/machine.hpp"

namespace hocket::checker {

using Inputs = std::vector<std::pair<Term, std::int64_t>>;

struct Witness {
  Inputs inputs;  // in the order in which the run asked for them
  Trace trace;    // up to the fault
  std::optional<Fault> fault;
  bool is_complete = false;  // the run ended, or came to a deadlock
};

// One run. Inputs that are not `given` are drawn from 0 to `scale`.
Witness run_with(const Protocol& protocol, Terms& terms, const Inputs& given, std::int64_t scale, std::uint64_t seed);

std::optional<Witness> find_witness(const Protocol& protocol, Terms& terms);

}  // namespace hocket::checker
