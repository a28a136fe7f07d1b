// Loads, stores and atomics that threads make themselves, at any stride and with any mask.
#pragma once

#include "lower/context.hpp"

namespace hocket {

// The tile that a load or load_async gives, in this layout.
Value* load_tile(RoleContext& role, const Op& load, const Layout& layout);
// A store, or an atomic that adds in runs.
void store_tile(RoleContext& role, const Op& store);
Value* update_tile(RoleContext& role, const Op& atomic);

// Whether threads may have to make a part of this load by cp.async themselves.
bool copy_is_checked(const KernelContext& kernel, const Op& load);
// Whether the load may bring zero bits for its padding, as copies do. In e8m0 those are not the number zero.
bool may_pad_with_zeros(const Op& load);

// Why cp.async cannot make this load; empty if it can.
std::string obstacle_to_async_copy(const KernelContext& kernel, const Op& load, const Layout& layout,
                                   const SharedLayout& destination);
void copy_tile_async(RoleContext& role, const Op& load, const Layout& layout, const SharedTile& destination);

// A loop over a tile's registers puts them in local memory, along with any tile that they are computed from in place.
// wgmma's accumulators and operands must not be there, so a lowered role that has wgmma keeps no `unroll` on an access.
void unroll_accesses_beside_wgmma(const Op& role, Remarks& remarks);

// Whether each element of the load's tile is in one thread alone, which also stores that element of the other.
bool share_owners(RoleContext& role, const Op& load, const Op& store);

}  // namespace hocket
