// A role that only multiplies borrowed tiles, and puts their sums, is one thread that never waits for a product.
//
// A sum is made in the slot that it will be put in, which lies in tensor memory. So the role waits for that slot before
// the sum's first product. Each of its signals is a commit, which arrives once the products so far are done. All that
// the thread knows of a sum is whether a product has written it yet. If none may have by the put, that flag goes along
// in shared memory, and the readers then take zeros.
#pragma once

#include "analysis/accumulators.hpp"
#include "lower/channels.hpp"
#include "lower/tensor_scales.hpp"

namespace hocket {

// Finds such roles, and marks the rings that they fill, as far as tensor memory has room for those.
void find_multipliers(KernelContext& kernel, Rings& rings);

// The layouts in which a role loads the sums that it gets.
Layouts layouts_of_sums(const KernelContext& kernel, const Rings& rings, const Op& role);

class Multiplier {
 public:
  Multiplier(RoleContext& role, Region& body, ChannelEnds& channels);

  // Lowers the op, if the role is such and the op is a step of a sum. It has to see every op.
  bool lower(const Op& op);
  void drain();  // before the role ends

 private:
  void multiply(const Op& product);

  RoleContext& role_;
  ChannelEnds& channels_;
  std::unordered_map<const Op*, const Value*> channel_of_;  // each product
  std::unordered_map<const Op*, Values> starts_;            // the ops before which a channel's slot is needed
  std::unordered_map<const Op*, ScaleRing> scale_rings_;
};

}  // namespace hocket
