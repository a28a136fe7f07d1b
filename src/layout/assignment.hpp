// Gives each tile of a role its layout.
//
// Layouts flow out from the ops that care: first from products, then from slices, cats and sorts, then from the largest
// memory access that nothing has reached, and so on. They flow forward for as long as they can before they flow back.
// Where two meet, the lowering converts. Two sorts of tile take no part, since they can be had in any layout for
// nothing: those that are computed from scalars and aranges alone, and those that lie in a channel's slot.
#pragma once

#include <deque>
#include <map>
#include <unordered_map>
#include <unordered_set>

#include "analysis/facts.hpp"
#include "ir/rewrite.hpp"
#include "layout/layout.hpp"
#include "target/products.hpp"

namespace hocket {

// The layout in which neighbouring lanes touch neighbouring memory, as widely as they can.
Layout coalesced_layout(const Op& access, const Facts& facts, int warps);

// An atomic add whose result nobody reads, in a dtype and a scope that TMA's reductions serve.
bool is_plain_sum(const Op& op, const Uses& uses);

using Layouts = std::unordered_map<const Value*, Layout>;

class LayoutAssignment {
 public:
  // `loaded` are the tiles that a `get` loads at once, and so does not borrow.
  LayoutAssignment(Region& role, int warps, const Target& target, const Facts& facts, const Layouts& loaded = {});

  [[nodiscard]] bool is_recomputable(const Value* value) const { return recomputable_.contains(value); }
  [[nodiscard]] bool is_borrowed(const Value* value) const { return borrowed_.contains(value); }

  // Where a tile is kept; for a tile that can be had in any layout, a reasonable one.
  [[nodiscard]] Layout of(const Value* value) const;
  // The layout in which an op works: its results', or for a reduction or a store, its operands'.
  [[nodiscard]] Layout at(const Op& op) const;

  [[nodiscard]] ProductPlan plan(const Op& product) const;
  [[nodiscard]] Layout coalesced(const Op& access) const;
  // Whether the op is an atomic add that vector `red` can make, in runs as a store would.
  [[nodiscard]] bool adds_in_runs(const Op& op) const;
  // Whether a warp that makes the access in this layout moves `bytes` together, or could do no better.
  [[nodiscard]] bool is_coalesced(const Op& access, const Layout& layout, std::int64_t bytes) const;

 private:
  void classify(const Op& op, std::unordered_map<const Value*, int>& depths);
  void add_fragments_of_warps(const Op& product);
  [[nodiscard]] bool is_packed_by_threads(const Value* tile) const;
  void anchor_items(const Op& put);
  void anchor_along_axes(std::vector<Op*> ops);
  void seed(std::vector<Op*> ops);
  [[nodiscard]] Layout coalesced_with(const Op& access, const std::vector<Op*>& others) const;
  [[nodiscard]] bool is_better_shared(const Op& access, const Layout& layout) const;
  void spread();
  void offer(const Value* value, const Layout& layout);
  void offer(const Op& op, const Layout& layout);
  void assign(const Value* value, const Layout& layout);
  void flow_forward(const Value* value);
  void flow_back(const Value* value);

  int warps_;
  int other_warps_;
  Target target_;
  const Facts& facts_;
  Uses uses_;
  bool has_products_ = false;
  bool fills_slots_ = false;
  bool products_feed_products_ = false;
  std::unordered_set<const Value*> recomputable_;
  std::unordered_set<const Value*> borrowed_;
  std::map<Shape, int> reduced_axes_;  // -1 where tiles of a shape are reduced along several
  Layouts values_;
  std::unordered_map<const Op*, Layout> consumers_;         // reductions and stores
  std::vector<std::pair<const Value*, Layout>> fragments_;  // the left operands of warp groups, as they are taken
  std::deque<const Value*> forward_;
  std::deque<const Value*> backward_;
};

// The layout in which an op that rearranges or maps tiles needs them, to give its result in `layout`.
std::optional<Layout> operand_layout(const Op& op, const Layout& layout);

}  // namespace hocket
