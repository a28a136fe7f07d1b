// Knows which of a warp's registers belong to a wgmma in flight.
//
// A wgmma's result is computed when it is issued. Nothing can tell, since every use of its registers before its wait is
// refused here, and every write to its operands in shared memory is a race.
//
// PTX registers are virtual, and NVVM leaves moves between them that ptxas coalesces. So a move is not a use: it hands
// the state of its source to its destination.
#pragma once

#include <cstdint>
#include <deque>
#include <span>
#include <vector>

#include "emulate/kernel.hpp"

namespace hocket::emulate {

class ProductTracker {
 public:
  explicit ProductTracker(Row rows) : registers_(rows) {}

  // Checks and notes what the warp's current instruction does to registers.
  void observe(const Warp& warp, const Instruction& instruction);

  void fence() { ++fences_; }
  // Returns the product's number, from 1.
  uint32_t issue(const Warp& warp, std::span<const Row> accumulators, std::span<const Row> operands);
  void commit() { groups_.push_back(issued_); }
  // Retires all but the last `pending` groups, and returns the number of the last product retired.
  uint32_t wait(size_t pending);

  uint32_t issued() const { return issued_; }

 private:
  struct Register {
    uint32_t product = 0;      // the last to use it
    uint32_t instruction = 0;  // that product, or the write that came after it
    uint32_t fences_needed = 0;
    bool accumulates = false;
  };

  void check_fenced(const Warp& warp, const Register& state) const;
  void check_idle(const Warp& warp, const Register& state, const char* verb) const;

  std::vector<Register> registers_;
  std::deque<uint32_t> groups_;  // the last product of each
  uint32_t issued_ = 0;
  uint32_t retired_ = 0;
  uint32_t fences_ = 0;
};

}  // namespace hocket::emulate
