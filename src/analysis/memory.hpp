// Which accesses to global memory can meet.
#pragma once

#include <functional>
#include <set>
#include <unordered_map>
#include <unordered_set>

#include "analysis/facts.hpp"
#include "ir/kernel.hpp"

namespace hocket {

// The alias classes of the arrays that a pointer may point into.
std::set<std::int64_t> alias_classes(const Kernel& kernel, Value* pointer);

bool acquires(const Op& op);
bool releases(const Op& op);

class Memory {
 public:
  explicit Memory(const Kernel& kernel);

  // Whether any op of the kernel may write what this access touches.
  [[nodiscard]] bool may_be_written(const Op& access) const;

  // Whether two accesses may touch the same array.
  [[nodiscard]] bool may_meet(const Op& first, const Op& second) const;

  // Whether an acquire may run before the op, within a block.
  [[nodiscard]] bool follows_acquire(const Op& op) const { return after_acquire_.contains(&op); }

  // An op through which blocks may talk: an ordered load or store, an acquire, a release, or an atomic whose result is
  // used. Null if there is none, and then no block can tell in what order the others run.
  [[nodiscard]] const Op* communication() const { return communication_; }

  // The same, leaving out each relaxed add to a counter that no loop repeats. Such a block only draws a number, and
  // waits for no other.
  [[nodiscard]] const Op* waiting() const { return waiting_; }

  // Whether the kernel may have to see what other blocks, or the previous kernel, write while it runs.
  [[nodiscard]] bool sees_other_writers() const { return communication_ != nullptr || awaits_previous_grid_; }

  // A block's accesses keep program order, but different threads make them. These are the accesses of the region
  // before which its threads have to meet. They need not where each stores to the places that it alone has loaded:
  // `share_owners` says whether a load and a store give each element of their tiles to one and the same thread.
  using OwnerTest = std::function<bool(const Op& load, const Op& store)>;
  [[nodiscard]] std::unordered_set<const Op*> meeting_points(Region& region, const Facts& facts,
                                                             const OwnerTest& share_owners = {}) const;

 private:
  using Classes = std::set<std::int64_t>;
  class Pending;

  std::unordered_map<const Op*, Classes> classes_;  // of each access
  Classes written_;
  std::unordered_set<const Op*> after_acquire_;
  std::unordered_set<const Op*> sums_;  // relaxed adds whose results nobody reads, which may run in any order
  const Op* communication_ = nullptr;
  const Op* waiting_ = nullptr;
  bool awaits_previous_grid_ = false;
  bool
      stores_keep_owners_;  // the kernel promises that each run of a store has an address at the same place in its tile
};

// The user's name for the array that an access touches, in quotes, or "an array" if that varies.
std::string array_name(const Kernel& kernel, const Op& access);

}  // namespace hocket
