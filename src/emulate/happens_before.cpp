#include "emulate/happens_before.hpp"

#include <algorithm>

namespace hocket::emulate {
namespace {

bool is_same_operation(const Access& a, const Access& b) {
  return a.agent == b.agent && a.time == b.time && a.instruction == b.instruction && a.kind == b.kind;
}

bool may_follow(const Access& earlier, const Access& later, const Clock& clock) {
  if (!(earlier.kind.writes || later.kind.writes) || (earlier.kind.atomic && later.kind.atomic)) return true;
  const bool needs_fence = earlier.kind.writes && !earlier.kind.async_proxy && later.kind.async_proxy;
  return earlier.time <= (needs_fence ? clock.fenced(earlier.agent) : clock.seen(earlier.agent));
}

// Whether whatever may follow `later` may follow `earlier` too.
bool supersedes(const Access& later, const Access& earlier) {
  if (later.kind.writes && !later.kind.atomic) return true;
  return earlier.agent == later.agent && earlier.time <= later.time && earlier.kind == later.kind;
}

}  // namespace

void Clock::learn(Agent agent, uint32_t time) {
  if (agent >= entries_.size()) entries_.resize(agent + 1);
  entries_[agent].seen = std::max(entries_[agent].seen, time);
}

void Clock::join(const Clock& other) {
  if (other.entries_.size() > entries_.size()) entries_.resize(other.entries_.size());
  for (size_t agent = 0; agent < other.entries_.size(); ++agent) {
    entries_[agent].seen = std::max(entries_[agent].seen, other.entries_[agent].seen);
    entries_[agent].fenced = std::max(entries_[agent].fenced, other.entries_[agent].fenced);
  }
}

void Clock::fence_proxies() {
  for (Entry& entry : entries_) entry.fenced = entry.seen;
}

const Access* Shadow::record(uint32_t offset, uint32_t size, Access access, const Clock& clock) {
  std::vector<Access>& cell = cells_[offset / kCell];
  const auto bytes = static_cast<uint16_t>(((1U << size) - 1) << offset % kCell);
  access.bytes = bytes;
  for (size_t i = 0; i < cell.size();) {
    Access& earlier = cell[i];
    if (is_same_operation(earlier, access)) {
      access.bytes |= earlier.bytes;
      earlier.bytes = 0;
    } else if ((earlier.bytes & bytes) != 0) {
      if (!may_follow(earlier, access, clock)) return &earlier;
      if (supersedes(access, earlier)) earlier.bytes &= ~bytes;
    }
    if (earlier.bytes != 0) {
      ++i;
    } else {
      earlier = cell.back();
      cell.pop_back();
    }
  }
  cell.push_back(access);
  return nullptr;
}

const Access* Shadow::find_unfinished(const Clock& clock) const {
  for (const std::vector<Access>& cell : cells_) {
    for (const Access& access : cell) {
      if (access.time > clock.seen(access.agent)) return &access;
    }
  }
  return nullptr;
}

}  // namespace hocket::emulate
