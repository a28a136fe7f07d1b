#include "profile/tracks.hpp"

#include <algorithm>
#include <iterator>

namespace hocket {
namespace {

std::uint32_t clock_of(std::uint64_t word) { return word >> 32; }
std::uint32_t rest_of(std::uint64_t word) { return word; }

// The clock has 32 bits, so only its differences mean anything.
Track read_track(const ProbePlan& plan, std::span<const std::uint64_t> words, std::uint32_t origin) {
  Track track{.block = rest_of(words[0]),
              .start = static_cast<std::int32_t>(clock_of(words[0]) - origin),
              .nanoseconds = static_cast<std::int64_t>(words[2] - words[1])};
  for (const std::uint64_t total : words.subspan(ProbePlan::kFirstTotal, plan.sites.size())) {
    track.totals.push_back({static_cast<std::int64_t>(total >> ProbePlan::kCycleBits),
                            static_cast<std::int64_t>(total % (std::uint64_t{1} << ProbePlan::kCycleBits))});
  }
  std::int64_t time = track.start;
  std::uint32_t clock = clock_of(words[0]);
  for (const std::uint64_t event : words.subspan(plan.first_event())) {
    if (event == 0) break;
    const int site = static_cast<int>(rest_of(event) - ProbePlan::kFirstTotal);
    const std::uint32_t cycles = clock_of(event) - clock;
    clock = clock_of(event);
    time += cycles;
    track.events.push_back({site, time});
    track.totals[site].visits += 1;
    track.totals[site].cycles += cycles;
  }
  return track;
}

std::vector<Track> read_block(const ProbePlan& plan, std::span<const std::uint64_t> words) {
  std::vector<Track> tracks;
  for (const ProbedGroup& group : plan.groups) {
    const auto own = words.subspan(tracks.size() * plan.track_words(), plan.track_words());
    tracks.push_back(read_track(plan, own, clock_of(words[0])));
    tracks.back().group = group;
  }
  const std::int64_t earliest = std::ranges::min_element(tracks, {}, &Track::start)->start;
  for (Track& track : tracks) {
    track.start -= earliest;
    for (Track::Event& event : track.events) event.end -= earliest;
  }
  return tracks;
}

}  // namespace

std::vector<Track> read_tracks(const ProbePlan& plan, std::span<const std::uint64_t> words) {
  std::vector<Track> tracks;
  const std::size_t block_words = words.size() / ProbePlan::kBlocks;
  for (std::size_t first = 0; first < words.size(); first += block_words) {
    const auto block = words.subspan(first, block_words);
    if (block[plan.first_event()] == 0) continue;  // the launch had too few blocks
    std::ranges::move(read_block(plan, block), std::back_inserter(tracks));
  }
  return tracks;
}

}  // namespace hocket
