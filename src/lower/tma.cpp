#include "lower/tma.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <span>
#include <tuple>
#include <utility>

#include "analysis/contiguity.hpp"
#include "analysis/dependence.hpp"
#include "analysis/index.hpp"
#include "lower/global_access.hpp"
#include "lower/staged_boxes.hpp"
#include "lower/tensor_map.hpp"

namespace hocket {
namespace {

constexpr std::int64_t kMostPendingStores = 4;    // the checker follows each
constexpr std::int64_t kSmallestStoredBox = 512;  // or half of that, if its rows fill sectors

std::string obstacle_to_tma(const KernelContext& kernel, const Access& access, const Contiguity& found) {
  if (access.op.attributes.has("no_tma")) return "allow_tma is False";
  if (constant_integer(access.mask()) != 1) return "it has a mask";
  const Shape shape = access.tile().shape;
  for (int axis = 0; axis < std::ssize(shape); ++axis) {
    const auto walkers = std::ranges::count(access.op.attributes.ints("axes"), axis);
    if (shape[axis] > 1 && walkers != 1) return "its indices are tiles";
  }
  return obstacle_to_tensor_map(kernel, access, found);
}

// Of one warp, in each of two buffers.
std::int64_t staging_bytes(const KernelContext& kernel) {
  return kernel.source.attributes.has("half_staging") ? 1024 : 2048;
}

// The outermost axis along which the tile has several rows, or -1.
int row_axis(const SharedLayout& shared) {
  for (int axis = 0; axis < shared.tile.rank(); ++axis) {
    if (axis != shared.inner && shared.tile.shape[axis] > 1) return axis;
  }
  return -1;
}

// A box is one panel, and cut along the outermost axis if that is too long. Each cut starts on a multiple of 1024 bytes
// or of 8 rows, as the swizzle and the instruction need.
Shape box_of(const SharedLayout& shared) {
  Shape box = shared.tile.shape;
  box[shared.inner] = shared.panel_elements;
  const int axis = row_axis(shared);
  for (std::int64_t side = kLongestSideOfBox; axis >= 0 && side > 0 && box[axis] > kLongestSideOfBox; side -= 8) {
    if (box[axis] % side == 0) box[axis] = side;
  }
  return box;
}

bool starts_within(const KernelContext& kernel, const Access& access) {
  for (int k = 0; k < access.rank(); ++k) {
    if (!kernel.facts.nonnegative(access.index(k))) return false;
  }
  return true;
}

// A box may not start before the array does, and of a merged one nothing shows that it is then wholly outside.
Staging staging_of(const KernelContext& kernel, const Access& access) {
  return {staging_bytes(kernel), contiguity_of(access, kernel.facts).axis, byte_width(access.tile().dtype),
          starts_within(kernel, access)};
}

// The axis along which the boxes of each warp group make one, also as they lie in a staging buffer. Otherwise -1.
int axis_of_joining(const RoleContext& role, const Access& access, const SharedLayout& box, const Layout& origins) {
  const int axis = row_axis(box);
  if (axis < 0 || box.tile.bytes() != staging_bytes(role.kernel) ||
      role.thread.has_replicas(role.layouts.at(access.op)))
    return -1;
  Shape joined = box.tile.shape;
  if (joined[axis] * joined[box.inner] != product(joined)) return -1;
  for (int warp = 0; warp < role.thread.warps(); ++warp) {
    Ints expected = origins.coordinates(Owner::Warp, warp - (warp % kWarpsPerGroup));
    expected[axis] += warp % kWarpsPerGroup * joined[axis];
    if (origins.coordinates(Owner::Warp, warp) != expected) return -1;
  }
  joined[axis] *= kWarpsPerGroup;
  for (int k = 0; k < access.rank(); ++k) {
    if (may_straddle_start(role.kernel, access, k, joined)) return -1;
  }
  return joined[axis] <= kLongestSideOfBox ? axis : -1;
}

// What the boxes of one shape have in common.
struct BoxForm {
  BoxForm(RoleContext& role, const Op& store, const Shape& shape, const Layout::Parts& parts)
      : shared(SharedLayout::panels(Access(store).tile().with(shape),
                                    contiguity_of(Access(store), role.kernel.facts).axis)),
        joined_axis(axis_of_joining(role, Access(store), shared, parts.origins)),
        boxes(role, store, shared, shape, joined_axis),
        attributes(Attributes{{"bytes", shared.tile.bytes()}}.with(store.attributes, {"eviction"})) {
    attributes.set_flag("add", store.is(Opcode::Atomic));
    const std::optional<std::int64_t> in_map = joined_axis >= 0 ? boxes.axis_of_map(joined_axis) : std::nullopt;
    if (in_map) attributes.set("joins_along", *in_map);
  }

