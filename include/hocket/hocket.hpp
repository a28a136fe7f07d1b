// Hocket in C++: write a tile kernel as a lambda, and then launch, interpret, emulate, compile or export it.
//
//   namespace ct = hocket;
//
//   const auto twice = ct::kernel("twice", [](ct::Array x, ct::Array y) {
//     ct::store(y, {ct::bid(0)}, 2 * ct::load(x, {ct::bid(0)}, {1024}));
//   });
//   ct::launch(stream, {ct::cdiv(n, 1024)}, twice, {x, y});
//
// Names mean what they mean in Python. docs/cpp.md says what differs. Include this header, and not its parts.
#pragma once

#include "hocket/arguments.hpp"
#include "hocket/control.hpp"
#include "hocket/dtypes.hpp"
#include "hocket/errors.hpp"
#include "hocket/kernel.hpp"
#include "hocket/launch.hpp"
#include "hocket/memory.hpp"
#include "hocket/operations.hpp"
#include "hocket/temporal.hpp"
#include "hocket/tile.hpp"

// The library's symbols carry the version of this interface, and so cannot meet those of the compiler behind it.
namespace hocket {
using namespace v1;
}
