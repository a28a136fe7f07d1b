#include "check/interleave.hpp"

#include <algorithm>
#include <bit>
#include <limits>
#include <map>
#include <span>
#include <unordered_set>

#include "check/extract.hpp"
#include "check/witness.hpp"

namespace hocket::checker {
namespace {

constexpr std::size_t kMostStates = 200'000;
constexpr int kNever = std::numeric_limits<int>::max();

// What an agent does to the others. Agents are warps, their queues of late arrivals, and TMA loads.
struct Move {
  enum class Kind : std::uint8_t { Init, Count, CountLater, Await, Park, Launch };
  auto operator<=>(const Move&) const = default;

  Kind kind{};
  int target = 0;            // a barrier; the TMA load that is launched
  std::int64_t number = 0;   // of arrivals; the lap
  std::int64_t bytes = 0;    //
  std::int64_t expects = 0;  // arrivals in each phase
};

// An access is under way while its agent has made from `first` to `last` moves. Queued work also ends with its arrival.
struct Touch {
  int ring, slot;
  const Access* access;
  Queue queue;
  int first, last;
  int arrival = kNever;
  std::size_t ended_before = std::numeric_limits<std::size_t>::max();  // this touch of its warp
  std::int64_t group = 0;
};

struct Agent {
  std::vector<Move> moves;
  std::vector<Move> later;  // those of its moves that take effect later, in order
  std::vector<Touch> touches;
  std::array<std::int64_t, kQueues> groups{};
  int kind = 0;  // the first agent of its block with the same moves. Such agents are interchangeable
};

struct Position {
  auto operator<=>(const Position&) const = default;

  int moves = 0;
  int landed = 0;  // of its later moves
};

bool conflict(const Touch& a, const Touch& b) {
  return a.ring == b.ring && a.slot == b.slot && a.access->conflicts_with(*b.access);
}

bool is_under_way(const Touch& touch, Position at) {
  return touch.first <= at.moves && at.moves <= touch.last && at.landed <= touch.arrival;
}

class Unroller {
 public:
  explicit Unroller(const Protocol& protocol) : agents(protocol.warps), protocol_(protocol) {}

  void add(const Event& event) {
    for (const Step::Part& part : event.step->parts) {
      if (event.kind == Event::Kind::Run) add(event, part);
    }
  }

  std::vector<Agent> agents;

 private:
  void add(const Event& event, const Step::Part& part) {
    const Step& step = *event.step;
    Agent& warp = agents[part.warp];
    const std::int64_t lanes = std::popcount(part.lanes);
    switch (step.action) {
      case Action::Touch: return touch(event, part);
      case Action::Init:
        return warp.moves.push_back({Move::Kind::Init, event.barrier, protocol_.rings[step.barrier.ring].slots});
      case Action::Await: return warp.moves.push_back({Move::Kind::Await, event.barrier, event.lap});
      case Action::Signal:
      case Action::Meet:
        warp.moves.push_back({Move::Kind::Count, event.barrier, 1, 0, step.amount});
        if (step.action == Action::Meet) warp.moves.push_back({Move::Kind::Park, event.barrier});
        return;
      case Action::Arrive:
        warp.moves.push_back({Move::Kind::Count, event.barrier, lanes, lanes * step.amount, arrivals(step)});
        if (step.queue == Queue::None) return;
        for (Touch& copy : warp.touches) {
          if (copy.queue == step.queue) copy.arrival = std::min(copy.arrival, static_cast<int>(warp.later.size()));
        }
        warp.later.push_back(warp.moves.back());
        warp.moves.back().kind = Move::Kind::CountLater;
        return;
      case Action::Commit: ++warp.groups[static_cast<int>(step.queue)]; return;
      case Action::Drain:
        for (Touch& work : warp.touches) {
          const bool ends =
              work.queue == step.queue && warp.groups[static_cast<int>(step.queue)] - work.group > step.amount;
          if (!ends || work.last != kNever) continue;
          work.last = static_cast<int>(warp.moves.size());
          work.ended_before = warp.touches.size();
        }
        return;
      default: return;
    }
  }

  void touch(const Event& event, const Step::Part& part) {
    const Step& step = *event.step;
    Agent& warp = agents[part.warp];
    const int now = static_cast<int>(warp.moves.size());
    Touch touch{step.buffer.ring,
                event.buffer_slot,
                &protocol_.rings[step.buffer.ring].accesses[part.access],
                step.queue,
                now,
                step.queue == Queue::None ? now : kNever};
    touch.group = warp.groups[static_cast<int>(step.queue)];
    if (step.barrier.ring < 0) return warp.touches.push_back(touch);
    warp.moves.push_back({Move::Kind::Launch, static_cast<int>(agents.size())});
    touch.first = touch.last = 1;
    agents.push_back({.moves = {{Move::Kind::Park, -static_cast<int>(agents.size())},
                                {Move::Kind::Count, event.barrier, 0, -step.amount, arrivals(step)}},
                      .touches = {touch}});
  }

