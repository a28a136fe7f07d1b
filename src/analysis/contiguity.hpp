// How an access lies in memory, which decides how wide its instructions can be.
#pragma once

#include "analysis/facts.hpp"
#include "ir/access.hpp"

namespace hocket {

// Lengths count elements, are powers of two, and speak of runs along `axis` that start at multiples of their length.
struct Contiguity {
  int axis = -1;       // the tile axis whose neighbours are neighbours in memory, or -1
  int view_axis = -1;  // the axis of the view that it walks
  int nearest = -1;    // `axis`, or else one along which most neighbours lie within a few elements, or -1

  bool is_strided = false;  // no axis is near, and along one the neighbours are known to lie about a line or more apart
  bool is_untested = false;  // the address was computed on the device, so no launch has seen how it is aligned

  std::int64_t widest = 1;   // runs that 16 bytes hold, and that are aligned often enough to be worth a test
  std::int64_t aligned = 1;  // runs that the indices leave aligned too; at most `widest`
  std::int64_t bounded = 1;  // runs that are wholly inside the view or wholly outside
  std::int64_t masked = 1;   // runs over which the mask is constant
};

Contiguity contiguity_of(const Access& access, const Facts& facts);

}  // namespace hocket
