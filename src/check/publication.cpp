#include "check/publication.hpp"

#include <map>
#include <tuple>

#include "analysis/memory.hpp"

namespace hocket::checker {
namespace {

// An arrival that expects bytes or products speaks only for its lanes, and one that waits for copies only for those.
bool speaks_for_warp(const Step& arrival) { return arrival.amount == 0 && arrival.queue == Queue::None; }

}  // namespace

bool Debts::act(const Step& step, const Step::Part& part) {
  std::array<Lanes, kDebts>& owed = warps_[part.warp];
  const auto pay = [&](Debt debt, Debt next) {
    owed[next] |= owed[debt] & part.lanes;
    owed[debt] &= ~part.lanes;
  };
  switch (step.action) {
    case Action::Share:
      owed[step.queue == Queue::Stores ? kCommit : kMeet] |= part.lanes;
      if (step.amount != 0) owed[acquires(*step.op) ? kFenceAcquire : kFence] |= part.lanes;
      return true;
    case Action::FenceGlobal:
      for (const Debt debt : {kFence, kFenceAcquire}) pay(debt, kMeet);
      return true;
    case Action::Commit:
      if (step.queue == Queue::Stores) pay(kCommit, kComplete);
      return true;
    case Action::Drain:
      if (step.queue == Queue::Stores && step.amount == 0 && !step.op->attributes.has("read")) pay(kComplete, kMeet);
      return true;
    case Action::SyncWarp:
    case Action::Meet: owed[kMeet] &= ~part.lanes; return true;
    case Action::Touch: return owed[kFenceAcquire] == 0 || (step.barrier.ring < 0 && step.queue != Queue::Stores);
    case Action::Arrive:
      if (step.stays_in_role) return true;
      return (owed[kFence] | owed[kFenceAcquire] | owed[kCommit] | owed[kComplete]) == 0 &&
             (!speaks_for_warp(step) || (owed[kMeet] & ~part.lanes) == 0);
    default: return true;
  }
}

bool Debts::unite(const Debts& other) {
  Lanes news = 0;
  for (std::size_t warp = 0; warp < warps_.size(); ++warp) {
    for (int debt = 0; debt < kDebts; ++debt) {
      news |= other.warps_[warp][debt] & ~warps_[warp][debt];
      warps_[warp][debt] |= other.warps_[warp][debt];
    }
  }
  return news != 0;
}

std::optional<Fault> find_absentee(const Protocol& protocol) {
  std::map<std::tuple<Action, int, int>, Lanes> covered;                // for each action, ring and warp
  std::map<std::pair<std::string, int>, std::map<int, Lanes>> sharers;  // for each role and block, by warp
  for (const Team& team : protocol.teams) {
    for (const Step& step : team.steps) {
      for (const Step::Part& part : step.parts) {
        if (step.action == Action::Share) sharers[{team.role, protocol.block_of(part.warp)}][part.warp] |= part.lanes;
        if (step.queue != Queue::None && step.queue != Queue::Pipeline) continue;  // a commit speaks for its lane
        covered[{step.action, step.barrier.ring, part.warp}] |=
            step.action == Action::Arrive && speaks_for_warp(step) ? kEveryLane : part.lanes;
      }
    }
  }
  for (int number = 0; number < std::ssize(protocol.teams); ++number) {
    const Team& team = protocol.teams[number];
    for (const auto& [warp, lanes] : sharers[{team.role, protocol.block_of(team.warps[0])}]) {
      for (const Step& step : team.steps) {
        const bool hands_over = !step.parts.empty() && !step.stays_in_role &&
                                (step.action == Action::Arrive || step.action == Action::Await);
        if (hands_over && (lanes & ~covered[{step.action, step.barrier.ring, warp}]) != 0)
          return Fault{Fault::Kind::Unpublished, {&step, number}, warp};
      }
    }
  }
  return {};
}

}  // namespace hocket::checker
