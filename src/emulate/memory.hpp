// Addresses: which bytes they name, whether a warp may touch them, and what a request costs.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>

#include "emulate/decoder.hpp"
#include "emulate/machine.hpp"

namespace hocket::emulate {

// A place in the shared memory of some block of the cluster.
struct SharedPlace {
  Block* block = nullptr;
  uint32_t offset = 0;

  std::byte* data() const { return block->shared.data() + offset; }
  bool operator==(const SharedPlace&) const = default;
};

// The generic address that a lane names.
uint64_t generic_address(Warp& warp, const Address& address, int lane);

// These fail, as a fault of the warp's current instruction, unless all `size` bytes are in bounds.
void check_alignment(const Warp& warp, uint64_t address, uint32_t alignment);
SharedPlace find_shared(Warp& warp, uint64_t generic, uint32_t size, uint32_t alignment);
std::byte* find_global(Warp& warp, uint64_t address, uint64_t size, bool writes);
// In any space. An access to shared memory is recorded, and must lie within 16 aligned bytes.
std::byte* touch(Warp& warp, uint64_t generic, int lane, uint32_t size, AccessKind kind);

// Fails if the access, made after all that `clock` knows, races or lacks a fence. It lies within 16 aligned bytes.
void record_access(SharedPlace place, uint32_t size, const Access& access, const Clock& clock);

// Counts the bank conflicts and sectors of one instruction of one warp.
class Request {
 public:
  Request(Warp& warp, uint32_t size) : warp_(warp), size_(size) {}

  void add(int lane, uint64_t generic);
  void count() const;

 private:
  uint64_t bank_conflicts() const;
  uint64_t sectors() const;

  Warp& warp_;
  uint32_t size_;
  Lanes shared_;
  Lanes global_;
  std::array<uint64_t, kLanes> addresses_{};
};

}  // namespace hocket::emulate
