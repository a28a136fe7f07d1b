#include "profile/add_probes.hpp"

#include <algorithm>
#include <optional>
#include <utility>

#include "analysis/dependence.hpp"
#include "cost/cost.hpp"
#include "ir/access.hpp"
#include "ir/rewrite.hpp"
#include "target/tensor_memory.hpp"

namespace hocket {
namespace {

std::optional<Activity> wait_of(const Op& op) {
  switch (op.opcode) {
    case Opcode::AwaitBarrier:
      if (op.operands[0]->name == kProductsDone) return Activity::Products;
      return op.attributes.has("previous_lap") ? Activity::EmptySlot : Activity::FullSlot;
    case Opcode::MmaWait: return Activity::Products;
    case Opcode::TmaWait: return Activity::Staging;
    case Opcode::AwaitCopies: return Activity::Copies;
    case Opcode::Sync: return Activity::Sync;
    case Opcode::AwaitSignal: return Activity::Turn;
    case Opcode::AwaitPreviousGrid: return Activity::PreviousGrid;
    default: return std::nullopt;
  }
}

// None for bookkeeping. The op's regions count.
std::optional<Activity> work_of(const Op& op) {
  switch (op.opcode) {
    case Opcode::MmaFence:
    case Opcode::Wgmma:
    case Opcode::MmaCommit:
    case Opcode::TensorMma:
    case Opcode::MmaSync: return Activity::Multiply;
    case Opcode::TmaStore:
    case Opcode::StoreGlobal:
    case Opcode::AtomicGlobal: return Activity::Store;
    case Opcode::TmaLoad:
    case Opcode::CopyAsync:
    case Opcode::LoadGlobal: return Activity::Load;
    case Opcode::Shuffle:
    case Opcode::LoadShared:
    case Opcode::StoreShared:
    case Opcode::StoreAsync:
    case Opcode::LoadMatrices:
    case Opcode::LoadTensor:
    case Opcode::StoreTensor:
    case Opcode::StoreMatrices: return Activity::Compute;
    default: break;
  }
  std::optional<Activity> work;
  if (Loop::matches(op) || (op.has(kElementwise) && op.result()->type.rank() > 0)) work = Activity::Compute;
  for (const auto& region : op.regions) {
    for (const Op& inner : region->ops) work = std::max(work, work_of(inner));
  }
  return work;
}

bool runs_by_itself(const Op& op) { return op.is(Opcode::Wgmma) || op.is(Opcode::TensorMma); }

bool needs_probes_inside(const Op& op) {
  return !op.regions.empty() &&
         contains(op, [](const Op& inner) { return wait_of(inner).has_value() || runs_by_itself(inner); });
}

bool depends_on_resident_block(const Op& loop) {
  return std::ranges::any_of(backward_slice(loop.operands).ops,
                             [](const Op* op) { return op->is(Opcode::ResidentId); });
}

ProbeSite site_at(const Location& location, Activity activity) {
  return {.activity = activity, .file = location.file, .first_line = location.line, .last_line = location.line};
}

// Decides where the spans of one role end.
class SpanFinder {
 public:
  struct Span {
    ProbeSite site;
    Op* next;  // the op before which it ends
  };

  std::vector<Span> run(Op& role) {
    walk(role.body(), false);
    end_span(role.body().yield(), role.location);
    return std::move(spans_);
  }

 private:
  void walk(Region& region, bool in_block_loop) {
    for (Op& op : region.ops) {
      if (const std::optional<Activity> wait = wait_of(op)) {
        end_work(op);
        add_wait(op, *wait);
      } else if (needs_probes_inside(op)) {
        enter(op, in_block_loop);
      } else if (const std::optional<Activity> work = work_of(op)) {
        add_work(op, *work);
      }
    }
  }

  void enter(Op& op, bool in_block_loop) {
    const bool is_loop = Loop::matches(op);
    const bool is_block_loop = is_loop && !in_block_loop && depends_on_resident_block(op);
    if (is_loop) end_span(op, op.location);  // or the loop's first wait would be charged for its preparation
    end_work(op);
    for (const auto& region : op.regions) {
      walk(*region, in_block_loop || is_block_loop);
      if (is_block_loop) {
        end_span(region->yield(), op.location);
        spans_.back().site.ends_block = true;
      }
      end_work(region->yield());
    }
  }

  void add_wait(Op& op, Activity activity) {
    ProbeSite site = site_at(op.location, activity);
    if (activity == Activity::EmptySlot || activity == Activity::FullSlot) {
      const std::string& barriers = op.operands[0]->name;  // the channel's name, and "_full" or "_empty"
      site.channel = barriers.substr(0, barriers.rfind('_'));
    }
    spans_.push_back({std::move(site), &*std::next(op.position)});
  }

  void add_work(Op& op, Activity activity) {
    if (line_ && (line_->site.file != op.location.file || line_->site.first_line != op.location.line)) end_line();
    if (!line_) line_ = {site_at(op.location, activity), &op};
    line_->site.activity = std::max(line_->site.activity, activity);
    if (!runs_by_itself(op)) return;
    const std::int64_t columns = std::ssize(op.attributes.ints("b_at")) * op.attributes.integer("n");
    line_->site.tensor_cycles += op.is(Opcode::Wgmma)
                                     ? cost::product_cycles(kWgmma, kWgmma.m, columns, kWgmma.k_bytes)
                                     : cost::product_cycles(kTcgen05, kTensorLanes, columns, kTcgen05.k_bytes);
  }

