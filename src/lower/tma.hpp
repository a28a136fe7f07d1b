// Loads and stores that the tensor memory accelerator (TMA) makes.
//
// The host describes the array in a tensor map, so everything about the view has to be known at launch, and aligned to
// 16 bytes. One thread then starts the copy of a whole box, and edges are clipped for free.
#pragma once

#include "lower/context.hpp"

namespace hocket {

// Why TMA cannot make this load; empty if it can.
std::string obstacle_to_tma_load(const KernelContext& kernel, const Op& load, const SharedLayout& destination);

// Whether such a load can be cut into a part for each of so many blocks.
bool can_multicast(const SharedLayout& destination, std::int64_t blocks);

// What a load has to do with the other blocks of its cluster.
struct LoadInCluster {
  std::int64_t receivers = 1;     // if there are several, this block fetches its part for all
  int halved_axis = -1;           // along which the destination is only this block's half of the tile
  bool counts_on_leader = false;  // on the barrier of rank 0
};

// For one thread. The barrier has to expect the destination's bytes.
void start_tma_load(RoleContext& role, const Op& load, const SharedTile& destination, Value* barrier,
                    const LoadInCluster& cluster);

// Each warp stores its own part of a tile, a box at a time, through two staging buffers of its own. So no warp waits
// for another, and the stores drain while the next products run. An atomic add whose result nobody reads goes
// the same way, as a reducing store.
class TmaStores {
 public:
  TmaStores(RoleContext& role, Region& body);

  [[nodiscard]] bool takes(const Op& store) const { return parts_.contains(&store); }
  void store(const Op& store);

  // Waits until this thread's TMA stores have reached global memory.
  void complete() const;
  // Before the role ends, since its staging buffers have to outlive their readers.
  void drain();

 private:
  RoleContext& role_;
  std::unordered_map<const Op*, Layout::Parts> parts_;
  bool has_pairs_ = false;  // some group of stores reads both buffers
  Value* staging_ = nullptr;
  Value* cursor_ = nullptr;
};

}  // namespace hocket
