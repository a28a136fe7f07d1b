#include "lower/lower.hpp"

#include <algorithm>

#include "analysis/neighbours.hpp"
#include "ir/access.hpp"
#include "ir/axes.hpp"
#include "lower/along_axis.hpp"
#include "lower/block_order.hpp"
#include "lower/channels.hpp"
#include "lower/exchanges.hpp"
#include "lower/global_access.hpp"
#include "lower/multiplier.hpp"
#include "lower/pairs.hpp"
#include "lower/printing.hpp"
#include "lower/products.hpp"
#include "lower/proxies.hpp"
#include "lower/recipes.hpp"
#include "lower/reductions.hpp"
#include "lower/scaling.hpp"
#include "lower/tensor_sums.hpp"
#include "lower/tma.hpp"
#include "lower/turns.hpp"

namespace hocket {
namespace {

LayoutAssignment layouts_for(const KernelContext& kernel, const Rings& rings, const Op& role,
                             const RoleColumns& columns) {
  Target target = kernel.target;
  if (columns.is_crowded_out) target.units = target.units.subspan(1);
  return {role.body(), static_cast<int>(role.attributes.integer("warps")), target, kernel.facts,
          layouts_of_sums(kernel, rings, role)};
}

// Walks one role, and hands each op to the part of the lowering that knows it.
class RoleLowering {
 public:
  RoleLowering(KernelContext& kernel, const Rings& rings, Region& body, const Thread& thread, bool one_thread,
               const RoleColumns& columns, bool is_follower)
      : role_(kernel, thread, layouts_for(kernel, rings, *body.parent, columns), is_follower),
        thread_(role_.thread),
        body_(body),
        channels_(role_, body, rings, one_thread),
        multiplier_(role_, body, channels_),
        tensor_sums_(role_, columns),
        exchanges_(role_),
        tma_stores_(role_, body),
        turns_(role_, body),
        proxies_(role_, body, tma_stores_),
        pending_groups_(count_pending_groups(role_, body)) {}

  void run() {
    for (Op& op : role_.kernel.source.body->ops) {  // each role works out the kernel's common scalars for itself
      if (!op.is(Opcode::Role) && !op.is(Opcode::Channel) && !op.is(Opcode::Yield)) lower(op);
    }
    lower(body_);
    turns_.finish();
    multiplier_.drain();
    channels_.drain();
    exchanges_.drain();
    tma_stores_.drain();
  }

 private:
  void lower(Region& region) {
    tensor_sums_.enter(region);
    for (Op& op : region.ops) {
      if (!op.is(Opcode::Yield)) lower(op);
    }
  }

  void set(const Values& values, const Values& registers) {
    for (std::size_t i = 0; i < values.size(); ++i) role_.set(values[i], registers[i]);
  }

  void lower(Op& op) {
    if (op.location.known()) thread_.location = op.location;
    proxies_.before(op);
    if (!multiplier_.lower(op) && !tensor_sums_.lower(op)) dispatch(op);
    tensor_sums_.after(op);
    proxies_.after(op);
  }

  void dispatch(Op& op) {
    switch (op.opcode) {
      case Opcode::View: return;  // its accesses take it apart
      case Opcode::LoadAsync: return start_load(op);
      case Opcode::Load: return role_.set(op.result(), load_tile(role_, op, role_.layouts.at(op)));
      case Opcode::Store:
      case Opcode::Atomic: return write(op);
      case Opcode::Reduce: return set(op.results.all(), reduce(role_, exchanges_, op));
      case Opcode::ReduceScatter: return role_.set(op.result(), exchanges_.reduce_scatter(op));
      case Opcode::AllToAll: return set(op.results.all(), exchanges_.all_to_all(op));
      case Opcode::Scan: return set(op.results.all(), scan(role_, op));
      case Opcode::Sort: return set(op.results.all(), sort(role_, op));
      case Opcode::Slice:
      case Opcode::Cat: return role_.set(op.result(), slice_or_cat(role_, op));
      case Opcode::TakeAlong: return role_.set(op.result(), take_along(role_, op));
      case Opcode::Mma:
      case Opcode::MmaScaled:
      case Opcode::MmaAsync: return role_.set(op.result(), multiply(role_, op));
      case Opcode::Ready: return role_.set(op.result(), role_.get(op.operands[0], role_.layouts.at(op)));
      case Opcode::Wait: return wait(op);
      case Opcode::Put: return channels_.put(op);
      case Opcode::Get: return channels_.get(op);
      case Opcode::Skip: return channels_.skip(op);
      case Opcode::Consumed: return channels_.consumed(op);
      case Opcode::TakeTurn: return turns_.take();
      case Opcode::PassTurn: return turns_.pass();
      case Opcode::Print: return print_values(role_, op);
      case Opcode::Assert: return check_assertion(role_, op);
      case Opcode::For:
      case Opcode::While:
      case Opcode::If: return control_flow(op);
      case Opcode::Blocks:
        return loop_over_blocks(
            thread_, op, role_.kernel.machine.attributes.integer("cluster", 1),
            [&](const Values& place) {
              set(op.body().arguments.all(), place);
              lower(op.body());
            },
            [&](const Value* scalar) { return role_.get(scalar); });
      case Opcode::BlockId: return role_.set(op.result(), block_id(op));
      case Opcode::Constant:
      case Opcode::ClusterRank:
      case Opcode::NumBlocks:
      case Opcode::ToPointer:
      case Opcode::ToAddress:
      case Opcode::AwaitPreviousGrid:
      case Opcode::LaunchNextGrid: {
        const Values results = op.results.all();
        return set(results,
                   thread_.op(op.opcode, role_.get(op.operands), types_of(results), op.attributes).results.all());
      }
      default: return compute(op);
    }
  }

