#include "lower/global_access.hpp"

#include <algorithm>

#include "analysis/contiguity.hpp"
#include "ir/rewrite.hpp"
#include "lower/lane_swaps.hpp"

namespace hocket {
namespace {

constexpr std::int64_t kFewestToConvert = 16;  // elements of a thread, whose stores repay two barriers

// One access, as runs of `width` elements.
class Runs {
 public:
  Runs(RoleContext& role, const Op& op, const Layout& layout, int axis, std::int64_t width)
      : role_(role),
        thread_(role.thread),
        access_(op),
        layout_(layout),
        width_(width),
        order_(layout.in_runs(axis, width)),
        starts_(layout.run_starts(axis, width)) {
    if (bit_width(access_.tile().dtype) < 8) {
      throw Error(ErrorKind::UnsupportedFeature, op.location, "arrays of 4-bit elements cannot be accessed on a GPU",
                  "use a uint8 array, with ct.unpack_from_bytes and ct.pack_to_bytes");
    }
  }

  [[nodiscard]] const Layout& order() const { return order_; }
  [[nodiscard]] const Layout& starts() const { return starts_; }
  Value* pointer() { return role_.get(access_.view.base()); }
  Value* operand(const Value* value, const Layout& at) { return thread_.pick(role_.get(value, layout_), layout_, at); }
  Value* in_order(const Value* value) { return operand(value, order_); }

  // What is the same for all of a thread's runs is summed first. An element counts as `unit`.
  Value* offsets(std::int64_t unit = 1) {
    Value* common = thread_.constant(DType::I64, 0);
    Value* each = common;
    for (int k = 0; k < access_.rank(); ++k) {
      Value* stride = thread_.apply(Opcode::Mul, wide(role_.get(access_.view.stride(k))), unit);
      Value* first = wide(role_.get(access_.view.origin(k)));
      const auto [varying, number] = split_off_number(access_.index(k));
      Value* index = wide(operand(varying, starts_));
      Value* steps = index->type.is_scalar() ? thread_.constant(DType::I64, number) : index;
      if (index->type.is_scalar()) first = thread_.add(first, index);
      if (const int axis = access_.tile_axis(k); axis >= 0) {
        first = thread_.add(first, wide(thread_.own_coordinate(starts_, axis)));
        steps = thread_.add(steps, thread_.register_coordinates(starts_, axis, DType::I64));
      }
      common = thread_.add(common, thread_.mul(first, stride));
      each = thread_.add(each, thread_.mul(steps, stride));
    }
    return thread_.add(common, each);
  }

  // Which of the elements that `at` holds are live. A negative index is a large unsigned one.
  Value* live(const Layout& at) {
    Value* mask = operand(access_.mask(), at);
    for (int k = 0; k < access_.rank() && !access_.op.attributes.has("in_bounds"); ++k) {
      Value* where = index(k, at);
      Value* extent = role_.get(access_.view.extent(k));
      const DType dtype = where->dtype() == DType::I64 ? DType::U64 : DType::U32;
      mask = thread_.both(mask, thread_.apply(Opcode::Lt, {thread_.cast(where, dtype), thread_.cast(extent, dtype)}));
    }
    return mask;
  }

  // How many elements of each run lie before the end of the view's axis k.
  Value* room(int k) {
    Value* where = index(k, starts_);
    Value* left = thread_.apply(Opcode::Sub, {thread_.cast(role_.get(access_.view.extent(k)), where->dtype()), where});
    return thread_.cast(thread_.apply(Opcode::Min, left, width_), DType::I32);
  }

 private:
  Value* wide(Value* x) { return thread_.cast(x, DType::I64); }

  // Tiles that lie a constant apart then share one address, since instructions take the rest as an immediate.
  [[nodiscard]] std::pair<const Value*, std::int64_t> split_off_number(const Value* index) const {
    const Op* sum = index->made_by(Opcode::Add);
    if (sum == nullptr || !index->type.is_scalar() || role_.kernel.facts.of(index).may_wrap) return {index, 0};
    for (const int i : {0, 1}) {
      if (const auto number = constant_integer(sum->operands[i])) return {sum->operands[1 - i], *number};
    }
    return {index, 0};
  }

