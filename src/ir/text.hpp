// The text form of the IR. Parsing what `print` wrote gives the same kernel, bit for bit.
//
//   tile kernel scale(%x: pointer<f32> {alias = 0, array = "x"}, %n: i32) {occupancy = 2} {
//     %c0 = constant {value = 0} : i32                          // a comment
//     %sum, %last = for %c0, %n, %c1, %zero, %c0 : f32[8], i32 (%k: i32, %sum.1: f32[8], %last.1: i32) {
//       yield %sum.1, %k
//     }
//     if %p {
//       assert %q {message = "oh"} at "scale.py":14:3
//     } else {
//     }
//   }
//
// A kernel starts with its level: `tile`, `temporal` or `machine`. An op takes one line:
//
//   results = name operands {attributes} : result types  at location  (region arguments) {
//
// Every part but the name may be absent. A flag is its bare name, and a yield of nothing is left out, as is an `else`
// that holds nothing more. A value is `%name` or `%"any text"`. A suffix such as `.1` tells apart values of one name,
// and
// `%7` has none. A location lists its callers after `from`.
//
// For brevity, a constant may be written where it is used, as in `add %k, i32(1)` or `f32[8, 8](0)`, and the type of an
// elementwise op may be left out where it follows from the operands. `print` does neither.
#pragma once

#include <string>
#include <string_view>

#include "ir/kernel.hpp"

namespace hocket {

// Regions, and the callers of a location, nest at most this deep in text.
inline constexpr int kMaxTextNesting = 1024;

// Takes broken IR too, so that it can be looked at.
std::string print(const Kernel& kernel, bool locations = false);

// Throws a Syntax error that has the line and column. An op with no location of its own gets its place in the text,
// in the file "<ir>". The result is not verified.
Kernel parse(std::string_view text);

}  // namespace hocket
