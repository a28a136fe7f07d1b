#include "check/explain.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <map>

#include "ir/access.hpp"

namespace hocket::checker {
namespace {

constexpr std::size_t kTraceLines = 8;
constexpr std::size_t kMostInputs = 8;
constexpr std::int64_t kLargeInput = 1 << 14;

std::string times(std::int64_t count, std::string_view thing) {
  return fmt::format("{} {}{}", count, thing, count == 1 ? "" : "s");
}

void add_once(std::vector<std::string>& lines, std::string line) {
  if (std::ranges::count(lines, line) == 0) lines.push_back(std::move(line));
}

bool moves_cells(const Op& op) { return op.is(Opcode::LoadTensor) || op.is(Opcode::StoreTensor); }

// What a step is to the user of a channel.
enum class Verb : std::uint8_t { None, Put, Get, Consumed };

class Narrator {
 public:
  Narrator(const Protocol& protocol, const Trace& trace) : protocol_(protocol), trace_(trace) {}

  [[nodiscard]] Verdict tell(const Fault& fault) const {
    using enum Fault::Kind;
    const Event& event = fault.event;
    const Event& blamed = fault.kind == Unfinished || fault.kind == LateWait ? fault.earlier.value_or(event) : event;
    Verdict verdict{.location = blamed.step != nullptr ? blamed.step->op->location : Location{}};
    const std::string earlier = fault.earlier
                                    ? fmt::format("{} at {} in {}", deed(*fault.earlier), line(*fault.earlier),
                                                  actor(*fault.earlier, fault.earlier_warp))
                                    : fmt::format("an earlier one by warp {}", fault.earlier_warp);
    const std::string subject =
        event.step != nullptr ? fmt::format("{} in {}", deed(event), actor(event, fault.warp)) : "";
    switch (fault.kind) {
      case Deadlock: tell_deadlock(fault.control, verdict); break;
      case Miscount:
        verdict.message = subject + " does not agree with the number of arrivals that its barrier takes";
        break;
      case Stray:
        verdict.message = subject + (moves_cells(*event.step->op) ? " leaves that warp's lanes"
                                                                  : " goes to a block outside the cluster");
        break;
      case Race:
        verdict.message = fmt::format("{} races with {}", subject, earlier);
        if (event.step->action == Action::Touch && channel_of(event.step->buffer.ring) != nullptr)
          verdict.help =
              "use the tiles of a `get` only until its `consumed`, and wait for products that read them first";
        break;
      case MissingFence: verdict.message = fmt::format("{} follows {} with no proxy fence", subject, earlier); break;
      case UnfencedSignal:
        verdict.message = fmt::format("{} follows {} with no tcgen05 fence before the signal", subject, earlier);
        break;
      case UnfencedWait:
        verdict.message = fmt::format("{} follows {} with no tcgen05 fence after the wait", subject, earlier);
        break;
      case Unallocated: verdict.message = subject + " may come while the block holds no tensor memory"; break;
      case Unfreed: verdict.message = "a block ends without freeing its tensor memory"; break;
      case Unpublished:
        verdict.message =
            subject +
            " is not ordered with an access of that warp to global memory, for lack of a wait or a proxy fence";
        break;
      case Uninitialized: verdict.message = subject + " may come before its barrier is initialized"; break;
      case Reallocated:
      case Reinitialized: verdict.message = subject + " is not the only one"; break;
      case EarlyArrival:
        verdict.message = subject + " may come before the last phase of its barrier has ended";
        if (verb_of(*event.step) == Verb::Consumed) {
          verdict.message = subject + " returns a slot that the role has not borrowed";
          verdict.help = "each `consumed` needs a `get` of its own before it";
        }
        break;
      case EarlyWait:
        verdict.message = subject + " may pass on an earlier lap of its ring";
        verdict.help = "after a `skip`, wait for a signal from the role that got those slots";
        break;
      case LateWait: verdict.message = fmt::format("{} may let the ring lap {}", subject, earlier); break;
      case Unfinished: tell_unfinished(fault, verdict); break;
    }
    return verdict;
  }

  [[nodiscard]] std::string trips() const {
    struct Count {
      int team;
      const Op* loop;
      std::int64_t trips = 0;
    };
    std::vector<Count> counts;
    for (const Event& event : trace_) {
      const Op* loop = event.step->op;
      if (event.step->action != Action::Branch || !Loop::matches(*loop)) continue;
      auto count = std::ranges::find_if(counts, [&](const Count& c) { return c.team == event.team && c.loop == loop; });
      if (count == counts.end()) count = counts.insert(count, {event.team, loop});
      count->trips = (event.step->repeats ? count->trips : 0) + (event.kind == Event::Kind::Run ? 1 : 0);
    }
    std::vector<std::string> lines;
    for (const Count& count : counts) {
      add_once(lines, fmt::format("{} has begun {} of the loop at {}", role(count.team), times(count.trips, "trip"),
                                  count.loop->location.brief()));
    }
    return section("trip counts", lines);
  }