  Value* index(int k, const Layout& at) {
    Value* index = operand(access_.index(k), at);
    if (access_.view.extent(k)->dtype() == DType::I64) index = wide(index);
    const int axis = access_.tile_axis(k);
    if (axis < 0) return index;
    Value* first = thread_.add(index, thread_.cast(thread_.own_coordinate(at, axis), index->dtype()));
    return thread_.add(first, thread_.register_coordinates(at, axis, index->dtype()));
  }

  RoleContext& role_;
  Thread& thread_;
  Access access_;
  Layout layout_;
  std::int64_t width_;
  Layout order_;
  Layout starts_;
};

struct Transfer {
  Runs runs;
  Value* mask;
  Attributes attributes;
};

Transfer plan_transfer(RoleContext& role, const Op& op, const Layout& layout, bool first_replica_only) {
  const Contiguity found = contiguity_of(Access(op), role.kernel.facts);
  const bool in_runs = Access(op).is_weak() || role.layouts.adds_in_runs(op);
  const std::int64_t width = in_runs ? std::min(found.widest, layout.thread_run(found.axis)) : 1;
  const bool checked = width > std::min({found.aligned, found.bounded, found.masked});

  Runs runs(role, op, layout, found.axis, width);
  Value* mask = runs.live(checked ? runs.order() : runs.starts());
  if (first_replica_only) mask = role.thread.both(mask, role.thread.is_first(layout));
  Attributes attributes{{"count", layout.registers()}};
  if (in_runs || !op.is(Opcode::Atomic)) attributes.set("width", width);
  attributes.set_flag("checked", checked);
  return {std::move(runs), mask, attributes.with(op.attributes, {"op", "order", "scope", "eviction", "unroll"})};
}

// Other blocks may change memory at any time, so an element is read once, and its replicas are told the result.
Value* share_with_replicas(RoleContext& role, const Op& op, Value* registers, const Layout& layout) {
  if (!role.thread.has_replicas(layout) || role.kernel.uses.of(op.result()).empty()) return registers;
  return role.pass_through_shared(registers, layout, layout);
}

// Whether the array's alignment keeps the store to 8 bytes at a time or fewer, and neighbouring lanes hold too few
// neighbours to fill a sector.
bool splits_sectors(const RoleContext& role, const Op& store, const Layout& layout) {
  const Access access(store);
  const Contiguity found = contiguity_of(access, role.kernel.facts);
  if (found.axis < 0 || role.kernel.source.attributes.has("no_staging")) return false;  // shared memory is short
  const std::int64_t width = std::min(found.widest, layout.thread_run(found.axis));
  if (width > 1 && found.widest * byte_width(access.tile().dtype) > 8) return false;
  std::int64_t run = 1;
  for (const Digit& digit : layout.axes[found.axis]) {
    if (run >= width && digit.owner != Owner::Lane) break;
    run *= digit.size;
  }
  const std::int64_t sector = kSectorBytes / byte_width(access.tile().dtype);
  return run < std::min(sector, layout.warp_run(found.axis)) && layout.registers() >= kFewestToConvert;
}

std::int64_t copy_width(const Contiguity& found, const Layout& layout) {
  return std::min(found.is_untested ? found.widest : std::min(found.aligned, found.masked),
                  layout.thread_run(found.axis));
}

// A warp that writes less than a sector at a time does better to pass the tile through shared memory first. So does one
// that writes each sector in pieces, as it would a product's results in 16 bits. Where shared memory is short, or its
// barriers would hold up the next product, lanes trade such pieces instead. So they do after synchronous products,
// whose rings keep all the room.
Layout layout_for_store(RoleContext& role, const Op& store) {
  const Layout given = role.layouts.at(store);
  if (!role.layouts.is_coalesced(store, given, kSectorBytes) || splits_sectors(role, store, given))
    return role.layouts.coalesced(store);
  const Access access(store);
  const Contiguity found = contiguity_of(access, role.kernel.facts);
  const bool is_in_pieces = given.thread_run(found.axis) * byte_width(access.tile().dtype) <= 4;
  if (found.axis < 0 || !is_in_pieces || !store.is(Opcode::Store) || !access.is_weak()) return given;
  const Layout traded = with_longer_runs(given, found.axis, std::min({found.aligned, found.bounded, found.masked}));
  const auto loops_over_products = [](const Op& op) { return Loop::matches(op) && contains(op, is_product); };
  const bool has_room =
      role.kernel.target.best_unit().is_asynchronous() && !role.kernel.source.attributes.has("no_staging");
  const bool is_staged =
      traded != given && has_room && std::any_of(store.parent->ops.begin(), store.position, loops_over_products);
  return is_staged ? role.layouts.coalesced(store) : traded;
}

// Loads the elements that `held` has, which is one of the layouts of the runs.
Value* load_registers(RoleContext& role, const Op& load, Transfer transfer, const Layout& held, const Layout& layout) {
  const Access access(load);
  const Memory& memory = role.kernel.memory;
  auto& [runs, mask, attributes] = transfer;
  attributes.set_flag("read_only", access.is_weak() && !memory.may_be_written(load) && !memory.sees_other_writers());
  if (attributes.has("eviction") && role.kernel.source.attributes.has("evicts_from_l1"))
    attributes.set("eviction", "l1_" + std::string(attributes.text("eviction")));
  const Values operands{runs.pointer(), runs.offsets(), mask, runs.operand(access.value(), held)};
  const Type type = Thread::registers(access.value()->dtype(), held.registers());
  return role.thread.pick(role.thread.value(Opcode::LoadGlobal, operands, type, attributes), held, layout);
}

// A thread that holds one element in several neighbouring registers loads it once.
Value* load_registers(RoleContext& role, const Op& load, const Layout& layout) {
  const Contiguity found = contiguity_of(Access(load), role.kernel.facts);
  const bool comes_in_runs = found.widest > 1 && layout.thread_run(found.axis) > 1;
  for (int axis = 0; axis < layout.rank() && !comes_in_runs; ++axis) {
    const std::int64_t run =
        std::min(role.kernel.facts.of(load.result()).along(axis).constant, layout.thread_run(axis));
    if (run == 1) continue;
    Runs runs(role, load, layout, axis, run);
    const Layout starts = runs.starts();
    Value* mask = runs.live(starts);
    const Attributes attributes{{"count", starts.registers()}, {"width", 1}};
    return load_registers(role, load, {std::move(runs), mask, attributes.with(load.attributes, {"eviction", "unroll"})},
                          starts, layout);
  }
  const Transfer transfer = plan_transfer(role, load, layout, !Access(load).is_weak());
  return load_registers(role, load, transfer, transfer.runs.order(), layout);
}

}  // namespace

Value* load_tile(RoleContext& role, const Op& load, const Layout& layout) {
  const Access access(load);
  Value* loaded = load_registers(role, load, layout);
  loaded = access.rounds() ? role.thread.cast(loaded, DType::TF32) : role.thread.bitcast(loaded, access.tile().dtype);
  return access.is_weak() ? loaded : share_with_replicas(role, load, loaded, layout);
}

void store_tile(RoleContext& role, const Op& store) {
  const Layout layout = layout_for_store(role, store);
  role.get(Access(store).value(), layout);  // first, so that no offset has to wait in a register while it is converted
  auto [runs, mask, attributes] = plan_transfer(role, store, layout, true);
  role.thread.op(store.is(Opcode::Store) ? Opcode::StoreGlobal : Opcode::AtomicGlobal,
                 {runs.pointer(), runs.offsets(), mask, runs.in_order(Access(store).value())}, {}, attributes);
}

Value* update_tile(RoleContext& role, const Op& atomic) {
  const Access access(atomic);
  const Layout layout = role.layouts.at(atomic);
  auto [runs, mask, attributes] = plan_transfer(role, atomic, layout, true);
  Values operands{runs.pointer(), runs.offsets(), mask, runs.in_order(access.value())};
  if (attributes.text("op") == "cas") operands.push_back(runs.in_order(access.value(1)));
  Value* old = role.thread.value(Opcode::AtomicGlobal, operands,
                                 Thread::registers(access.tile().dtype, layout.registers()), attributes);
  return share_with_replicas(role, atomic, old, layout);
}

bool share_owners(RoleContext& role, const Op& load, const Op& store) {
  const Layout layout = role.layouts.at(load);
  return !role.kernel.has_channels && !role.thread.has_replicas(layout) &&
         layout_for_store(role, store).same_threads(layout);
}

bool may_pad_with_zeros(const Op& load) { return load.attributes.has("undetermined") || is_zero(Access(load).value()); }

std::string obstacle_to_async_copy(const KernelContext& kernel, const Op& load, const Layout& layout,
                                   const SharedLayout& destination) {
  const Contiguity found = contiguity_of(Access(load), kernel.facts);
  if (!may_pad_with_zeros(load)) return "its padding is not zero";
  if (Access(load).rounds()) return "it is rounded to tfloat32";
  if (destination.packs()) return "threads have to pack its elements";
  const std::int64_t width = found.axis == destination.inner ? copy_width(found, layout) : 1;
  if (width * byte_width(destination.tile.dtype) < 4) return "it does not come in aligned runs of 4 bytes";
  return {};
}

bool copy_is_checked(const KernelContext& kernel, const Op& load) {
  const Contiguity found = contiguity_of(Access(load), kernel.facts);
  return found.is_untested && found.widest > std::min(found.aligned, found.masked);
}

void copy_tile_async(RoleContext& role, const Op& load, const Layout& layout, const SharedTile& destination) {
  Thread& thread = role.thread;
  const Contiguity found = contiguity_of(Access(load), role.kernel.facts);
  const std::int64_t width =
      found.axis == destination.layout.inner ? std::min(copy_width(found, layout), destination.layout.run()) : 1;
  const int element = byte_width(destination.layout.tile.dtype);

  Runs runs(role, load, layout, found.axis, width);
  const auto live_bytes = [&] {
    Value* length = found.bounded >= width ? thread.i32(width) : runs.room(found.view_axis);
    return thread.apply(Opcode::Select,
                        {runs.live(runs.starts()), thread.apply(Opcode::Mul, length, element), thread.i32(0)});
  };
  const bool checked = copy_is_checked(role.kernel, load);
  Value* live = checked ? runs.live(runs.order()) : live_bytes();
  const Values operands{destination.slot, shared_offsets(thread, destination, runs.starts()), runs.pointer(),
                        runs.offsets(element), live};
  Attributes attributes{{"count", runs.starts().registers()}, {"bytes", width * element}};
  attributes.set_flag("checked", checked);
  thread.when(thread.is_first(layout),
              [&] { thread.op(Opcode::CopyAsync, operands, {}, attributes.with(load.attributes, {"unroll"})); });
  if (load.attributes.has("eviction"))
    role.kernel.remarks.fell_back(load.location, "the hint eviction is ignored: ptxas miscompiles it on cp.async");
}

void unroll_accesses_beside_wgmma(const Op& role, Remarks& remarks) {
  if (all_ops(role.body(), Opcode::Wgmma).empty()) return;
  for (Op* op : all_ops(role.body())) {
    if (Loop::matches(*op) || !op->attributes.has("unroll")) continue;
    op->attributes.erase("unroll");
    remarks.fell_back(op->location, "the hint unroll is ignored: these warps use wgmma, and keep tiles in registers");
  }
}

}  // namespace hocket
