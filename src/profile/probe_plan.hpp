// What the probes of a kernel measure, and where they write it.
//
// A few blocks, spread evenly over the launch, are recorded. In each, one thread of every warp group writes a track.
// Its time is cut into spans, each of which ends at a probe and is charged to that probe's site. A track is these
// 64-bit words, all zero before the launch:
//
//   0          the SM's clock at the start << 32 | the block's number
//   1, 2       the GPU's timer, in nanoseconds, at the start and at the end
//   totals     for each site, its visits << 38 | its cycles, of the spans that have no event
//   events     for each span until there is no more room, the clock at its end << 32 | the place of its site's total
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace hocket {

// Of several kinds of work on one source line, the later here names the span.
enum class Activity : std::uint8_t {
  Compute,
  Load,
  Store,
  Multiply,
  // Waits:
  FullSlot,
  EmptySlot,
  Products,
  Staging,
  Copies,
  Sync,
  Turn,
  PreviousGrid,
};

struct ProbeSite {
  Activity activity = Activity::Compute;
  std::string channel;  // of a wait for a slot
  std::string file;
  int first_line = 0;
  int last_line = 0;
  std::int64_t tensor_cycles = 0;  // for which the wgmma of one visit occupy the SM's tensor cores
  bool ends_block = false;         // the last span of a logical block in a persistent kernel
};

struct ProbedGroup {
  std::string role;
  int index = 0;  // among the role's warp groups
};

struct ProbePlan {
  static constexpr int kBlocks = 4;
  static constexpr int kFirstTotal = 3;
  static constexpr int kCycleBits = 38;

  std::vector<ProbeSite> sites;
  std::vector<ProbedGroup> groups;
  std::int64_t events = 0;  // the most in one track

  [[nodiscard]] std::int64_t first_event() const { return kFirstTotal + std::ssize(sites); }
  [[nodiscard]] std::int64_t track_words() const { return first_event() + events; }
  [[nodiscard]] std::int64_t words() const { return kBlocks * std::ssize(groups) * track_words(); }
};

}  // namespace hocket