  SharedLayout shared;
  int joined_axis;
  Boxes boxes;
  Attributes attributes;  // of a copy
};

std::string obstacle_to_tma_store(const KernelContext& kernel, const Op& store, const Layout& layout) {
  const Access access(store);
  const Contiguity found = contiguity_of(access, kernel.facts);
  if (store.is(Opcode::Store) ? !access.is_weak() : store.attributes.text("order") != "relaxed")
    return "it has a memory order";
  if (std::string reason = obstacle_to_tma(kernel, access, found); !reason.empty()) return reason;

  const int element = byte_width(access.tile().dtype);
  if (found.bounded * element < 16)
    return "the array's rows are not a multiple of 16 bytes, and TMA would write past them";
  const Shape box = staging_of(kernel, access).part_of(layout);
  const std::int64_t row_bytes = box[found.axis] * element;
  if (row_bytes < 16 || product(box) * element < kSmallestStoredBox / (row_bytes < kSectorBytes ? 1 : 2) ||
      layout.split(box).value_or(Layout::Parts{}).within.count(Owner::Lane) != layout.count(Owner::Lane)) {
    return "no warp holds a large enough block of the tile";
  }
  for (int k = 0; k < access.rank(); ++k) {  // a negative start is illegal, so such a box has to be wholly outside
    if (may_straddle_start(kernel, access, k, box)) return "the tile may start before the array does";
  }
  return {};
}

// Whether a block may make the store at one place twice. It does not if one `for` repeats it, and moves it a tile or
// more.
bool may_come_back(const Op& store) {
  const Region& step = *store.parent;
  if (!is_in_loop(step)) return false;
  const Op& loop = *step.parent;
  if (!loop.is(Opcode::For) || is_in_loop(*loop.parent) || step.encloses(store.operands[0]->scope())) return true;
  const auto is_outer = [&](const Value* x) { return !step.encloses(x->scope()); };
  Indices indices([&](const Value* x) { return is_outer(x) && !constant_integer(x); });
  const Access access(store);
  for (int k = 0; k < access.rank(); ++k) {
    std::optional<Affine> index = indices.of(access.index(k));
    if (!index) continue;
    std::erase_if(index->terms, [&](const Monomial& term) { return std::ranges::all_of(term.factors, is_outer); });
    const std::int64_t side = access.tile_axis(k) < 0 ? 1 : access.tile().shape[access.tile_axis(k)];
    if (index->terms.size() == 1 && index->terms[0].factors == Values{step.arguments[0]} &&
        std::abs(index->terms[0].coefficient) >= side)
      return false;
  }
  return true;
}

}  // namespace

std::string obstacle_to_tma_load(const KernelContext& kernel, const Op& load, const SharedLayout& destination) {
  const Access access(load);
  const Contiguity found = contiguity_of(access, kernel.facts);
  if (!may_pad_with_zeros(load)) return "its padding is not zero";
  if (std::string reason = obstacle_to_tma(kernel, access, found); !reason.empty()) return reason;
  if (destination.folded >= 0) return "tensor memory takes scales in an order of its own";
  if (destination.packs()) return "threads have to pack its elements";
  if (found.axis != destination.inner) return "another put to this channel is contiguous along another axis";
  if (std::ranges::max(box_of(destination)) > kLongestSideOfBox) return "a side of the tile is too long";
  return destination.spreads() ? obstacle_to_padding(kernel, access, found) : "";
}

bool can_multicast(const SharedLayout& destination, std::int64_t blocks) {
  const int axis = row_axis(destination);
  return axis >= 0 && box_of(destination)[axis] % (8 * blocks) == 0;
}

void start_tma_load(RoleContext& role, const Op& load, const SharedTile& destination, Value* barrier,
                    const LoadInCluster& cluster) {
  Thread& thread = role.thread;
  const std::int64_t blocks = cluster.receivers;
  const SharedLayout& shared = destination.layout;
  Shape box = box_of(shared);
  const std::vector<Ints> origins = part_origins(shared.tile.shape, box);
  Attributes attributes = Attributes{}.with(load.attributes, {"eviction"});
  Value* rank = thread.i32(0);
  Ints stagger(box.size());  // from one block's part of a box to the next one's
  if (blocks > 1) {
    rank = thread.value(Opcode::ClusterRank, {}, rank->type, {{"cluster", blocks}});
    stagger[row_axis(shared)] = box[row_axis(shared)] /= blocks;
    attributes.set("blocks", blocks);
  }
  Ints shift = stagger;  // the same, in the array
  if (cluster.halved_axis >= 0) {
    rank = thread.value(Opcode::ClusterRank, {}, rank->type, {{"cluster", 2}});
    shift[cluster.halved_axis] = shared.tile.shape[cluster.halved_axis];
  }
  if (cluster.counts_on_leader) attributes.set("group", 2);
  attributes.set("bytes", product(box) * byte_width(shared.tile.dtype));
  const auto staggered = [&](std::int64_t first, std::int64_t step) {
    return thread.apply(Opcode::Add, thread.apply(Opcode::Mul, rank, step), first);
  };

  Boxes boxes(role, load, shared, box);
  for (const Ints& origin : origins) {
    Value* offset = thread.add(destination.offset, staggered(shared.offset(origin), shared.offset(stagger)));
    Values operands{boxes.map(), destination.slot, offset, barrier};
    for (Value* coordinate : boxes.coordinates([&](int axis) { return staggered(origin[axis], shift[axis]); }))
      operands.push_back(coordinate);
    thread.op(blocks > 1 ? Opcode::Multicast : Opcode::TmaLoad, operands, {}, attributes);
  }
}

TmaStores::TmaStores(RoleContext& role, Region& body) : role_(role) {
  KernelContext& kernel = role.kernel;
  if (!kernel.may_use_tma() || kernel.source.attributes.has("no_staging")) return;
  for (const Op* store : all_ops(body)) {
    if (!store->is(Opcode::Store) && !is_plain_sum(*store, kernel.uses)) continue;
    const Type tile = Access(*store).tile();
    if (tile.bytes() < kSmallestStoredBox * role.thread.warps()) continue;
    const Layout layout = role.layouts.at(*store);
    const std::string what = fmt::format("the {} to {}", store->is(Opcode::Store) ? "store" : "atomic add",
                                         array_name(kernel.source, *store));
    if (const std::string reason = obstacle_to_tma_store(kernel, *store, layout); !reason.empty()) {
      kernel.remarks.fell_back(store->location, fmt::format("{} does not use TMA: {}", what, reason));
      continue;
    }
    kernel.remarks.chose(store->location, what + " uses TMA");
    const Staging staging = staging_of(kernel, Access(*store));
    const Layout::Parts& parts = parts_[store] = layout.split(staging.part_of(layout)).value_or(Layout::Parts{});
    has_pairs_ |= staging.buffers(parts).size() == 2;
  }
  if (parts_.empty()) return;
  staging_ = kernel.declare_buffer("staging", 2, staging_bytes(kernel) * role.thread.warps(), 1024);
  cursor_ = role.thread.cursor(staging_, "staging_at");
}

void TmaStores::store(const Op& store) {
  Thread& thread = role_.thread;
  const Access access(store);
  const Layout::Parts& parts = parts_.at(&store);
  const Layout layout = role_.layouts.at(store);
  const std::vector<StagedBuffer> buffers = staging_of(role_.kernel, access).buffers(parts);
  std::map<Shape, BoxForm> forms;
  for (const StagedBuffer& buffer : buffers) {
    for (const StagedBox& box : buffer) forms.try_emplace(box.within.shape(), role_, store, box.within.shape(), parts);
  }
  Value* registers = role_.get(access.value(), layout);

  // TMA stores are not ordered with each other, and a loop may come back to the same place. Since it was last here,
  // each other store of this region has committed a group or more, which need not be waited for.
  const std::list<Op>& region = store.parent->ops;
  const bool may_be_deferred = std::ranges::any_of(region, Loop::matches);
  const std::int64_t others =
      may_be_deferred ? 0 : std::ranges::count_if(region, [&](const Op& op) { return takes(op); }) - 1;
  if (store.is(Opcode::Store) && may_come_back(store))
    thread.op(Opcode::TmaWait, {}, {}, {{"pending", std::min(others, kMostPendingStores)}});

  // That is illegal; but such a box is wholly outside.
  const bool may_start_outside = !starts_within(role_.kernel, access);
  const auto starts_inside = [&](const Values& coordinates) {
    Value* inside = thread.is_first(layout, Owner::Warp);
    for (Value* x : may_start_outside ? coordinates : Values{})
      inside = thread.both(inside, thread.apply(Opcode::Le, {thread.i32(0), x}));
    return inside;
  };

  // A fence and a commit take as long as writing a buffer, so one of each serves for all the boxes that it holds. If
  // the tile fits both buffers, they serve for both.
  const std::size_t together = buffers.size() == 2 ? 2 : 1;
  for (std::size_t first = 0; first < buffers.size(); first += together) {
    const bool follows_pair = has_pairs_ && first == 0;  // else the last group reads only the other buffer
    thread.op(Opcode::TmaWait, {}, {}, {{"pending", follows_pair ? 0 : 1}, {"read", 1}});
    thread.op(Opcode::SyncWarp);
    std::vector<std::tuple<Value*, Values, Attributes>> copies;  // each with whether to make it
    for (const StagedBuffer& buffer : std::span(buffers).subspan(first, together)) {
      Value* slot = thread.slot({staging_, cursor_});
      Value* start = thread.apply(Opcode::Mul, thread.warp(), staging_bytes(role_.kernel));
      thread.op(Opcode::Advance, {cursor_});
      for (const StagedBox& box : buffer) {
        BoxForm& form = forms.at(box.within.shape());
        const SharedTile stage{slot, thread.apply(Opcode::Add, start, box.offset), form.shared};
        write_shared(thread, stage, thread.pick(registers, layout, box.within, box.origin), box.within,
                     thread.is_first(box.within, Owner::Lane), true);
        Values operands = form.boxes.coordinates([&](int axis) {
          return thread.apply(Opcode::Add, thread.own_coordinate(parts.origins, axis), box.origin[axis]);
        });
        Value* inside = starts_inside(operands);
        operands.insert(operands.begin(), {form.boxes.map(), stage.slot, stage.offset});
        copies.emplace_back(inside, std::move(operands), form.attributes);
      }
    }
    thread.fence("shared");
    thread.op(Opcode::SyncWarp);
    thread.when(thread.elect(), [&] {
      for (const auto& copy : copies)
        thread.when(get<0>(copy), [&] { thread.op(Opcode::TmaStore, get<1>(copy), {}, get<2>(copy)); });
      thread.op(Opcode::TmaCommit);
    });
  }
  thread.op(Opcode::SyncWarp);  // ptxas keeps descriptors in uniform registers only if it sees the warp converge
}

void TmaStores::complete() const {
  if (!parts_.empty()) role_.thread.op(Opcode::TmaWait, {}, {}, {{"pending", 0}});
}

void TmaStores::drain() {
  if (!parts_.empty()) role_.thread.op(Opcode::TmaWait, {}, {}, {{"pending", 0}, {"read", 1}});
}

}  // namespace hocket
