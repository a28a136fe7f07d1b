#include "lower/sender.hpp"

#include <algorithm>
#include <set>

#include "analysis/dependence.hpp"
#include "analysis/sharing.hpp"
#include "ir/rewrite.hpp"
#include "lower/fill_gaps.hpp"
#include "lower/thread.hpp"
#include "target/target.hpp"

namespace hocket {
namespace {

constexpr std::size_t kMostOwnBoxes = 3;  // of each warp, where those of a warp group do not join

// The branches in which a warp's elected lane starts a batch of copies.
std::vector<Op*> batches_in(Region& region) {
  std::vector<Op*> batches = all_ops(region, Opcode::TmaCommit);
  for (Op*& op : batches) op = op->parent->parent;
  return batches;
}

Value* slot_read_by(const Op& store) { return store.operands[1]; }

bool reads_one_slot(Op* batch) {
  const std::vector<Op*> stores = all_ops(batch->body(), Opcode::TmaStore);
  return std::ranges::all_of(stores, [&](const Op* each) { return slot_read_by(*each) == slot_read_by(*stores[0]); });
}

bool can_join(Region& copies) {
  return std::ranges::all_of(all_ops(copies, Opcode::TmaStore),
                             [](const Op* store) { return store->attributes.has("joins_along"); });
}

// Boxes that do not join are sent for each warp.
bool has_too_many_boxes(const Op& batch) {
  return !can_join(batch.body()) && all_ops(batch.body(), Opcode::TmaStore).size() > kMostOwnBoxes;
}

// A step that stores more than that waits for its own copies in any case.
const Op* batch_among_products(Op& role) {
  for (Region* step : steps_of_products(role.body())) {
    const std::vector<Op*> batches = batches_in(*step);
    if (batches.size() == 1 && all_ops(*step, Opcode::MmaCommit).size() > 1) return batches[0];
  }
  return nullptr;
}

// A sender tells the role only when a copy has been read, and not when it has landed.
std::string obstacle_to_sending(const Kernel& machine, Op& role) {
  std::set<std::int64_t> stored;
  for (const Op* op : all_ops(role.body())) {
    if (op->is(Opcode::TmaWait) && !op->attributes.has("read")) return "its stores have to land in order";
    if (!op->is(Opcode::TmaStore)) continue;
    if (op->operands[0]->op->attributes.has("list")) return "it stores to an array of a list";
    stored.merge(classes_touched(machine, *op));
  }
  const auto meets_stores = [&](const Op* op) {
    return !op->is(Opcode::TmaStore) &&
           std::ranges::any_of(classes_touched(machine, *op), [&](std::int64_t id) { return stored.contains(id); });
  };
  return Sharing(machine).any() || std::ranges::any_of(all_ops(*machine.body), meets_stores)
             ? "other accesses may rely on its stores"
             : "";
}

// What the value would be in another warp, as far as arithmetic on the warp's number makes it.
Value* in_warp(Value* x, Value* warp, Inserter& at, ValueMap& known) {
  const Op* op = x->op;
  if (known(x) != x || op == nullptr || !op->regions.empty() || op->has(kReads | kWrites | kEffect)) return known(x);
  if (op->is(Opcode::Warp)) {
    known.set(x, warp);
  } else {
    bool differs = false;
    for (Value* operand : op->operands) differs |= in_warp(operand, warp, at, known) != operand;
    if (differs) clone(*op, at, known);
  }
  return known(x);
}

void clone_for_warp(Region& copies, Value* warp, Inserter& at) {
  ValueMap known;
  for (const Op* op : all_ops(copies)) {
    for (Value* x : op->operands) {
      if (!copies.encloses(x->scope())) in_warp(x, warp, at, known);
    }
  }
  clone_body(copies, at, known);
}

// Makes each copy of a warp take those of the next three along, if all can. Says whether it has.
bool join_boxes(Region& copies, ValueMap& joined_maps) {
  if (!can_join(copies)) return false;
  for (Op* store : all_ops(copies, Opcode::TmaStore)) {
    Value*& map = store->operands[0];
    if (joined_maps(map) == map) {
      Ints box = map->op->attributes.ints("box");
      box[store->attributes.integer("joins_along")] *= kWarpsPerGroup;
      Inserter at = Inserter::after(*map->op);
      clone(*map->op, at, joined_maps).attributes.set("box", box);
    }
    map = joined_maps(map);
    store->attributes.set("bytes", store->attributes.integer("bytes") * kWarpsPerGroup);
    store->attributes.erase("joins_along");
  }
  return true;
}

// A tile is staged as soon as its product has ended, even before the arithmetic that was meant to run under that. Its
// sender then has longer, and the arithmetic runs under the next product.
void remove_wall_before(const Op& staging) {
  auto wait = staging.position;
  while (wait != staging.parent->ops.begin() && !wait->is(Opcode::MmaWait) && !wait->is(Opcode::Wgmma)) --wait;
  if (!wait->is(Opcode::MmaWait) || wait == staging.parent->ops.begin() || !std::prev(wait)->is(Opcode::Wall)) return;
  std::prev(wait)->erase();
  Op& pin = *std::prev(wait);
  if (!pin.is(Opcode::Pin)) return;
  Uses(*staging.parent).replace(pin.result(), pin.operands[0]);
  pin.erase();
}

bool needs_no_others(const Op* op) {
  using enum Opcode;
  if (op->is(LoadGlobal)) return op->attributes.has("read_only");
  return op->results.size() == 0 || !op->regions.empty() || op->is(Slot) || !op->has(kReads | kWrites | kEffect);
}

Thread thread_at_start(Op& role) {
  const auto number = [&](std::string_view name) { return static_cast<int>(role.attributes.integer(name)); };
  return {Inserter::at_start(role.body(), role.location), number("first_warp"), number("warps"), 0};
}

// Each warp group has its own, since they do not keep pace. Group g has slots g, g + groups, ... of the barriers.
class Senders {
 public:
  Senders(Kernel& machine, Op& role, std::int64_t groups) : machine_(machine), role_(role), groups_(groups) {
    const Op& slot = *slot_read_by(*all_ops(role.body(), Opcode::TmaStore)[0])->op;
    staging_ = slot.operands[0];
    staging_cursor_ = slot.operands[1];
    const std::int64_t slots = groups * (std::ranges::all_of(batches_in(role.body()), reads_one_slot) ? 2 : 1);
    full_ = declare("_full", slots, kWarpsPerGroup);
    empty_ = declare("_empty", slots, 1);
  }

