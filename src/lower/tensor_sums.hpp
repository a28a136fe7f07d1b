// Products in tensor memory, of a role that computes on their results.
//
// A future is its columns. The warps store whatever the product needs from their registers, and meet; then one thread
// issues it. For each wait that thread commits to a barrier, which all the warps await before they load the sum. The
// commit comes as early as it can, so that it covers no later product: right after the op that gives the future, or at
// the start of the wait's region if the future is older than that.
#pragma once

#include "lower/tensor_access.hpp"
#include "lower/tensor_columns.hpp"

namespace hocket {

class TensorSums {
 public:
  TensorSums(RoleContext& role, RoleColumns columns);

  // Lowers the op, if it is one that reaches tensor memory.
  bool lower(const Op& op);

  // Around the lowering of the role's regions and ops.
  void enter(const Region& region);
  void after(const Op& op);

 private:
  struct Commit {
    Value* barriers;
    Value* cursor;
    bool is_shared;
  };

  [[nodiscard]] bool is_kept(const Value* future) const { return columns_.futures.contains(future); }
  [[nodiscard]] Layout layout_of(const Op& product) const;
  [[nodiscard]] bool follows_directly(const Op& product) const;
  [[nodiscard]] const Op* scaled_in_place(const Op& wait) const;
  [[nodiscard]] TensorTile tile_at(std::int64_t column) { return {thread_.slot({buffer_}), column}; }

  void multiply(const Op& product);
  void make_ready(const Op& ready);
  void wait(const Op& wait);
  void scale(const Op& multiply, const Op& wait);

  void before_stores();
  void as_issuer(const std::function<void()>& body);
  void commit_for_waits(const Region& region, const Op* source);
  void meet();
  Commit commit();
  Commit declare_commit();
  void await(const Commit& commit);

  RoleContext& role_;
  Thread& thread_;
  RoleColumns columns_;
  Value* buffer_ = nullptr;
  bool has_own_lanes_ = true;    // no two warps ever touch one lane
  bool has_met_ = false;         // in this run of straight code
  std::vector<Commit> awaited_;  // since the last meeting
  std::vector<Commit> idle_;
  std::unordered_set<const Op*> stored_lefts_;         // by their first products
  std::unordered_map<const Op*, Commit> commits_;      // by the wait
  std::unordered_map<const Op*, const Op*> scalings_;  // the multiplies that work in place, with their waits
};

}  // namespace hocket
