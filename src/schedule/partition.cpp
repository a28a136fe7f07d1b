#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "ir/access.hpp"
#include "ir/axes.hpp"
#include "ir/rewrite.hpp"
#include "schedule/schedule.hpp"

namespace hocket {
namespace {

// Tiles that travel in one slot.
struct Bundle {
  std::vector<Op*> waits;  // of their loads
  Op* first_use = nullptr;
  Op* retired = nullptr;  // nothing reads them after this op; the yield, if a product still does in the next step
  int stretch = 0;        // of straight code, in which they are loaded
};

// Routes the early loads of one region through channels.
class Router {
 public:
  Router(Region& region, Uses& uses, Inserter& channels) : region_(region), uses_(uses), channels_(channels) {
    for (const Op& op : region.ops) order_.emplace(&op, static_cast<int>(order_.size()));
  }

  void route() {
    for (const Bundle& bundle : bundles()) connect(bundle);
  }

 private:
  // A slot is filled where its last tile was loaded, and awaited where its first is used. With a loop in between, that
  // loop's own ring could fill up and stop the producer short; hence the stretches.
  std::vector<Bundle> bundles() {
    std::vector<Bundle> found;
    int stretch = 0;
    for (Op& op : region_.ops) {
      if (Loop::matches(op) || op.is(Opcode::If)) ++stretch;
      if (!op.is(Opcode::Wait) || op.operands[0]->made_by(Opcode::LoadAsync) == nullptr) continue;
      Bundle own{.waits = {&op}, .stretch = stretch};
      add_readers(op.result(), own);
      const auto same = std::ranges::find_if(
          found, [&](const Bundle& other) { return other.retired == own.retired && other.stretch == stretch; });
      if (same == found.end()) {
        found.push_back(own);
      } else {
        same->waits.push_back(&op);
        same->first_use = earlier(same->first_use, own.first_use);
      }
    }
    return found;
  }

  void add_readers(const Value* tile, Bundle& bundle) {
    for (const Use& use : uses_.of(tile)) {
      Op* user = ancestor_in(region_, use.op);
      bundle.first_use = earlier(bundle.first_use, user);
      if (renamed_axes(*use.op) && use.op->result()->type.rank() > 0) add_readers(use.op->result(), bundle);
      Op* done = retirement(*user);
      if (bundle.retired == nullptr || earlier(bundle.retired, done) != done) bundle.retired = done;
    }
  }

  // The op after which `reader` has finished. Products finish in order, so a wait on any later one will do.
  Op* retirement(Op& reader) {
    if (Loop::matches(reader)) return &last_wait_after(reader);
    if (!reader.is(Opcode::MmaAsync)) return &reader;
    return &*std::find_if(reader.position, region_.yield().position, [&](const Op& op) {
      const Op* product = op.is(Opcode::Wait) ? op.operands[0]->made_by(Opcode::MmaAsync) : nullptr;
      return product != nullptr && order_.at(product) >= order_.at(&reader);
    });
  }

  static Op& last_wait_after(Op& loop) {
    auto last = loop.position;
    while (std::next(last)->is(Opcode::Wait) && std::next(last)->operands[0]->op == &loop) ++last;
    return *last;
  }

  Op* earlier(Op* a, Op* b) const { return a != nullptr && order_.at(a) < order_.at(b) ? a : b; }

  void connect(const Bundle& bundle) {
    const bool lingers = bundle.retired == &region_.yield();
    channels_.location = bundle.waits[0]->location;
    Value* channel = channels_.value(Opcode::Channel, {}, Type::of(Kind::Channel), {{"depth", lingers ? 2 : 1}});
    Op& put = Inserter::before(*bundle.waits.back()).op(Opcode::Put, {channel});
    Op& get = Inserter::before(*bundle.first_use).op(Opcode::Get, {channel});
    for (Op* wait : bundle.waits) {
      const Value* tile = wait->result();
      channel->name += (channel->name.empty() ? "" : "_") + (tile->name.empty() ? "tile" : tile->name);
      put.operands.push_back(wait->operands[0]);
      uses_.replace(tile, get.add_result(tile->type, tile->name));
    }
    if (lingers) {
      release_a_step_later(channel);
    } else {
      Inserter::after(*bundle.retired).op(Opcode::Consumed, {channel});
    }
  }

  // The slot of each step is returned in the next one, and that of the last step after the loop.
  void release_a_step_later(Value* channel) {
    const Loop loop(*region_.parent);
    if (holding_ < 0) {
      Inserter at = Inserter::before(loop.op);
      holding_ = loop.add_carried(at.boolean(false), at.boolean(true), "holding");
    }
    const auto release_after = [&](Op& wait, Value* holding) {
      Inserter at = Inserter::after(wait);
      at.when(holding, [&] { at.op(Opcode::Consumed, {channel}); });
    };
    release_after(
        *std::ranges::find_if(region_.ops, [](const Op& op) { return op.is(Opcode::Wait) && op.results.size() == 0; }),
        loop.argument(holding_));
    release_after(last_wait_after(loop.op), loop.op.results[holding_]);
  }

  Region& region_;
  Uses& uses_;
  Inserter& channels_;
  std::unordered_map<const Op*, int> order_;
  int holding_ = -1;
};

Region& add_role(Kernel& kernel, const std::vector<Op*>& program, const std::string& name, int warps) {
  Inserter at = Inserter::before(kernel.body->yield());
  at.location = kernel.location;
  Region& body = at.op(Opcode::Role, {}, {}, {{"name", name}, {"warps", warps}}).add_region();
  at.fill(body, [&](const Values&) {
    ValueMap copies;
    for (const Op* op : program) clone(*op, at, copies);
    return Values{};
  });
  return body;
}

}  // namespace

void partition(Kernel& kernel, const Schedule& schedule) {
  kernel.level = kTemporal;
  Region& body = *kernel.body;
  const std::vector<Op*> loads = all_ops(body, Opcode::LoadAsync);
  Uses uses(body);
  Inserter channels = Inserter::at_start(body);
  std::unordered_set<const Region*> routed;
  for (const Op* load : loads) {
    if (routed.insert(load->parent).second) Router(*load->parent, uses, channels).route();
  }

  std::vector<Op*> program;
  for (Op& op : body.ops) {
    if (!op.is(Opcode::Channel) && !op.is(Opcode::Yield)) program.push_back(&op);
  }
  keep_only(add_role(kernel, program, loads.empty() ? "main" : "consumer", schedule.warps), [](const Op& op) {
    const bool awaits_load = op.is(Opcode::Wait) && op.operands[0]->made_by(Opcode::LoadAsync) != nullptr;
    return must_run(op) && !op.is(Opcode::Put) && !awaits_load;
  });
  if (!loads.empty()) {
    keep_only(add_role(kernel, program, "producer", kWarpsPerGroup),
              [](const Op& op) { return op.is(Opcode::Put) || op.is(Opcode::AwaitPreviousGrid); });
  }
  for (Op* op : program) op->erase();
}

}  // namespace hocket
