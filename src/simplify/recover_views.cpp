#include <fmt/format.h>

#include <algorithm>
#include <limits>
#include <map>

#include "analysis/assumptions.hpp"
#include "analysis/dependence.hpp"
#include "analysis/memory.hpp"
#include "ir/rewrite.hpp"
#include "simplify/addressing.hpp"
#include "simplify/simplify.hpp"

namespace hocket {
namespace {

constexpr int kMostNarrowings = 6;  // a quotient, the lookup that it indexes, and arithmetic on what that finds

// The accesses of tiles in raw memory, and what computes where they go.
struct Addressing {
  explicit Addressing(const Kernel& kernel) {
    for (Op* op : all_ops(*kernel.body)) {
      if (!Access::matches(*op) || !is_raw(Access(*op)) || count_long_axes(*op) == 0) continue;
      const Access access(*op);
      const bool is_by_offsets = op->attributes.has("in_bounds") && access.tile_axis(0) < 0 &&
                                 constant_integer(access.view.stride(0)) == 1 && is_zero(access.view.origin(0));
      if (!is_by_offsets) continue;
      if (op->is(Opcode::Atomic) ? op->attributes.text("op") != "add" : !Access(*op).is_weak()) continue;
      accesses.push_back(op);
      offsets.push_back(Access(*op).index(0));
      masks.push_back(Access(*op).mask());
    }
    // Other quotients of indices are worth the same care as those in masks, unless products dwarf them.
    for (const Op* op : all_mmas(*kernel.body).empty() ? all_ops(*kernel.body) : std::vector<Op*>{}) {
      if (is_division(*op) && op->result()->type.rank() > 0 && is_index(op->result()->dtype()))
        masks.push_back(op->result());
    }
    Values roots = offsets;
    roots.insert(roots.end(), masks.begin(), masks.end());
    arithmetic = arithmetic_behind(kernel, roots);
  }

  [[nodiscard]] bool divides_tiles() const {
    return std::ranges::any_of(arithmetic,
                               [](const Op* op) { return is_division(*op) && op->result()->type.rank() > 0; });
  }

  std::vector<Op*> accesses;
  Values offsets;
  Values masks;
  std::vector<Op*> arithmetic;
};

// While it lives, each `arange + start` behind a mask, whose start comes from memory, is known not to wrap. No launch
// can test that, so whatever comes to use such a start tests it on the device.
class CheckedStarts {
 public:
  CheckedStarts(const Kernel& kernel, const Values& masks, const Facts& facts) {
    std::map<std::pair<const Value*, std::int64_t>, Value*> checked;
    for (Op* op : arithmetic_behind(kernel, masks)) {
      if (!op->is(Opcode::Add) || !is_index(op->result()->dtype()) || !facts.of(op->result()).may_wrap) continue;
      Value* start = op->operands[1];
      const Fact& steps = facts.of(op->operands[0]);
      if (op->result()->type.is_scalar() || !start->type.is_scalar() || steps.min != 0 || steps.max >= kAnyDivisor)
        continue;
      if (std::ranges::none_of(backward_slice({start}).ops, [](const Op* each) { return each->has(kReads); })) continue;
      Value*& own = checked[{start, steps.max}];
      if (own == nullptr || !own->scope()->encloses(op->parent)) {
        Inserter at = Inserter::before(*op);
        const std::int64_t largest = std::numeric_limits<std::int64_t>::max() >> (64 - bit_width(start->dtype()));
        own = at.apply(Opcode::Assume, {start}, {{"divisible_by", 1}, {"traps_past", largest - steps.max}});
      }
      op->operands[1] = own;
      sums_.push_back(op);
    }
  }

  CheckedStarts(const CheckedStarts&) = delete;
  CheckedStarts& operator=(const CheckedStarts&) = delete;
  ~CheckedStarts() {
    for (Op* sum : sums_) sum->operands[1] = sum->operands[1]->op->operands[0];
  }

 private:
  std::vector<Op*> sums_;
};

class Recovery {
 public:
  Recovery(Kernel& kernel, const GuardPolicy& policy, Remarks& remarks)
      : kernel_(kernel), policy_(policy), remarks_(remarks), assumptions_(kernel, policy), addressing_(kernel) {}

