// A result has to be converted between two tiles' products, since the next product overwrites it. It need not be stored
// there, and staging it a box at a time, with a wait for each box's turn, takes several times as long.
//
//     for tile:                          for tile:
//       for step: multiply                 for step: multiply; send the next box that is held, if any
//       convert                   =>       send what is still held
//       send box 0 ... send box n          convert, and hold the boxes
//                                        send what is still held
//
// A tile may be done under a condition, or in a further loop. One that is left out passes on what is held.
// Where there are registers for most of the boxes, but not for all, the first ones leave at once.
//
// Each place that sends is a copy of the code, and takes time to compile. So where all tiles have the same steps, the
// last step sends what is still held. If they have none, each tile is sent at once, by the code that sends the last.
#include <algorithm>
#include <unordered_map>

#include "allocate/registers.hpp"
#include "ir/access.hpp"
#include "ir/rewrite.hpp"
#include "lower/fill_gaps.hpp"

namespace hocket {
namespace {

constexpr std::int64_t kMostStepsApart = 4;

using StoreBatch = std::vector<Op*>;  // the ops that stage some boxes and start their copies

// Those at the end of the region. A plain access may lie among them: had it a conflict, there would be a sync too.
std::vector<StoreBatch> last_batches(Region& body) {
  std::vector<StoreBatch> batches;
  bool is_open = false;
  for (Op& op : body.ops) {
    if (is_arithmetic(op)) continue;
    if (op.is(Opcode::TmaWait) && !std::exchange(is_open, true)) batches.emplace_back();
    if (is_open) {
      batches.back().push_back(&op);
      is_open = !contains(op, [](const Op& inner) { return inner.is(Opcode::TmaCommit); });
    } else if (op.is(Opcode::SyncWarp) && !batches.empty()) {
      batches.back().push_back(&op);
    } else if (!op.is(Opcode::LoadGlobal) && !op.is(Opcode::StoreGlobal)) {
      batches.clear();
    }
  }
  return batches;
}

class Deferral {
 public:
  Deferral(Op& outer, std::vector<StoreBatch> batches)
      : outer_(outer), batches_(std::move(batches)), tile_(*batches_[0][0]->parent) {
    for (const StoreBatch& batch : batches_) {
      for (const Op* op : batch) {
        for (const Value* result : op->results.all()) sorts_[result] = Sort::Own;
      }
    }
    for (const StoreBatch& batch : batches_) {
      for (const Op* op : batch) for_each_input(*op, [&](Value* input) { find_held(input); });
    }
  }

  [[nodiscard]] std::int64_t held_registers() const {
    std::int64_t count = 0;
    for (const Value* value : held_) count += registers_of(value);
    return count;
  }

  void apply(const Loop& steps) {
    level_waits();
    Inserter before = Inserter::before(outer_.op);
    const int first_held = outer_.carried();
    Values held_in_loop;
    for (Value* value : held_) {
      Value* zero = is_float(value->dtype()) ? before.real(value->dtype(), 0) : before.constant(value->dtype(), 0);
      held_in_loop.push_back(carry(outer_.op, before.broadcast(zero, value->shape()), value, "held").found);
    }
    const Carried sent = carry(outer_.op, before.i32(std::ssize(batches_)), before.i32(0), "sent");

    const int own = steps.add_carried(sent.found, sent.found, "sent");
    Inserter in_step = Inserter::before(steps.op.body().yield());
    Value* first = steps.argument(own);
    const bool drains = are_alike(steps);
    Value* all = in_step.i32(std::ssize(batches_));
    Value* sends = drains ? is_sending_step(in_step, steps) : in_step.boolean(true);
    steps.next(own) = in_step.apply(Opcode::Min, {in_step.add(first, in_step.cast(sends, DType::I32)), all});
    send(in_step, held_in_loop, in_step.apply(Opcode::Select, {sends, first, all}),
         [&](Inserter& at, std::int64_t number) {
           Value* is_next = at.apply(Opcode::Eq, first, number);
           if (!drains || number == 0) return is_next;
           Value* is_left = at.apply(Opcode::And, {is_last(at, steps), at.apply(Opcode::Lt, first, number)});
           return at.apply(Opcode::Or, {is_next, is_left});
         });
    if (drains) {
      send_unless_steps_follow(steps, first_held);
    } else {
      Value* left = steps.op.results[own];
      send(Inserter::after(steps.op), held_in_loop, left,
           [&](Inserter& at, std::int64_t number) { return at.apply(Opcode::Le, left, number); });
      const Op& next = *std::next(outer_.op.position);
      send_all(Inserter::after(outer_.op), outer_.op.results.all(first_held), sent.left);
      Op* last_advance = all_ops(*next.parent, Opcode::Advance).back();
      if (ancestor_in(*next.parent, last_advance) == &*std::prev(next.position)) last_advance->erase();  // it is idle
    }

    const auto is_moved = [&](const Op& op) {
      return std::ranges::any_of(batches_,
                                 [&](const StoreBatch& batch) { return std::ranges::count(batch, &op) > 0; }) ||
             (op.results.size() == 1 && sort_of(op.result()) == Sort::Own);
    };
    std::vector<Op*> moved;
    for (Op& op : tile_.ops) {
      if (is_moved(op)) moved.push_back(&op);
    }
    for (Op* op : moved) op->erase();
  }