  [[nodiscard]] std::string last_hand_overs() const {
    std::vector<std::string> lines;
    std::map<std::tuple<int, const Op*, Verb>, int> made;
    for (const Event& event : trace_) {
      if (!is_hand_over(event)) continue;
      const int number = ++made[{event.team, channel_of(event.step->barrier.ring), verb_of(*event.step)}];
      add_once(lines, fmt::format("{}: {}, {} number {}", line(event), role(event.team), deed(event), number));
      if (lines.size() > kTraceLines) lines.erase(lines.begin());
    }
    return section("last hand-overs", lines);
  }

 private:
  static std::string section(std::string_view title, const std::vector<std::string>& lines) {
    return lines.empty() ? "" : fmt::format("\n{}:\n  {}", title, fmt::join(lines, "\n  "));
  }

  static std::string line(const Event& event) { return event.step->op->location.brief(); }
  [[nodiscard]] std::string role(int team) const {
    const Team& own = protocol_.teams[team];
    const std::string block = protocol_.blocks > 1 ? fmt::format(" of block {}", protocol_.block_of(own.warps[0])) : "";
    return fmt::format("role \"{}\"{}", own.role, block);
  }
  [[nodiscard]] std::string actor(const Event& event, int warp) const {
    return fmt::format("{} (warp {})", role(event.team), warp % protocol_.block_warps());
  }

  // The buffer of the channel that a ring belongs to, which for an empty channel is not among the protocol's rings.
  [[nodiscard]] const Op* channel_of(int ring) const {
    if (ring < 0 || protocol_.rings[ring].kind == Ring::Kind::Named) return nullptr;
    const auto is_first = [&](const Ring& other) {
      return other.wheel == protocol_.rings[ring].wheel && other.kind == Ring::Kind::Mbarriers;
    };
    const auto found = std::ranges::find_if(protocol_.rings, is_first);
    return found == protocol_.rings.end() ? nullptr : found->op;
  }

  [[nodiscard]] std::string name_of(int ring) const {
    const Ring& named = protocol_.rings[ring];
    if (named.kind == Ring::Kind::Named) return "a named barrier";
    const std::string& name = named.op->result()->name;
    if (channel_of(ring) == nullptr) return fmt::format("the buffer `{}`", name);
    return fmt::format("channel `{}`", named.holds_data() ? name : name.substr(0, name.rfind('_')));
  }

  [[nodiscard]] Verb verb_of(const Step& step) const {
    if (step.action == Action::Await) return step.amount != 0 ? Verb::Put : Verb::Get;
    if (step.action != Action::Arrive) return Verb::None;
    return protocol_.rings[step.barrier.ring].op->result()->name.ends_with("_empty") ? Verb::Consumed : Verb::None;
  }

  // A `consumed` arrives in every block of a cluster, but counts once.
  [[nodiscard]] bool is_hand_over(const Event& event) const {
    return event.kind == Event::Kind::Run && verb_of(*event.step) != Verb::None &&
           protocol_.rings[event.step->barrier.ring].block == protocol_.block_of(event.step->parts[0].warp);
  }

  [[nodiscard]] std::string deed(const Event& event) const {
    const Step& step = *event.step;
    if (step.action == Action::Registers) return "taking registers from other roles";
    if (step.action == Action::Allocate) return "the allocation of tensor memory";
    if (step.action == Action::Free) return "freeing tensor memory";
    if (step.action == Action::Stray && moves_cells(*step.op)) return "an access to tensor memory";
    if (step.action == Action::Stray)
      return step.op->is(Opcode::ArriveAt) || step.op->is(Opcode::TensorCommit) ? "a signal" : "a copy";
    if (step.action == Action::Init) return "the initialization of " + name_of(step.barrier.ring);
    if (step.action == Action::Touch) {
      const Access& access = protocol_.rings[step.buffer.ring].accesses[step.parts[0].access];
      const bool writes = access.writes;
      const bool multiplies =
          step.queue == Queue::Products || access.stage == Stage::Operand || access.stage == Stage::Result;
      const bool is_copy = step.barrier.ring >= 0 || (step.queue != Queue::None && !moves_cells(*step.op));
      const char* kind = multiplies ? (writes ? "the product into" : "the product that reads")
                         : writes   ? (is_copy ? "the copy into" : "the write to")
                                    : (is_copy ? "the copy out of" : "the read of");
      return fmt::format("{} {}", kind, name_of(step.buffer.ring));
    }
    constexpr std::array kVerbs{"the arrival at", "`put` to", "`get` from", "`consumed` on"};
    return fmt::format("{} {}", kVerbs[static_cast<int>(verb_of(step))], name_of(step.barrier.ring));
  }