  Guards run(bool has_products) && {
    if (addressing_.accesses.empty() || (!has_products && !addressing_.divides_tiles())) return {};
    gather_starts(addressing_.arithmetic, Facts(kernel_));
    tidy();
    for (int i = 0; i < kMostNarrowings; ++i) {
      const Facts& facts = assume();
      if (!divide_starts(addressing_.arithmetic, facts, kernel_) &&
          !read_repeats_once(addressing_.accesses, facts, kernel_, has_products))
        break;
      assumptions_.rely();
      tidy();
    }
    if (has_products) make_views();
    keep_signs();
    return assumptions_.finish();
  }

 private:
  const Facts& assume() { return assumptions_.make(addressing_.offsets, addressing_.masks); }

  void tidy() {
    simplify(kernel_);
    addressing_ = Addressing(kernel_);
  }

  // All are planned before any is made, since a load's plan may rest on a store's mask.
  void make_views() {
    const CheckedStarts checked(kernel_, policy_.may_guard ? addressing_.masks : Values{}, assume());
    const Facts& facts = assume();
    const Facts proved(kernel_);
    std::vector<StridedView> views;
    for (Op* op : addressing_.accesses) {
      const StridedView view(*op, kernel_, facts, policy_);
      if (view.obstacle().empty()) {
        views.push_back(view);
        assumptions_.rely(view.guards());
      } else if (count_long_axes(*op) > 1) {
        remarks_.fell_back(op->location, fmt::format("the offsets into {} are not taken as a view, which TMA needs: {}",
                                                     array_name(kernel_, *op), view.obstacle()));
      }
    }
    for (const StridedView& view : views) view.apply(proved);
  }

  // Later passes assume nothing. They need the signs of what is divided, to find runs in quotients and remainders.
  void keep_signs() {
    const Facts& facts = assume();
    const Facts proved(kernel_);
    for (Op* op : addressing_.arithmetic) {
      const auto has_no_sign = [&](const Value* x) { return facts.nonnegative(x); };
      if (!is_division(*op) || !std::ranges::all_of(op->operands, has_no_sign)) continue;
      assumptions_.rely();
      Inserter at = Inserter::before(*op);
      for (Value*& operand : op->operands)
        operand = proved.nonnegative(operand) ? operand : assume_nonnegative(at, operand);
    }
  }

  Kernel& kernel_;
  const GuardPolicy& policy_;
  Remarks& remarks_;
  Assumptions assumptions_;
  Addressing addressing_;
};

}  // namespace

bool is_raw(const Access& access) {
  return access.rank() == 1 && constant_integer(access.view.extent(0)) == std::numeric_limits<std::int64_t>::max();
}

std::int64_t count_long_axes(const Op& access) {
  return std::ranges::count_if(Access(access).tile().shape, [](std::int64_t side) { return side > 1; });
}

void unmask(Op& op, const Values& view, const Values& indices) {
  Inserter at = Inserter::before(op);
  Values operands{at.value(Opcode::View, view, op.operands[0]->type)};
  operands.insert(operands.end(), indices.begin(), indices.end());
  operands.push_back(at.boolean(true));
  operands.push_back(op.operands.back());
  op.operands = operands;
  op.attributes.erase("in_bounds");
}

Value* assume_nonnegative(Inserter& at, Value* x) {
  return at.apply(Opcode::Assume, {x}, {{"divisible_by", 1}, {"nonnegative", 1}});
}

Guards recover_views(Kernel& kernel, const GuardPolicy& policy, Remarks& remarks) {
  const bool has_products = !all_mmas(*kernel.body).empty();
  if (has_products) shorten_views(kernel);
  Guards guards = Recovery(kernel, policy, remarks).run(has_products);
  if (!guards.empty())
    remarks.chose(kernel.location, "indices are taken to have their usual signs and sizes, which each launch tests");
  for (const Guard& guard : policy.failed) {
    if (guard.picks_code) continue;
    remarks.fell_back(kernel.location, fmt::format("this code is for launches that fail `{}`", guard.str(kernel)));
  }
  simplify(kernel);
  return guards;
}

}  // namespace hocket