 private:
  // A value is the same in every turn of the outer loop, or is not, or is made by a batch as it is sent.
  enum class Sort : std::uint8_t { Steady, Changing, Own };

  struct Carried {
    Value* found;  // by a tile
    Value* left;   // after the op
  };

  // Where one batch has to find both staging buffers free, a laxer wait of another is safe only by their order, which
  // the checker cannot tell from the range of the count of those sent. A step lies between them, so all may be strict.
  void level_waits() const {
    std::vector<Op*> waits;
    for (const StoreBatch& batch : batches_) {
      std::ranges::copy_if(batch, std::back_inserter(waits),
                           [](const Op* op) { return op->is(Opcode::TmaWait) && op->attributes.has("read"); });
    }
    if (std::ranges::all_of(waits, [](const Op* wait) { return wait->attributes.integer("pending") > 0; })) return;
    for (Op* wait : waits) wait->attributes.set("pending", 0);
  }

  // Hands a value from tile to tile, through a loop or a branch around them.
  Carried carry(Op& op, Value* initial, Value* next, const std::string& name) const {
    const auto within = [&](Value* entering) -> Carried {
      if (tile_.parent == &op) return {entering, next};
      Op* inner = tile_.parent;
      while (inner->parent->parent != &op) inner = inner->parent->parent;
      return carry(*inner, entering, next, name);
    };
    if (op.is(Opcode::If)) {
      const Carried inside = within(initial);
      for (const auto& side : op.regions)
        side->yield().operands.push_back(side->encloses(&tile_) ? inside.left : initial);
      return {inside.found, op.add_result(next->type, name)};
    }
    const Loop loop(op);
    const int number = loop.add_carried(initial, initial, name);
    const Carried inside = within(loop.argument(number));
    loop.next(number) = inside.left;
    return {inside.found, op.results[number]};
  }

  [[nodiscard]] bool is_within(const Value* value) const { return outer_.op.body().encloses(value->scope()); }

  template <class Visit>
  void for_each_input(const Op& op, const Visit& visit) const {
    contains(op, [&](const Op& inner) {
      for (Value* operand : inner.operands) {
        if (is_within(operand) && operand->scope()->encloses(&tile_)) visit(operand);
      }
      return false;
    });
  }

  Sort sort_of(const Value* value) {
    if (const auto found = sorts_.find(value); found != sorts_.end()) return found->second;
    if (value->op == nullptr || !is_arithmetic(*value->op)) return Sort::Changing;
    Sort sort = Sort::Steady;
    for_each_input(*value->op, [&](const Value* input) { sort = std::max(sort, sort_of(input)); });
    return sorts_[value] = sort;
  }

  void find_held(Value* value) {
    const Sort sort = sort_of(value);
    if (sort == Sort::Changing && std::ranges::count(held_, value) == 0) held_.push_back(value);
    if (sort == Sort::Own) for_each_input(*value->op, [&](Value* input) { find_held(input); });
  }

  void copy(const Op& op, Inserter& at, ValueMap& copies) const {
    for_each_input(op, [&](Value* input) {
      if (copies(input) == input && std::ranges::count(held_, input) == 0) copy(*input->op, at, copies);
    });
    clone(op, at, copies);
  }

  // Whether each turn of the outer loop has at most one tile, every tile has the same steps, and both loops count by 1.
  bool are_alike(const Loop& steps) {
    const auto counts = [](const Op& loop) { return loop.is(Opcode::For) && constant_integer(loop.operands[2]) == 1; };
    const auto is_steady = [&](const Value* x) { return !is_within(x) || sort_of(x) == Sort::Steady; };
    const Op* around = tile_.parent;
    while (around->is(Opcode::If)) around = around->parent->parent;
    return around == &outer_.op && counts(outer_.op) && counts(steps.op) && is_steady(steps.op.operands[0]) &&
           is_steady(steps.op.operands[1]);
  }

  static Value* is_last(Inserter& at, const Loop& loop) {
    return at.apply(Opcode::Eq, {at.apply(Opcode::Add, loop.op.body().arguments[0], 1), loop.op.operands[1]});
  }