  // In the host's warps from the first on. Says whether one thread can find out what to send. If not, nothing changes.
  bool start_in(Op& host, std::int64_t first_warp) {
    const Op* old_start = &host.body().ops.front();
    Thread thread = thread_at_start(host);
    Value* group = thread.apply(Opcode::Sub, thread.warp(), first_warp);
    Region* program = nullptr;
    ValueMap copies;
    thread.when(thread.apply(Opcode::Lt, thread.cast(group, DType::U32), groups_), [&] {
      thread.when(thread.elect(), [&] {
        program = &thread.region();
        clone_body(role_.body(), thread, copies);
      });
    });
    keep_sending(*program, copies(staging_cursor_), group, thread);
    const auto knows_its_thread = [&](const Op* op) {
      return std::ranges::any_of(backward_slice(op->operands).ops, [&](const Op* source) {
        return source->is(Opcode::Lane) || (source->is(Opcode::Warp) && source != thread.warp()->op);
      });
    };
    const std::vector<Op*> ops = all_ops(*program);
    if (std::ranges::all_of(ops, needs_no_others) && std::ranges::none_of(ops, knows_its_thread)) {
      hand_over();
      return true;
    }
    while (&host.body().ops.front() != old_start) std::prev(old_start->position)->erase();
    for (const Value* ring : {full_, empty_}) ring->op->erase();
    return false;
  }

 private:
  Value* declare(const std::string& suffix, std::int64_t slots, std::int64_t arrivals) {
    Value* ring = Inserter::after(*staging_->op)
                      .value(Opcode::Barriers, {}, staging_->type, {{"slots", slots}, {"arrivals", arrivals}});
    ring->name = staging_->name + suffix;
    return ring;
  }

  Value* cursor_of(Value* group, Thread& at, const std::string& suffix) const {
    Value* cursor = at.cursor(full_, staging_->name + suffix);
    for (std::int64_t later = 1; later < groups_; ++later)
      at.when(at.apply(Opcode::Le, {at.i32(later), group}), [&] { at.op(Opcode::Advance, {cursor}); });
    return cursor;
  }

