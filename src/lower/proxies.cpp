#include "lower/proxies.hpp"

#include <algorithm>

#include "ir/access.hpp"
#include "lower/global_access.hpp"

namespace hocket {
namespace {

// Finds the ops before which to settle, so that this happens between each op that unsettles and any later one that
// needs it. A loop that only needs it is settled once, before it starts.
struct Settlings {
  using Test = std::function<bool(const Op&)>;

  // Returns whether the region may end unsettled. Adds to `points`, if given.
  bool walk(const Region& region, bool unsettled, std::unordered_set<const Op*>* points) const {
    for (const Op& op : region.ops) {
      const bool does_unsettle = contains(op, unsettles);
      if (!contains(op, needs)) {
        unsettled |= does_unsettle;
      } else if (op.regions.empty() || (repeats(op) && !does_unsettle)) {
        if (unsettled && points != nullptr) points->insert(&op);
        unsettled = does_unsettle;
      } else if (repeats(op)) {
        unsettled |= walk(op.body(), false, nullptr);
        if (points != nullptr) walk(op.body(), unsettled, points);
      } else {
        const bool then = walk(*op.regions[0], unsettled, points);
        unsettled = walk(*op.regions[1], unsettled, points) || then;
      }
    }
    return unsettled;
  }

  Test unsettles;
  Test needs;
};

}  // namespace

Proxies::Proxies(RoleContext& role, Region& body, const TmaStores& stores)
    : role_(role),
      stores_(stores),
      meetings_(role.kernel.memory.meeting_points(
          body, role.kernel.facts, [&](const Op& load, const Op& store) { return share_owners(role, load, store); })) {
  const KernelContext& kernel = role.kernel;
  if (!kernel.may_use_tma()) return;
  std::set<std::int64_t> by_tma;  // the written arrays that TMA may touch for this role
  for (const Op* op : all_ops(body)) {
    if (stores.takes(*op) || (op->is(Opcode::LoadAsync) && kernel.memory.may_be_written(*op)))
      by_tma.merge(classes_touched(kernel.source, *op));
  }
  const auto meets_tma = [&](const Op& op) {
    return std::ranges::any_of(classes_touched(kernel.source, op),
                               [&](std::int64_t id) { return by_tma.contains(id); });
  };
  Settlings{meets_tma, [&](const Op& op) { return meetings_.contains(&op); }}.walk(body, false, &settlings_);
  Settlings{[&](const Op& op) { return kernel.sharing.is_published(op); },
            [](const Op& op) { return op.is(Opcode::Put) || op.is(Opcode::Consumed); }}
      .walk(body, false, &settlings_);
}

void Proxies::before(const Op& op) {
  if (settlings_.contains(&op)) {
    stores_.complete();
    role_.thread.fence("global");
  }
  if (meetings_.contains(&op)) role_.thread.sync();
}

void Proxies::after(const Op& op) {
  if (role_.kernel.may_use_tma() && (acquires(op) || op.is(Opcode::AwaitPreviousGrid))) role_.thread.fence("global");
}

}  // namespace hocket