  // The line joins the open span if it does the same, and otherwise starts the next.
  void end_line() {
    if (!line_) return;
    const auto [site, first] = *std::exchange(line_, std::nullopt);
    if (open_ && open_->activity != site.activity) spans_.push_back({*std::exchange(open_, std::nullopt), first});
    if (!open_) {
      open_ = site;
      return;
    }
    open_->tensor_cycles += site.tensor_cycles;
    if (open_->file != site.file) return;
    open_->first_line = std::min(open_->first_line, site.first_line);
    open_->last_line = std::max(open_->last_line, site.last_line);
  }

  void end_work(Op& next) {
    end_line();
    if (open_) spans_.push_back({*std::exchange(open_, std::nullopt), &next});
  }

  // Ends a span here even if it held only bookkeeping, which is then charged to `location`.
  void end_span(Op& next, const Location& location) {
    if (!open_ && !line_) open_ = site_at(location, Activity::Compute);
    end_work(next);
  }

  struct Line {
    ProbeSite site;
    Op* first;
  };

  std::vector<Span> spans_;
  std::optional<ProbeSite> open_;
  std::optional<Line> line_;  // the work that has followed the open span, all of one source line
};

// The number of this block, and how many the launch has.
std::pair<Value*, Value*> place_in_launch(Inserter& at, const Kernel& machine) {
  const auto read = [&](Opcode opcode, Attributes attributes = {}) {
    return at.cast(at.value(opcode, {}, Type::scalar(DType::I32), std::move(attributes)), DType::U32);
  };
  if (machine.attributes.has("persistent")) return {read(Opcode::ResidentId), read(Opcode::ResidentCount)};
  Value* number = read(Opcode::BlockId, {{"axis", 0}});
  Value* count = at.apply(Opcode::Mul, read(Opcode::NumBlocks, {{"axis", 0}}), machine.attributes.integer("ranks", 1));
  for (const int axis : {1, 2}) {
    number = at.add(number, at.mul(count, read(Opcode::BlockId, {{"axis", axis}})));
    count = at.mul(count, read(Opcode::NumBlocks, {{"axis", axis}}));
  }
  return {number, count};
}

// The blocks are cut into kBlocks runs, and the one in the middle of each is recorded.
Value* start_probes(Kernel& machine, Op& role, const ProbePlan& plan, std::int64_t first_group) {
  Op& first = role.body().ops.front();
  Inserter at = first.is(Opcode::SetRegisters) ? Inserter::after(first) : Inserter::before(first);
  at.location = role.location;
  const auto [block, count] = place_in_launch(at, machine);
  Value* run_length = at.apply(Opcode::CeilDiv, count, ProbePlan::kBlocks);
  Value* run = at.apply(Opcode::FloorDiv, {block, run_length});
  Value* warp =
      at.cast(at.value(Opcode::Warp, {}, Type::scalar(DType::I32), {{"first", role.attributes.integer("first_warp")}}),
              DType::U32);

  Value* records = at.value(Opcode::Elect, {}, Type::scalar(DType::Bool));
  for (Value* condition :
       {at.apply(Opcode::Eq, at.apply(Opcode::Mod, warp, kWarpsPerGroup), 0),
        at.apply(Opcode::Eq, {at.apply(Opcode::Mod, {block, run_length}), at.apply(Opcode::FloorDiv, run_length, 2)}),
        at.apply(Opcode::Lt, run, ProbePlan::kBlocks)}) {  // which fails only if the count has wrapped
    records = at.apply(Opcode::And, {records, condition});
  }
  Value* group = at.apply(Opcode::Add, at.apply(Opcode::FloorDiv, warp, kWarpsPerGroup), first_group);
  Value* track = at.add(at.apply(Opcode::Mul, run, std::ssize(plan.groups)), group);
  Value* probes = at.value(Opcode::StartProbes,
                           {machine.body->arguments.all().back(), at.apply(Opcode::Mul, track, plan.track_words()),
                            records, block, at.i32(plan.first_event())},
                           Type::of(Kind::Cursor));
  probes->name = "probes";
  return probes;
}

}  // namespace

ProbePlan add_probes(Kernel& machine, std::int64_t events) {
  struct ProbedRole {
    Op* op;
    std::int64_t first_group;
    std::vector<SpanFinder::Span> spans;
  };

  // The places in a track depend on all roles, so the plan is made first.
  ProbePlan plan{.events = events};
  std::vector<ProbedRole> roles;
  for (Op* role : all_ops(*machine.body, Opcode::Role)) {
    roles.push_back({role, std::ssize(plan.groups), SpanFinder().run(*role)});
    for (const SpanFinder::Span& span : roles.back().spans) plan.sites.push_back(span.site);
    const std::int64_t warps = role->attributes.integer("warps");
    for (int group = 0; group * kWarpsPerGroup < warps; ++group)
      plan.groups.push_back({std::string(role->attributes.text("name")), group});
  }

  std::int64_t total = ProbePlan::kFirstTotal;
  for (const auto& [role, first_group, spans] : roles) {
    Value* probes = start_probes(machine, *role, plan, first_group);
    for (const SpanFinder::Span& span : spans) {
      Inserter at = Inserter::before(*span.next);
      at.op(Opcode::Probe, {probes, at.i32(total++), at.i32(plan.track_words())});
    }
    Inserter::before(role->body().yield()).op(Opcode::StopProbes, {probes});
  }
  return plan;
}

}  // namespace hocket