  void advance(Value* cursor, Inserter& at) const {
    for (std::int64_t i = 0; i < groups_; ++i) at.op(Opcode::Advance, {cursor});
  }

  // Turns a copy of the role's program into a sender's.
  void keep_sending(Region& program, const Value* staging_cursor, Value* group, Thread at) const {
    at.move_to(Inserter::at_start(program, role_.location));
    Value* cursor = cursor_of(group, at, "_get");
    std::set<const Op*> wanted;
    ValueMap joined_maps;
    for (Op* batch : batches_in(program)) {
      at.move_to(Inserter::before(*batch));
      const Op& first = at.op(Opcode::AwaitBarrier, {full_, cursor});
      at.fence("shared");
      all_ops(batch->body(), Opcode::TmaCommit)[0]->erase();
      const std::int64_t warps = join_boxes(batch->body(), joined_maps) ? 1 : kWarpsPerGroup;
      for (std::int64_t i = 0; i < warps; ++i)
        clone_for_warp(batch->body(), at.apply(Opcode::Add, at.apply(Opcode::Mul, group, kWarpsPerGroup), i), at);
      at.op(Opcode::TmaCommit);
      at.op(Opcode::TmaWait, {}, {}, {{"pending", 0}, {"read", 1}});
      at.op(Opcode::Arrive, {at.slot({empty_, cursor})});
      std::for_each(first.position, batch->position, [&](const Op& op) { wanted.insert(&op); });
      advance(cursor, at);
      batch->erase();
    }
    keep_only(program, [&](const Op& op) {
      return wanted.contains(&op) || op.is(Opcode::TmaStore) || op.is(Opcode::AwaitPreviousGrid) ||
             (op.is(Opcode::Advance) && (op.operands[0] == staging_cursor || op.operands[0] == cursor));
    });
  }

  // The role's own part.
  void hand_over() {
    Inserter start = Inserter::before(*all_ops(*machine_.body, Opcode::InitBarriers)[0]);
    for (Value* ring : {full_, empty_}) start.op(Opcode::InitBarriers, {ring});
    Thread thread = thread_at_start(role_);
    Value* cursor = cursor_of(thread.apply(Opcode::FloorDiv, thread.warp(), kWarpsPerGroup), thread, "_put");
    for (Op* wait : all_ops(role_.body(), Opcode::TmaWait)) {
      remove_wall_before(*wait);
      Inserter::before(*wait).op(Opcode::AwaitBarrier, {empty_, cursor}, {}, {{"previous_lap", 1}});
      wait->erase();
    }
    for (Op* batch : batches_in(role_.body())) {
      auto fence = batch->position;
      while (!fence->is(Opcode::Fence)) --fence;
      fence->erase();
      thread.move_to(Inserter::before(*batch));
      thread.arrive_for_warp(thread.slot({full_, cursor}));
      advance(cursor, thread);
      batch->erase();
    }
  }

  Kernel& machine_;
  Op& role_;
  std::int64_t groups_;
  Value* staging_;
  Value* staging_cursor_;
  Value* full_;
  Value* empty_;
};

}  // namespace

void add_senders(Kernel& machine, Remarks& remarks) {
  const std::vector<Op*> roles = all_ops(*machine.body, Opcode::Role);
  const auto host = std::ranges::find_if(roles, [](const Op* role) { return role->attributes.has("single_thread"); });
  if (host == roles.end()) return;
  std::int64_t warp = 1;
  for (Op* role : roles) {
    const Op* batch = batch_among_products(*role);
    const std::int64_t groups = role->attributes.integer("warps") / kWarpsPerGroup;
    if (batch == nullptr || role->attributes.integer("warps") % kWarpsPerGroup != 0 ||
        warp + groups > (*host)->attributes.integer("warps"))
      continue;
    const Location location = batch->location;
    std::string reason = obstacle_to_sending(machine, *role);
    if (reason.empty() && has_too_many_boxes(*batch)) reason = "one thread lacks the registers for so many boxes";
    if (reason.empty() && !Senders(machine, *role, groups).start_in(**host, warp))
      reason = "one thread cannot work out its steps and places";
    remove_dead_code(machine);
    if (!reason.empty()) {
      remarks.fell_back(location, "the role sends this tile itself: " + reason);
      continue;
    }
    remarks.chose(location, "spare warps send this tile, and the role's other stores by TMA");
    warp += groups;
  }
}

}  // namespace hocket
