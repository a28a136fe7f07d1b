#include "emulate/overlap.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "emulate/machine.hpp"

namespace hocket::emulate {
namespace {

bool knows_of_wait(const Warp& warp) {
  return std::ranges::any_of(warp.cluster.grid_waits,
                             [&](const auto& wait) { return warp.clock.seen(wait.first) >= wait.second; });
}

}  // namespace

void InFlight::Bytes::add(uint64_t begin, uint64_t end) {
  auto run = ends_.upper_bound(begin);
  if (run != ends_.begin() && std::prev(run)->second >= begin) --run;
  for (; run != ends_.end() && run->first <= end; run = ends_.erase(run)) {
    begin = std::min(begin, run->first);
    end = std::max(end, run->second);
  }
  ends_.emplace_hint(run, begin, end);
}

bool InFlight::Bytes::meets(uint64_t begin, uint64_t end) const {
  const auto after = ends_.lower_bound(end);
  return after != ends_.begin() && std::prev(after)->second > begin;
}

void InFlight::start(const std::string& kernel, bool is_dependent) {
  if (!is_dependent) earlier_.clear();
  running_ = {.kernel = kernel};
  outlasts_earlier_ = false;
}

void InFlight::end() {
  if (outlasts_earlier_) earlier_.clear();
  earlier_.push_back(std::move(running_));
}

void InFlight::access(Warp& warp, uint64_t address, uint64_t size, bool writes) {
  (writes ? running_.written : running_.read).add(address, address + size);
  if (knows_of_wait(warp)) return;
  for (const Footprint& other : earlier_) {
    const bool is_written = other.written.meets(address, address + size);
    if (!is_written && !(writes && other.read.meets(address, address + size))) continue;
    warp.fail(
        FaultKind::Race,
        fmt::format("{} global memory that the earlier kernel {} may still be {}: no griddepcontrol.wait orders them",
                    writes ? "writes" : "reads", other.kernel, is_written ? "writing" : "reading"));
  }
}

// A block's first signal counts, so all of its signals have to follow a wait. The block ends after every warp.
void InFlight::let_next_start(const Warp& warp) {
  Block& block = warp.block;
  const auto has_waited = [](const Warp& each) { return knows_of_wait(each); };
  if (warp.has_exited()) {
    outlasts_earlier_ |= !block.signals_before_waiting && std::ranges::any_of(block.warps, has_waited);
  } else {
    block.signals_before_waiting |= !has_waited(warp);
  }
}

}  // namespace hocket::emulate