  // "3 puts by role "load"; 2 gets and 1 consumed by role "math""
  [[nodiscard]] std::string tally(int ring) const {
    std::map<int, std::array<std::int64_t, 4>> counts;
    for (int team = 0; team < std::ssize(protocol_.teams); ++team) {
      for (const Step& step : protocol_.teams[team].steps) {
        if (verb_of(step) != Verb::None && channel_of(step.barrier.ring) == channel_of(ring))
          counts[team][0] = verb_of(step) == Verb::Put ? 1 : 0;
      }
    }
    for (const Event& event : trace_) {
      if (is_hand_over(event) && channel_of(event.step->barrier.ring) == channel_of(ring))
        ++counts[event.team][static_cast<int>(verb_of(*event.step))];
    }
    std::vector<std::string> parts;
    for (const auto& [team, count] : counts) {
      add_once(parts, count[0] != 0 ? fmt::format("{} has put {}", role(team), count[1])
                                    : fmt::format("{} has got {} and consumed {}", role(team), count[2], count[3]));
    }
    return fmt::format("the channel has {}; {}", times(protocol_.rings[ring].slots, "slot"), fmt::join(parts, "; "));
  }

  void tell_deadlock(const Control& control, Verdict& verdict) const {
    std::vector<std::string> lines;
    std::vector<std::string> ended;
    std::vector<std::string> waiting;
    for (int team = 0; team < std::ssize(protocol_.teams); ++team) {
      const std::vector<Step>& steps = protocol_.teams[team].steps;
      const bool has_ended = control.next[team] == std::ssize(steps);
      add_once(has_ended ? ended : waiting, role(team));
      if (has_ended) continue;
      const Event event{&steps[control.next[team]], team};
      const bool counts = !trace_.empty() && verb_of(*event.step) != Verb::None;
      add_once(lines, fmt::format("{} waits at {} in {}{}", role(team), line(event), deed(event),
                                  counts ? ": " + tally(event.step->barrier.ring) : ""));
    }
    for (const std::string& name : ended) {
      if (std::ranges::count(waiting, name) == 0) lines.push_back(name + " has ended");
    }
    verdict.message = "deadlock" + section("", lines).substr(1);
    verdict.help =
        "each reader of a channel must make one `get` and one `consumed` for each `put`, and cannot borrow more slots "
        "than the channel has; roles must not wait for each other in a circle. If such inputs never come, say so with "
        "`ct.assert_`";
  }

  void tell_unfinished(const Fault& fault, Verdict& verdict) const {
    verdict.message = "the block may end while a copy or a product is in flight";
    if (!fault.earlier) return;
    const Event& event = *fault.earlier;
    if (event.step->action == Action::Arrive) {
      verdict.message = fmt::format("a block may end before {} in {} has signalled it", deed(event), role(event.team));
      return;
    }
    verdict.message = fmt::format("the block may end while {} in {} is in flight", deed(event), role(event.team));
    if (event.step->barrier.ring < 0) return;
    if (!trace_.empty()) verdict.message += ": " + tally(event.step->barrier.ring);
    verdict.help = "each `put` of a load needs its `get`";
  }

  const Protocol& protocol_;
  const Trace& trace_;
};

std::string inputs_of(const Run& witness) {
  std::vector<std::string> parts;
  for (const auto& [term, number] : witness.inputs) {
    const Op* op = term->value->op;
    if (parts.size() == kMostInputs) break;
    if (op == nullptr) {
      parts.push_back(fmt::format("{} = {}", term->value->name, number));
    } else if (op->is(Opcode::NumBlocks) && number > 1) {
      parts.push_back(fmt::format("{} blocks along axis {}", number, op->attributes.integer("axis")));
    } else if (op->has(kReads)) {
      parts.push_back(fmt::format("{} read at {}", number, op->location.brief()));
    }
  }
  return parts.empty() ? "" : fmt::format("\nwith {}", fmt::join(parts, ", "));
}

}  // namespace

Verdict verdict_on(const Protocol& protocol, const Run& witness) {
  const Narrator narrator(protocol, witness.trace);
  Verdict verdict = narrator.tell(witness.fault.value_or(Fault{}));
  verdict.kind = Verdict::Kind::Refuted;
  verdict.message += inputs_of(witness) + narrator.trips() + narrator.last_hand_overs();
  const auto is_large = [](const auto& input) { return input.second >= kLargeInput || input.second <= -kLargeInput; };
  if (std::ranges::any_of(witness.inputs, is_large)) {  // the kernel may well be meant for smaller ones, and can run
    verdict.kind = Verdict::Kind::Unknown;
    verdict.message = "this cannot be ruled out, though it was found only with a large input: " + verdict.message;
    verdict.help = "integers wrap around; if such inputs never come, bound them with `ct.assert_`";
  }
  return verdict;
}

Verdict doubt_of(const Protocol& protocol, const Fault& fault) {
  const Trace none;
  Verdict verdict = Narrator(protocol, none).tell(fault);
  verdict.kind = Verdict::Kind::Unknown;
  verdict.message = "no run was found that goes wrong, but this cannot be ruled out: " + verdict.message;
  verdict.help = "work out the bounds and conditions of all roles in the same way, or send them through a channel";
  return verdict;
}

}  // namespace hocket::checker
