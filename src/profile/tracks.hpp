// Reads what the probes wrote.
#pragma once

#include <span>

#include "profile/probe_plan.hpp"

namespace hocket {

// One warp group of one block. Times are cycles since the first group of that block started.
struct Track {
  struct Total {
    std::int64_t visits = 0;
    std::int64_t cycles = 0;
  };
  struct Event {
    int site = 0;
    std::int64_t end = 0;  // it starts where the one before it ends
  };

  std::uint32_t block = 0;
  ProbedGroup group;
  std::int64_t start = 0;
  std::int64_t nanoseconds = 0;  // from start to end
  std::vector<Total> totals;     // for each site, over the whole kernel
  std::vector<Event> events;     // as many of the first spans as there was room for
};

// In order of block, and then of group.
std::vector<Track> read_tracks(const ProbePlan& plan, std::span<const std::uint64_t> words);

}  // namespace hocket
