#include "check/liveness.hpp"

namespace hocket::checker {

Liveness::Liveness(const Protocol& protocol) : protocol_(protocol) {
  for (const Team& team : protocol.teams) {
    std::vector<Set>& sets =
        sets_.emplace_back(team.steps.size() + 1, Set(protocol.variables.size() + protocol.places.size()));
    for (bool changed = true; std::exchange(changed, false);) {
      for (int i = static_cast<int>(team.steps.size()) - 1; i >= 0; --i) {
        const Step& step = team.steps[i];
        Set after = sets[step.action == Action::Jump ? step.target : i + 1];
        for (std::size_t j = 0; j < after.size() && step.action == Action::Branch; ++j)
          after[j] |= sets[step.target][j];
        Set live = before(step, std::move(after));
        changed |= live != sets[i];
        sets[i] = std::move(live);
      }
    }
  }
}

Liveness::Set Liveness::before(const Step& step, Set after) const {
  const std::size_t places = protocol_.variables.size();
  Set live = after;
  const auto read = [&](Term term) {
    for (const int variable : term->variables) live[variable] = 1;
  };
  if (step.action == Action::Receive) live[step.target] = 0;
  for (const auto& [to, term] : step.variables) live[to] = 0;
  for (const auto& [to, from] : step.places) live[places + to] = 0;
  for (const auto& [to, term] : step.variables) {
    if (after[to] != 0) read(term);
  }
  for (const auto& [to, from] : step.places) live[places + from] |= after[places + to];
  if (step.term != nullptr) read(step.term);
  for (const Address& at : {step.buffer, step.barrier}) {
    if (at.place >= 0) live[places + at.place] = 1;
  }
  return live;
}

Liveness::Live Liveness::at(const std::vector<int>& next) const {
  const auto is_read = [&](std::size_t i) {
    for (std::size_t team = 0; team < next.size(); ++team) {
      if (sets_[team][next[team]][i] != 0) return true;
    }
    return false;
  };
  Live live;
  for (const Variable& variable : protocol_.variables)
    live.variables.push_back(variable.team < 0 || is_read(live.variables.size()));
  for (const Place& place : protocol_.places)
    live.places.push_back(place.is_cursor || is_read(live.variables.size() + live.places.size()));
  return live;
}

}  // namespace hocket::checker