  [[nodiscard]] std::int64_t arrivals(const Step& step) const {
    return protocol_.rings[step.barrier.ring].op->attributes.integer("arrivals");
  }

  const Protocol& protocol_;
};

class Search {
 public:
  Search(const Protocol& protocol, std::vector<Agent> agents) : protocol_(protocol), agents_(std::move(agents)) {
    for (int number = 0; number < std::ssize(agents_); ++number) {
      int& kind = agents_[number].kind = std::min(number, protocol.block_of(number) * protocol.block_warps());
      while (agents_[kind].moves != agents_[number].moves) ++kind;
    }
    for (const Ring& ring : protocol.rings) {
      if (!ring.holds_data()) blocks_.resize(blocks_.size() + ring.slots, ring.block);
    }
  }

  Interleavings run() {
    World start{std::vector<Position>(agents_.size()), std::vector<Barrier>(protocol_.barriers)};
    for (const Ring& ring : protocol_.rings) {
      for (int slot = 0; slot < ring.slots && ring.kind == Ring::Kind::Mbarriers; ++slot)
        start.barriers[ring.first_barrier + slot].lap = kUninitialized;
    }
    for (pending_ = {start}; !pending_.empty() && seen_.size() < kMostStates;) {
      const World world = std::move(pending_.back());
      pending_.pop_back();
      if (!expand(world)) return Interleavings::Faulty;
    }
    return pending_.empty() ? Interleavings::Sound : Interleavings::TooMany;
  }

 private:
  static constexpr int kUninitialized = 2;

  struct World {
    std::vector<Position> positions;
    std::vector<Barrier> barriers;
  };

  // Returns false for a fault.
  bool expand(const World& world) {
    bool can_move = false;
    bool has_ended = true;
    for (int number = 0; number < std::ssize(agents_); ++number) {
      const Agent& agent = agents_[number];
      const Position at = world.positions[number];
      has_ended &= at.moves == std::ssize(agent.moves) || (number >= protocol_.warps && at.moves == 0);
      const auto made = std::span(agent.moves).first(at.moves);
      if (at.landed < std::ranges::count(made, Move::Kind::CountLater, &Move::kind)) {
        World next = world;
        if (!make(next, agent.later[next.positions[number].landed++])) return false;
        can_move = true;
      }
      if (at.moves == std::ssize(agent.moves) || !is_ready(world, agent.moves[at.moves])) continue;
      if (signals_the_dead(world, agent.moves[at.moves])) return false;
      World next = world;
      if (!make(next, agent.moves[next.positions[number].moves++])) return false;
      can_move = true;
    }
    return (can_move || has_ended) && !races(world) && !ends_early(world);
  }

  static bool is_ready(const World& world, const Move& move) {
    return move.kind == Move::Kind::Await ? world.barriers[move.target].lap != move.number
                                          : move.kind != Move::Kind::Park;
  }

  [[nodiscard]] bool signals_the_dead(const World& world, const Move& move) const {
    if (move.kind != Move::Kind::Count || blocks_[move.target] < 0) return false;
    for (int warp = 0; warp < protocol_.warps; ++warp) {
      const bool runs = world.positions[warp].moves < std::ssize(agents_[warp].moves);
      if (runs && protocol_.block_of(warp) == blocks_[move.target]) return false;
    }
    return true;
  }

  bool make(World& world, const Move& move) {
    if (move.kind == Move::Kind::Launch) {
      world.positions[move.target].moves = 1;
    } else if (move.kind == Move::Kind::Init) {
      if (world.barriers[move.target].lap != kUninitialized) return false;
      std::fill_n(world.barriers.begin() + move.target, move.number, Barrier{});
    } else if (world.barriers[move.target].lap == kUninitialized ||
               (move.kind == Move::Kind::Count && !count(world, move))) {
      return false;
    }
    remember(std::move(world));
    return true;
  }

