// What the parts of the lowering share: one context for the kernel, and one for each role.
#pragma once

#include <optional>
#include <unordered_map>
#include <unordered_set>

#include "analysis/facts.hpp"
#include "analysis/memory.hpp"
#include "analysis/sharing.hpp"
#include "ir/remarks.hpp"
#include "layout/assignment.hpp"
#include "lower/shared_access.hpp"
#include "target/target.hpp"

namespace hocket {

struct KernelContext {
  // Declares a ring at the top of the machine kernel.
  Value* declare_buffer(const std::string& name, std::int64_t slots, std::int64_t slot_bytes, std::int64_t alignment);
  Value* declare_barriers(const std::string& name, std::int64_t slots, std::int64_t arrivals);
  Value* declare_columns(const std::string& name, std::int64_t slots, std::int64_t columns);  // of tensor memory
  [[nodiscard]] bool is_pair() const { return pair_done != nullptr; }
  // Without channels there is nothing to overlap, and threads are as good.
  [[nodiscard]] bool may_use_tma() const { return target.features.tma && has_channels; }

  const Kernel& source;
  Kernel& machine;
  const Target& target;
  Remarks& remarks;
  Facts facts;
  Memory memory;
  Sharing sharing;
  Uses uses;
  Inserter declarations;
  bool has_channels;
  int named_barriers;  // how many are taken

  struct PossibleFence {
    Op* fence;
    const Value* buffer;
    bool if_read_by_wgmma;  // or else, by threads
  };
  std::vector<PossibleFence> possible_fences;
  std::int64_t tensor_columns = 0;            // how many are taken
  std::unordered_set<const Op*> multipliers;  // the roles: see multiplier.hpp
  Value* pair_done = nullptr;                 // the barrier at which a pair ends: see pairs.hpp
};

class RoleContext {
 public:
  RoleContext(KernelContext& kernel, const Thread& thread, LayoutAssignment layouts, bool is_follower);

  // The registers of a tile of the source in this layout, converted or recomputed if need be. Scalars and pointers
  // take no layout.
  Value* get(const Value* value, const Layout& layout = {});
  Values get(const Values& values, const Layout& layout = {});
  // The same, as exactly as many registers as the layout has, even if they are all equal.
  Value* get_all(const Value* value, const Layout& layout) {
    return thread.spread(get(value, layout), layout.registers());
  }
  // Whether get() would need no trip through shared memory.
  [[nodiscard]] bool is_at_hand(const Value* value, const Layout& layout) const;

  // What stands for a sum in tensor memory: whether anything has been written there. If not, it is zero.
  Value* is_written(const Value* sum) { return is_zero(sum) ? thread.boolean(false) : get(sum, layouts.of(sum)); }

  void set(const Value* value, Value* registers);
  void set_borrowed(const Value* value, const SharedTile& tile) { borrowed_.insert_or_assign(value, tile); }
  [[nodiscard]] const SharedTile* borrowed(const Value* value) const;
  void forget_reads();  // a large borrowed tile is read from its slot again, and so leaves its registers meanwhile

  // Applies an elementwise op or a rearrangement, in this layout.
  Value* compute(const Op& op, const Layout& layout);

  // Moves registers from one layout to another of the same shape.
  Value* convert(Value* registers, const Layout& from, const Layout& to);
  // The same, always by way of shared memory, where only the first replica of each element writes. The shapes need
  // only have equal sizes.
  Value* pass_through_shared(Value* registers, const Layout& from, const Layout& to);

  // Shared memory to write now and to read after the next sync. It lasts until the next call.
  Value* scratch(std::int64_t bytes, std::int64_t alignment = 128);
  // The same for the operands of a product that stays in flight. Two slots alternate, so that no sync is needed first:
  // a warp passes the sync of one product only after every warp has waited for the one before.
  Value* alternating_scratch(std::int64_t bytes, const Op& product);
  void note_wait(const Op& wait);
  void write(const SharedTile& tile, Value* registers, const Layout& layout);  // from the first replicas
  // The same for the part of a tile that starts at `origin`. The layout must split into parts of that shape.
  void write_part(const SharedTile& part, Value* registers, const Layout& layout, const Ints& origin);

  KernelContext& kernel;
  Thread thread;
  const LayoutAssignment layouts;
  const bool is_follower;                               // the multiplier of a pair that issues nothing
  std::unordered_map<const Value*, SharedTile> staged;  // the operands of products that scratch memory still holds
  std::unordered_set<const Value*> in_tensor_memory;

 private:
  struct Version {
    Layout layout;
    Value* registers;
  };

  [[nodiscard]] bool is_redone(const Value* value, int depth) const;
  Value* derive(const Value* value, const Layout& layout);
  Value* compute_elementwise(const Op& op, Values operands);
  Value* convert_in_rounds(Value* registers, const Layout& from, const Layout& to, const Shape& part);

  std::unordered_map<const Value*, std::vector<Version>> versions_;  // the first is where the value was made
  std::unordered_map<const Value*, SharedTile> borrowed_;
  Value* common_scratch_ = nullptr;
  Value* alternating_ = nullptr;
  Value* alternating_cursor_ = nullptr;
  const Op* reads_alternating_ = nullptr;  // a product that has not been waited for
  std::int64_t private_scratch_bytes_ = 0;
  std::unordered_map<const Region*, Op*> first_exchanges_;  // and the sync before each, until another follows it
};

// "`acc`", or "a tile" if it has no name.
std::string quoted_name(const Value* value);

}  // namespace hocket