  // Stores hold up the loads of their step. So where there are enough steps, a ring gets a few in which to fill up
  // again.
  Value* is_sending_step(Inserter& at, const Loop& steps) const {
    const Values& bounds = steps.op.operands;
    Value* count = at.apply(Opcode::Sub, {bounds[1], bounds[0]});
    Value* mask = at.constant(count->dtype(), 0);
    for (std::int64_t apart = 2; apart <= kMostStepsApart; apart *= 2) {
      Value* is_short = at.apply(Opcode::Lt, count, apart * std::ssize(batches_));
      mask = at.apply(Opcode::Select, {is_short, mask, at.constant(count->dtype(), apart - 1)});
    }
    Value* is_due = at.apply(Opcode::Eq, at.apply(Opcode::And, {steps.op.body().arguments[0], mask}), 0);
    return at.apply(Opcode::Or, {is_due, is_last(at, steps)});
  }

  // At the end of a turn of the outer loop.
  void send_unless_steps_follow(const Loop& steps, int first_held) const {
    Op& yield = outer_.op.body().yield();
    Inserter at = Inserter::before(yield);
    ValueMap copies;
    const Values bounds{steps.op.operands[1], steps.op.operands[0]};
    for (Value* bound : bounds) {
      if (is_within(bound) && copies(bound) == bound) copy(*bound->op, at, copies);
    }
    Value*& sent = yield.operands.back();
    const Values held(yield.operands.begin() + first_held, yield.operands.end() - 1);
    const auto all = [&] {
      send_all(at, held, sent);
      return Values{at.i32(std::ssize(batches_))};
    };
    Value* is_idle = at.apply(Opcode::Or, {is_last(at, outer_), at.apply(Opcode::Le, copies(bounds))});
    sent = at.branch(is_idle, all, [&] { return Values{sent}; }).result();
  }

  // Between tiles, either all batches are held or none is.
  void send_all(const Inserter& at, const Values& held, Value* sent) const {
    send(at, held, sent, [](Inserter&, std::int64_t) { return nullptr; });
  }

  // Unless all have been sent, sends each batch that is due. One with no condition is.
  void send(Inserter at, const Values& held, Value* sent,
            const std::function<Value*(Inserter&, std::int64_t number)>& is_due) const {
    at.location = batches_[0][0]->location;
    at.when(at.apply(Opcode::Lt, sent, std::ssize(batches_)), [&] {
      for (std::int64_t number = 0; number < std::ssize(batches_); ++number) {
        const auto batch = [&] {
          ValueMap copies;
          for (std::size_t i = 0; i < held_.size(); ++i) copies.set(held_[i], held[i]);
          for (const Op* op : batches_[number]) copy(*op, at, copies);
        };
        Value* condition = is_due(at, number);
        condition != nullptr ? at.when(condition, batch) : batch();
      }
    });
  }

  Loop outer_;
  std::vector<StoreBatch> batches_;
  Region& tile_;  // the outer loop's body, or a region within it
  std::unordered_map<const Value*, Sort> sorts_;
  Values held_;
};

// A fence of global memory orders a store with some later access, an ordered access may wait for a block that waits for
// the store, and a signal lets another warp group fill the gap.
bool keeps_its_stores(const Op& loop) {
  return contains(loop, [](const Op& op) {
    return op.attributes.text("of") == "global" || op.attributes.has("order") || op.is(Opcode::Signal);
  });
}

// The innermost region around a loop of products, and around every TMA store of this one.
Region& tile_of(Region& region) {
  for (Op& op : region.ops) {
    if (!op.is(Opcode::If) && !op.is(Opcode::For)) continue;
    for (const auto& inner : op.regions) {
      const auto is_inside = [&](const Op* store) { return inner->encloses(store->parent); };
      const auto multiplies = [](const Op& each) { return contains(each, is_loop_of_products); };
      if (std::ranges::any_of(inner->ops, multiplies) &&
          std::ranges::all_of(all_ops(region, Opcode::TmaStore), is_inside))
        return tile_of(*inner);
    }
  }
  return region;
}

}  // namespace

bool defer_stores(Kernel& machine, Remarks& remarks) {
  bool any = false;
  for (Op* role : all_ops(*machine.body, Opcode::Role)) {
    for (Op& outer : role->body().ops) {
      if (!outer.is(Opcode::For) || keeps_its_stores(outer)) continue;
      Region& tile = tile_of(outer.body());
      const auto steps = std::ranges::find_if(tile.ops, is_loop_of_products);
      std::vector<StoreBatch> batches = last_batches(tile);
      if (steps == tile.ops.end()) continue;
      const std::size_t half = batches.size() / 2;
      const std::int64_t spare = spare_registers(machine, *steps);
      while (batches.size() > half && Deferral(outer, batches).held_registers() > spare) batches.erase(batches.begin());
      if (batches.size() == half) continue;

      const Location location = batches[0][0]->location;
      Deferral(outer, std::move(batches)).apply(Loop(*steps));
      remarks.chose(location, "the store is deferred into the first steps of the next tile");
      any = true;
    }
  }
  remove_dead_code(machine);
  return any;
}

}  // namespace hocket