  bool count(World& world, const Move& move) const {
    Barrier& barrier = world.barriers[move.target];
    if (barrier.arrived > 0 && barrier.expected != move.expects) return false;
    barrier = {barrier.lap, barrier.arrived + move.number, move.expects, barrier.bytes + move.bytes};
    if (barrier.arrived != move.expects || barrier.bytes != 0) return barrier.arrived <= move.expects;
    barrier = {.lap = barrier.lap ^ 1};
    for (int warp = 0; warp < protocol_.warps; ++warp) {
      int& next = world.positions[warp].moves;
      const std::vector<Move>& moves = agents_[warp].moves;
      if (next < std::ssize(moves) && moves[next] == Move{Move::Kind::Park, move.target}) ++next;
    }
    return true;
  }

  void remember(World world) {
    for (int a = 0; a < protocol_.warps; ++a) {
      for (int b = a + 1; b < protocol_.warps; ++b) {
        if (agents_[a].kind == agents_[b].kind && world.positions[b] < world.positions[a])
          std::swap(world.positions[a], world.positions[b]);
      }
    }
    std::u32string key;
    for (const Position& at : world.positions) key += static_cast<char32_t>((at.moves << 16) + at.landed);
    for (const Barrier& barrier : world.barriers) {
      key += {static_cast<char32_t>((barrier.arrived << 2) + barrier.lap), static_cast<char32_t>(barrier.bytes)};
    }
    if (seen_.insert(std::move(key)).second) pending_.push_back(std::move(world));
  }

  bool races(const World& world) {
    std::vector<int> busy;
    for (int a = 0; a < std::ssize(agents_); ++a) {
      if (a < protocol_.warps || world.positions[a].moves == 1) busy.push_back(a);
    }
    for (const int a : busy) {
      for (const int b : busy) {
        const std::tuple key(agents_[a].kind, world.positions[a], a == b ? -1 : agents_[b].kind, world.positions[b]);
        const auto [entry, is_new] = clashes_.try_emplace(key);
        if (is_new)
          entry->second = kinds_clash(agents_[a].kind, world.positions[a], std::get<2>(key), world.positions[b]);
        if (entry->second) return true;
        if (a == b) break;
      }
    }
    return false;
  }

  // Whether any agent of one kind clashes with another of the other kind, or for -1 with itself.
  [[nodiscard]] bool kinds_clash(int kind, Position at, int other_kind, Position other_at) const {
    for (const Agent& a : agents_) {
      for (const Agent& b : agents_) {
        if (a.kind != kind || (&a == &b ? other_kind != -1 : b.kind != other_kind)) continue;
        for (std::size_t i = 0; i < a.touches.size(); ++i) {
          const Touch& touch = a.touches[i];
          if (!is_under_way(touch, at) || (&a == &b && touch.queue == Queue::None)) continue;
          const std::size_t end = &a == &b ? std::min(touch.ended_before, b.touches.size()) : b.touches.size();
          for (std::size_t j = &a == &b ? i + 1 : 0; j < end; ++j) {
            if (is_under_way(b.touches[j], other_at) && conflict(touch, b.touches[j])) return true;
          }
        }
      }
    }
    return false;
  }

  [[nodiscard]] bool ends_early(const World& world) const {
    for (int warp = 0; warp < protocol_.warps; ++warp) {
      if (world.positions[warp].moves < std::ssize(agents_[warp].moves)) return false;
    }
    for (int number = 0; number < std::ssize(agents_); ++number) {
      const auto goes_on = [&](const Touch& touch) {
        return is_under_way(touch, world.positions[number]) && (touch.last == kNever || number >= protocol_.warps);
      };
      if (std::ranges::any_of(agents_[number].touches, goes_on)) return true;
    }
    return false;
  }

  const Protocol& protocol_;
  std::vector<Agent> agents_;
  std::vector<int> blocks_;  // of each barrier
  std::vector<World> pending_;
  std::unordered_set<std::u32string> seen_;
  std::map<std::tuple<int, Position, int, Position>, bool> clashes_;
};

}  // namespace
}  // namespace hocket::checker

namespace hocket {

std::optional<Interleavings> interleave(const Kernel& machine, const std::function<std::int64_t(const Value&)>& input) {
  using namespace checker;
  Terms terms(machine);
  const Protocol protocol = extract(machine, terms, Effort::Thorough);
  const std::optional<Run> witness = input ? std::nullopt : find_witness(protocol, terms);
  if (!input && !witness) return {};
  const Run run = run_with(
      protocol, terms, [&](Term term) { return witness ? input_of(*witness, term, machine) : input(*term->value); });
  if (!run.is_complete) return Interleavings::TooMany;
  // The fixed schedule is one of the interleavings.
  if (run.fault) return Interleavings::Faulty;
  Unroller unroller(protocol);
  for (const Event& event : run.trace) unroller.add(event);
  return Search(protocol, std::move(unroller.agents)).run();
}

}  // namespace hocket
