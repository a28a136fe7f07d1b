#include "check/witness.hpp"

#include <algorithm>
#include <random>

#include "check/arithmetic.hpp"
#include "check/ordering.hpp"

namespace hocket::checker {
namespace {

constexpr std::int64_t kLargestScale = 1 << 13;
constexpr int kRunsAtEachScale = 6;
constexpr int kMostShrinkingRuns = 60;
constexpr std::size_t kLongestTrace = 20000;

class Run {
 public:
  Run(const Protocol& protocol, Terms& terms, const Inputs& given, std::int64_t scale, std::uint64_t seed)
      : protocol_(protocol), terms_(terms), given_(given), scale_(scale), random_(seed) {}

  Witness to_end() {
    const Machine machine(protocol_, terms_);
    State state = machine.start();
    bool is_decided = true;
    while (is_decided && run_.trace.size() < kLongestTrace) {
      run_.fault = machine.settle(state, run_.trace);
      for (const Term claim : std::exchange(state.asserted, {})) {
        if (evaluate(claim)->is_constant() && !evaluate(claim)->nonnegative) return {.inputs = std::move(run_.inputs)};
      }
      const std::vector<int> choosers = machine.choosers(state.control);
      run_.is_complete = run_.fault || choosers.empty();
      if (run_.is_complete) break;
      for (Term& variable : state.variables) variable = evaluate(variable);
      for (const int team : choosers) {
        const Term claim = evaluate(machine.claim_of(state, team));
        is_decided &= claim->is_constant();
        if (is_decided) machine.take_branch(state, team, claim->nonnegative, run_.trace);
      }
    }
    const Graph line{{{run_.trace, run_.is_complete && !run_.fault ? Edge::kEnd : Edge::kNowhere}}};
    if (std::optional<Fault> earlier = find_disorder(protocol_, line)) run_.fault = std::move(earlier);
    if (run_.fault) run_.trace.resize(run_.fault->position);
    return std::move(run_);
  }

 private:
  Term evaluate(Term term) {
    return terms_.rewrite(term, [&](Term part) { return is_input(part) ? terms_.constant(input(part)) : part; });
  }

  static bool is_input(Term term) {
    if (term->value == nullptr || !is_integral(term->value)) return false;
    if (term->is(Node::Kind::Function)) return term->value->op == nullptr || !term->value->op->has(kElementwise);
    return term->value->made_by(Opcode::AtomicGlobal) != nullptr || term->value->made_by(Opcode::LoadGlobal) != nullptr;
  }

  std::int64_t input(Term term) {
    for (const Inputs* inputs : {&std::as_const(run_.inputs), &given_}) {
      const auto found = std::ranges::find(*inputs, term, &Inputs::value_type::first);
      if (found == inputs->end()) continue;
      return inputs == &given_ ? run_.inputs.emplace_back(*found).second : found->second;
    }
    return run_.inputs.emplace_back(term, draw(term->value)).second;
  }

  // The block is the first of its grid, and the only resident one.
  std::int64_t draw(const Value* value) {
    const auto up_to = [&](std::int64_t most) { return static_cast<std::int64_t>(random_() % (most + 1)); };
    if (value->dtype() == DType::Bool) return up_to(1);
    if (value->op == nullptr) {
      const std::int64_t divisor = terms_.kernel.promises[value->index].integer("divisible_by", 1);
      return wrap(value->dtype(), up_to(scale_) / divisor * divisor);
    }
    switch (value->op->opcode) {
      case Opcode::BlockId:
      case Opcode::ResidentId: return 0;
      case Opcode::ResidentCount: return 1;
      case Opcode::NumBlocks:
        return 1 + up_to(std::min<std::int64_t>(scale_, value->op->attributes.integer("axis") == 0 ? 8 : 1));
      default: return wrap(value->dtype(), up_to(scale_));
    }
  }

  const Protocol& protocol_;
  Terms& terms_;
  const Inputs& given_;
  std::int64_t scale_;
  std::mt19937_64 random_;
  Witness run_;
};

Witness shrink(const Protocol& protocol, Terms& terms, Witness best) {
  int runs = 0;
  for (std::size_t i = 0; i < best.inputs.size(); ++i) {
    const Value* value = best.inputs[i].first->value;
    const bool is_count =
        value->made_by(Opcode::NumBlocks) != nullptr || value->made_by(Opcode::ResidentCount) != nullptr;
    const std::int64_t unit = value->op == nullptr ? terms.kernel.promises[value->index].integer("divisible_by", 1) : 1;
    // A binary search, between a number that is too small and one that shows a fault.
    for (std::int64_t low = is_count ? 0 : -1; i < best.inputs.size() && runs < kMostShrinkingRuns; ++runs) {
      const std::int64_t high = best.inputs[i].second / unit;
      if (high - low <= 1) break;
      const std::int64_t middle = low + ((high - low) / 2);
      Inputs smaller = best.inputs;
      smaller[i].second = middle * unit;
      Witness run = run_with(protocol, terms, smaller, 1, 0);
      if (run.fault) {
        best = std::move(run);
      } else {
        low = middle;
      }
    }
  }
  return best;
}

}  // namespace

Witness run_with(const Protocol& protocol, Terms& terms, const Inputs& given, std::int64_t scale, std::uint64_t seed) {
  return Run(protocol, terms, given, scale, seed).to_end();
}

std::optional<Witness> find_witness(const Protocol& protocol, Terms& terms) {
  std::uint64_t seed = 0;
  for (std::int64_t scale = 2; scale <= kLargestScale; scale *= 2) {
    for (int i = 0; i < kRunsAtEachScale; ++i) {
      Witness run = run_with(protocol, terms, {}, scale, ++seed);
      if (run.fault) return shrink(protocol, terms, std::move(run));
      if (run.inputs.empty()) return {};
    }
  }
  return {};
}

}  // namespace hocket::checker