  Value* block_id(const Op& op) {
    const Attributes attributes = op.attributes.with(role_.kernel.machine.attributes, {"cluster"});
    return thread_.value(Opcode::BlockId, {}, op.result()->type, attributes);
  }

  void write(const Op& op) {
    if (tma_stores_.takes(op)) return tma_stores_.store(op);
    if (op.is(Opcode::Store) || role_.layouts.adds_in_runs(op)) return store_tile(role_, op);
    role_.set(op.result(), update_tile(role_, op));
  }

  void compute(const Op& op) {
    const Value* result = op.result();
    if (role_.layouts.is_borrowed(result)) {
      SharedTile tile = *role_.borrowed(op.operands[0]);
      tile.layout = tile.layout.renamed(renamed_axes(op).value_or(Ints{}), result->shape());
      role_.set_borrowed(result, tile);
    } else if (!role_.layouts.is_recomputable(result)) {
      Value* made = often_scales_by_one(op) ? scale_unless_by_one(role_, op) : role_.compute(op, role_.layouts.at(op));
      role_.set(result, with_recipe(role_, op, made));
      keep_before_products(role_, op);
    }
  }

  // A load that only goes into slots is made there. Any other is an ordinary load, which the hardware overlaps anyway.
  void start_load(const Op& op) {
    const auto is_put = [](const Use& use) { return use.op->is(Opcode::Put); };
    if (std::ranges::all_of(role_.kernel.uses.of(op.result()), is_put)) return;
    role_.set(op.result(), load_tile(role_, op, role_.layouts.at(op)));
  }

  void wait(const Op& op) {
    const Value* future = op.operands[0];
    role_.note_wait(op);
    const Layout layout = role_.layouts.of(future);
    Value* registers = op.results.size() > 0 ? role_.get_all(future, layout) : nullptr;
    if (pending_groups_.contains(&op)) {
      keep_behind_arithmetic(role_, op);
      registers = await_products(thread_, pending_groups_.at(&op), registers);
    }
    if (registers != nullptr) role_.set(op.result(), role_.convert(registers, layout, role_.layouts.at(op)));
  }

  // The values that enter a loop or leave a region: first any controls, then one for each of the op's results.
  Values passed_on(const Op& op, const Values& values) {
    const std::size_t controls = values.size() - op.results.size();
    Values registers;
    for (std::size_t i = 0; i < values.size(); ++i) {
      const bool is_tile = i >= controls && values[i]->type.rank() > 0;
      if (!is_tile) {
        registers.push_back(role_.get(values[i]));
      } else if (const Value* result = op.results[i - controls]; role_.in_tensor_memory.contains(result)) {
        registers.push_back(role_.is_written(values[i]));
      } else {
        registers.push_back(role_.get_all(values[i], role_.layouts.of(result)));
      }
    }
    return registers;
  }

  Type machine_type(const Value* value) const {
    if (role_.in_tensor_memory.contains(value)) return Type::scalar(DType::Bool);
    return value->type.kind == Kind::Pointer ? value->type
                                             : Thread::registers(value->dtype(), role_.layouts.of(value).registers());
  }

  void control_flow(const Op& op) {
    Op& lowered = thread_.op(op.opcode, op.is(Opcode::If) ? role_.get(op.operands) : passed_on(op, op.operands));
    lowered.attributes = op.attributes;
    for (const auto& region : op.regions) {
      Region& inner = lowered.add_region();
      for (const Value* argument : region->arguments.all())
        role_.set(argument, inner.add_argument(machine_type(argument)));
      thread_.fill(inner, [&](const Values&) {
        lower(*region);
        return passed_on(op, region->yield().operands);
      });
    }
    for (const Value* result : op.results.all()) role_.set(result, lowered.add_result(machine_type(result)));
  }

