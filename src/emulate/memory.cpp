#include "emulate/memory.hpp"

#include <fmt/format.h>

#include <algorithm>

namespace hocket::emulate {
namespace {

constexpr uint32_t kOffsetMask = (1U << kRankShift) - 1;
constexpr uint32_t kBanks = 32;
constexpr uint32_t kBankWidth = 4;
constexpr uint32_t kSector = 32;

bool fits(uint64_t offset, uint64_t size, uint64_t room) { return offset <= room && size <= room - offset; }
uint64_t start_of(const Buffer& buffer) { return reinterpret_cast<uintptr_t>(buffer.data); }
const char* verb(bool writes) { return writes ? "writes" : "reads"; }

[[noreturn]] void fail_outside_buffers(const Warp& warp, uint64_t address, uint64_t size, bool writes) {
  const auto distance = [=](const Buffer& buffer) {
    const uint64_t offset = address - start_of(buffer);
    return address < start_of(buffer) ? -offset : offset - std::min<uint64_t>(offset, buffer.size - 1);
  };
  const std::vector<Buffer>& buffers = warp.machine.launch.buffers;
  const auto nearest = std::min_element(buffers.begin(), buffers.end(),
                                        [&](const Buffer& a, const Buffer& b) { return distance(a) < distance(b); });
  if (nearest == buffers.end() || distance(*nearest) >> 32 != 0) {
    warp.fail(FaultKind::OutOfBounds,
              fmt::format("{} {} bytes at {:#x}, far from every buffer", verb(writes), size, address));
  }
  const uint64_t offset = address - start_of(*nearest);
  warp.fail(
      FaultKind::OutOfBounds,
      fmt::format("{} {} bytes at offset {} of `{}`, which {}", verb(writes), size, static_cast<int64_t>(offset),
                  nearest->name,
                  fits(offset, size, nearest->size) ? "is read-only" : fmt::format("has {} bytes", nearest->size)));
}

std::byte* find_in(const Warp& warp, std::byte* start, uint64_t room, uint64_t address, uint64_t size,
                   std::string_view space) {
  const auto offset = static_cast<uint32_t>(address);
  if (fits(offset, size, room)) return start + offset;
  warp.fail(FaultKind::OutOfBounds, fmt::format("touches {} bytes at offset {} of {}, which has {}", size,
                                                static_cast<int32_t>(offset), space, room));
}

[[noreturn]] void fail_unordered(Cluster& cluster, const std::string& place, const Access& earlier, const Access& later,
                                 const Clock& clock) {
  const bool is_race = earlier.time > clock.seen(earlier.agent);
  const std::string other =
      fmt::format("the {} by {} in {}", earlier.kind.writes ? "write" : "read",
                  cluster.machine.describe(earlier.instruction), cluster.warp(earlier.warp).describe());
  cluster.machine.fail(is_race ? FaultKind::Race : FaultKind::MissingFence, cluster.warp(later.warp), later.instruction,
                       fmt::format("{} {}, {}", verb(later.kind.writes), place,
                                   is_race ? fmt::format("and races with {}: no barrier or wait orders them", other)
                                           : fmt::format("with no fence.proxy.async after {}", other)));
}

}  // namespace

uint64_t generic_address(Warp& warp, const Address& address, int lane) {
  const uint64_t value = warp[address.base][lane] + address.offset;
  switch (address.space) {
    case Space::Local: return address_in(Window::Local, value);
    case Space::SharedCluster: return address_in(Window::Shared, value);
    case Space::Shared: {
      const uint32_t rank = static_cast<uint32_t>(value) >> kRankShift;
      if (rank != 0 && rank != warp.block.rank) {
        warp.fail(FaultKind::OutOfBounds,
                  fmt::format("names {:#x}, which is not in its block's shared memory", static_cast<uint32_t>(value)));
      }
      return address_in(Window::Shared, value | warp.block.rank << kRankShift);
    }
    default: return value;
  }
}

void check_alignment(const Warp& warp, uint64_t address, uint32_t alignment) {
  if ((address & (alignment - 1)) == 0) return;
  warp.fail(FaultKind::Misaligned, fmt::format("needs an address aligned to {} bytes, but its own is off by {}",
                                               alignment, address & (alignment - 1)));
}

SharedPlace find_shared(Warp& warp, uint64_t generic, uint32_t size, uint32_t alignment) {
  const uint32_t rank = static_cast<uint32_t>(generic) >> kRankShift;
  const uint32_t offset = generic & kOffsetMask;
  Block* block = rank == warp.block.rank ? &warp.block : nullptr;
  if (block == nullptr && rank < warp.cluster.blocks.size()) block = &warp.cluster.blocks[rank];
  if (!is_in(Window::Shared, generic) || block == nullptr || offset < kReservedShared ||
      !fits(offset, size, block->shared.size())) {
    warp.fail(FaultKind::OutOfBounds,
              fmt::format("touches {} bytes at {:#x} in shared memory, which runs from {:#x} to {:#x}", size,
                          static_cast<uint32_t>(generic), kReservedShared, warp.block.shared.size()));
  }
  check_alignment(warp, offset, alignment);
  if (block->has_exited) {
    warp.fail(FaultKind::EarlyExit,
              fmt::format("touches the shared memory of {}, which has exited", block->describe()));
  }
  return {block, offset};
}

std::byte* find_global(Warp& warp, uint64_t address, uint64_t size, bool writes) {
  Machine& machine = warp.machine;
  const std::vector<Buffer>& buffers = machine.launch.buffers;
  if (is_in(Window::Variables, address)) {
    return find_in(warp, machine.variables.data(), machine.variables.size(), address, size, "the module's data");
  }
  if (is_in(Window::Parameters, address) && !writes) {
    return find_in(warp, machine.parameters.data(), machine.parameters.size(), address, size, "the parameter block");
  }
  for (size_t tried = 0; tried < buffers.size(); ++tried) {
    const Buffer& buffer = buffers[machine.last_buffer];
    const uint64_t offset = address - start_of(buffer);
    if (fits(offset, size, buffer.size) && (buffer.writable || !writes)) {
      if (machine.launch.in_flight != nullptr) machine.launch.in_flight->access(warp, address, size, writes);
      return static_cast<std::byte*>(const_cast<void*>(buffer.data)) + offset;
    }
    machine.last_buffer = (machine.last_buffer + 1) % buffers.size();
  }
  fail_outside_buffers(warp, address, size, writes);
}

std::byte* touch(Warp& warp, uint64_t generic, int lane, uint32_t size, AccessKind kind) {
  if (is_in(Window::Shared, generic)) {
    if (size > ShadowMemory::kCell) warp.fail(FaultKind::IllegalInstruction, "is too wide for shared memory");
    const SharedPlace place = find_shared(warp, generic, size, size);
    record_access(place, size, warp.access(kind), warp.clock);
    return place.data();
  }
  const bool is_local = is_in(Window::Local, generic);
  std::byte* data =
      is_local ? find_in(warp, warp.local_memory(lane), warp.machine.kernel.local_bytes, generic, size, "local memory")
               : find_global(warp, generic, size, kind.writes);
  check_alignment(warp, generic, size);
  if (!is_local) record_access(warp.cluster, data, size, warp.access(kind), warp.clock);
  return data;
}

void record_access(SharedPlace place, uint32_t size, const Access& access, const Clock& clock) {
  const Access* earlier = place.block->shadow.record(place.offset, size, access, clock);
  if (earlier == nullptr) return;
  fail_unordered(place.block->cluster,
                 fmt::format("shared memory at {:#x} of {}", place.offset, place.block->describe()), *earlier, access,
                 clock);
}

void record_access(Cluster& cluster, const std::byte* data, uint32_t size, Access access, const Clock& clock) {
  const Launch& launch = cluster.machine.launch;
  if (launch.roles.size() < 2) return;
  const auto offset_in = [&](const Buffer& buffer) { return reinterpret_cast<uintptr_t>(data) - start_of(buffer); };
  const auto buffer =
      std::ranges::find_if(launch.buffers, [&](const Buffer& each) { return offset_in(each) < each.size; });
  if (buffer == launch.buffers.end()) return;
  std::set<const Buffer*>& written = cluster.machine.written_buffers;
  if (access.kind.writes) written.insert(&*buffer);
  if (!written.contains(&*buffer)) return;
  access.role = static_cast<uint16_t>(cluster.warp(access.warp).role);
  if (const Access* earlier = cluster.shadow.record(data, size, access, clock))
    fail_unordered(cluster, fmt::format("`{}` at byte {}", buffer->name, offset_in(*buffer)), *earlier, access, clock);
}

void Request::add(int lane, uint64_t generic) {
  if (is_in(Window::Local, generic) || is_in(Window::Parameters, generic)) return;
  (is_in(Window::Shared, generic) ? shared_ : global_) |= Lanes::only(lane);
  addresses_[lane] = generic;
}

void Request::count() const {
  if (!shared_.empty()) {
    ++warp_.counters.shared_requests;
    warp_.counters.bank_conflicts += bank_conflicts();
  }
  if (!global_.empty()) {
    ++warp_.counters.global_requests;
    warp_.counters.global_sectors += sectors();
  }
}

// The banks serve 128 bytes a pass, so accesses of 8 and 16 bytes go by halves and quarters of the warp. Within each,
// the passes are the most distinct words that any one bank is asked for.
uint64_t Request::bank_conflicts() const {
  const uint32_t unit = std::max(size_, kBankWidth);
  const uint32_t together = kBanks * kBankWidth / unit;
  uint64_t conflicts = 0;
  for (uint32_t first = 0; first < kLanes; first += together) {
    std::array<Lanes, kBanks> askers{};
    int passes = 1;
    for (const int lane : (shared_ & Lanes::first(first + together)) - Lanes::first(first)) {
      const uint64_t word = addresses_[lane] >> std::countr_zero(unit);
      Lanes& others = askers[word & (together - 1)];
      bool is_broadcast = false;
      for (const int other : others) is_broadcast |= addresses_[other] >> std::countr_zero(unit) == word;
      if (is_broadcast) continue;
      if (!others.empty()) passes = std::max(passes, std::popcount(others.bits) + 1);
      others |= Lanes::only(lane);
    }
    conflicts += passes - 1;
  }
  return conflicts;
}

uint64_t Request::sectors() const {
  std::array<uint64_t, kLanes> sectors{};
  uint64_t* end = sectors.data();
  for (const int lane : global_) *end++ = addresses_[lane] / kSector;
  if (!std::is_sorted(sectors.data(), end)) std::sort(sectors.data(), end);
  return std::unique(sectors.data(), end) - sectors.data();
}

}  // namespace hocket::emulate