  RoleContext role_;
  Thread& thread_;
  Region& body_;
  ChannelEnds channels_;
  Multiplier multiplier_;
  TensorSums tensor_sums_;
  Exchanges exchanges_;
  TmaStores tma_stores_;
  Turns turns_;
  Proxies proxies_;
  std::unordered_map<const Op*, std::int64_t> pending_groups_;
};

void initialize_barriers(const KernelContext& kernel, int warps) {
  const Kernel& machine = kernel.machine;
  const std::vector<Op*> rings = all_ops(*machine.body, Opcode::Barriers);
  if (rings.empty()) return;
  Thread thread(Inserter::before(*all_ops(*machine.body, Opcode::Role)[0]), 0, warps, 0);
  thread.location = machine.location;
  thread.when(thread.is_first(Layout{}), [&] {
    for (const Op* ring : rings) thread.op(Opcode::InitBarriers, {ring->result()});
    thread.fence("barriers");
  });
  if (machine.attributes.has("cluster")) {
    thread.op(kernel.has_channels ? Opcode::SyncCluster : Opcode::SignalCluster);  // see exchanges.hpp
  } else {
    thread.sync();
  }
}

// Whole warp groups have to come first, so only the last roles can give up the warps that they do not use.
int warps_for(const KernelContext& kernel, const Rings& rings, const Op& source) {
  const auto is_lean = [&](const Op& op) { return !op.is(Opcode::Role) || needs_one_thread(rings, op.body()); };
  const bool gives_up =
      kernel.source.attributes.has("lean_producers") && std::all_of(source.position, source.parent->ops.end(), is_lean);
  return gives_up ? 1 : static_cast<int>(source.attributes.integer("warps"));
}

void lower_role(KernelContext& kernel, const Rings& rings, const Op& source, int first_warp, int barrier) {
  const int warps = warps_for(kernel, rings, source);
  const bool one_thread = needs_one_thread(rings, source.body()) || kernel.multipliers.contains(&source);
  Op& role = Inserter::before(kernel.machine.body->yield()).op(Opcode::Role, {}, {}, source.attributes);
  role.attributes.set("warps", warps);
  role.attributes.set("first_warp", first_warp);
  role.attributes.set_flag("single_thread", one_thread);
  role.location = source.location;
  Op& end = Inserter::at_end(role.add_region(), source.location).op(Opcode::Yield);
  Thread thread(Inserter::before(end), first_warp, warps, barrier);
  const RoleColumns columns = one_thread ? RoleColumns{} : deal_columns(kernel, source.body(), thread.warps());
  const auto run_as = [&](bool is_follower) {
    RoleLowering(kernel, rings, source.body(), thread, one_thread, columns, is_follower).run();
    return Values{};
  };
  const auto run = [&] {
    if (kernel.is_pair() && kernel.multipliers.contains(&source)) {
      thread.branch(is_leader(thread), [&] { return run_as(false); }, [&] { return run_as(true); });
    } else {
      run_as(false);
    }
  };
  if (one_thread)
    return thread.when(thread.apply(Opcode::Eq, thread.warp(), 0), [&] { thread.when(thread.elect(), run); });
  run();
  unroll_accesses_beside_wgmma(role, kernel.remarks);
}

}  // namespace

Kernel lower(const Kernel& kernel, const Target& target, Remarks& remarks) {
  Kernel machine{.name = kernel.name, .level = kMachine, .location = kernel.location, .attributes = kernel.attributes};
  for (const Value* parameter : kernel.body->arguments.all()) {
    machine.add_parameter(parameter->type, parameter->name, kernel.promises[parameter->index]);
  }
  if (kernel.attributes.has("ranks")) {
    machine.attributes.set("cluster", kernel.attributes.integer("ranks"));
    machine.attributes.set("cluster_axis", kAlongRanks);
  }
  Inserter top = Inserter::at_end(*machine.body, kernel.location);
  Op& end_of_declarations = *top.i32(0)->op;
  top.op(Opcode::Yield);

  const std::vector<Op*> channels = all_ops(*kernel.body, Opcode::Channel);
  const std::vector<Op*> roles = all_ops(*kernel.body, Opcode::Role);
  KernelContext context{kernel,
                        machine,
                        target,
                        remarks,
                        Facts(kernel),
                        Memory(kernel),
                        Sharing(kernel),
                        Uses(*kernel.body),
                        Inserter::before(end_of_declarations),
                        !channels.empty(),
                        static_cast<int>(roles.size()) + 1};
  const Rings rings = plan_rings(context);

  int warps = 0;
  int barrier = roles.size() == 1 ? 0 : 1;  // barrier 0 is the whole block's
  for (const Op* role : roles) {
    lower_role(context, rings, *role, warps, barrier++);
    warps += warps_for(context, rings, *role);
  }
  initialize_barriers(context, warps);
  allocate_columns(context, warps);
  join_pair(context);

  remove_idle_fences(context);
  machine.attributes.set("warps", warps);
  machine.attributes.set_flag("alternates", context.sharing.alternates());
  machine.attributes.set_flag("persistent", !all_ops(*kernel.body, Opcode::Blocks).empty());
  return machine;
}

}  // namespace hocket
