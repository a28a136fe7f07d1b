// Describes a candidate to the model of time.
#include <algorithm>

#include "analysis/contiguity.hpp"
#include "cost/cost.hpp"
#include "ir/rewrite.hpp"
#include "plan/plan.hpp"
#include "target/products.hpp"

namespace hocket {
namespace {

constexpr double kUnknownTrips = 32;  // no kernel is specialized on a size

// Shorter steps multiply a loop's bounds, and the guess has to grow with them.
double guessed_trips(const Value* stop) {
  if (const Op* cast = stop->made_by(Opcode::Cast)) return guessed_trips(cast->operands[0]);
  const Op* product = stop->made_by(Opcode::Mul);
  const auto factor = product != nullptr ? constant_integer(product->operands[1]) : std::nullopt;
  return factor ? static_cast<double>(*factor) * guessed_trips(product->operands[0]) : kUnknownTrips;
}

double trips_of(const Op& loop) {
  if (!loop.is(Opcode::For)) return kUnknownTrips;
  const auto start = constant_integer(loop.operands[0]);
  const auto stop = constant_integer(loop.operands[1]);
  const auto step = constant_integer(loop.operands[2]);
  if (step.value_or(0) <= 0) return kUnknownTrips;
  if (!start || !stop) return guessed_trips(loop.operands[1]);
  return std::max(0.0,
                  (static_cast<double>(*stop) - static_cast<double>(*start)) / static_cast<double>(step.value_or(1)));
}

class WorkOfBlock {
 public:
  WorkOfBlock(const Plan& plan, const Target& target)
      : facts_(*plan.program), target_(target), warps_(plan.schedule.warps) {
    work.warp_groups = std::max(warps_ / kWarpsPerGroup, 1);
    add_step(*plan.program->body, 1);
  }

  cost::Work work;

 private:
  void add_step(const Region& body, double trips) {
    cost::Step step{.trips = trips};
    add_ops(body, step);
    work.steps.push_back(std::move(step));
  }

  // Both sides of a branch count.
  void add_ops(const Region& region, cost::Step& step) {
    for (const Op& op : region.ops) {
      if (Loop::matches(op)) {
        add_step(op.body(), step.trips * trips_of(op));
      } else if (op.is(Opcode::If)) {
        for (const auto& side : op.regions) add_ops(*side, step);
      } else if (is_mma(op)) {
        const ProductShape shape(op);
        const ProductUnit* unit = plan_product(target_, shape, warps_).unit;
        step.products.push_back(
            {shape.is_split ? DType::F32 : shape.dtype, shape.batch * shape.m, shape.n, shape.k, unit});
      } else if (op.is(Opcode::Load)) {
        step.loads.push_back(transfer_of(op, 1));
      } else if (Access::matches(op) && op.has(kWrites)) {
        work.stores.push_back(transfer_of(op, step.trips));
      } else if ((op.has(kElementwise) || op.is(Opcode::Reduce)) && op.operands[0]->type.rank() > 0) {
        (is_transcendental(op) ? step.transcendentals : step.instructions) +=
            static_cast<double>(op.operands[0]->type.size());
      }
    }
  }

  [[nodiscard]] cost::Transfer transfer_of(const Op& op, double times) const {
    const Type tile = Access(op).tile();
    const Contiguity found = contiguity_of(Access(op), facts_);
    const std::int64_t run = found.axis < 0 ? 1 : tile.shape[found.axis];
    const auto alignment = static_cast<int>(found.aligned * byte_width(tile.dtype));
    const std::int64_t rows = tile.size() / run;
    return {times * static_cast<double>(rows), static_cast<double>(run * byte_width(tile.dtype)),
            alignment < cost::kTmaAlignment ? alignment : cost::kLineBytes};  // the facts know of no more than 16
  }

  Facts facts_;
  const Target& target_;
  int warps_;
};

}  // namespace

double block_nanoseconds(const Plan& plan, const Target& target) {
  if (is_explicit(*plan.program)) return 0;  // its candidates differ in nothing that the model sees
  return cost::block_nanoseconds(WorkOfBlock(plan, target).work, target, rates_of(target));
}

}  // namespace hocket
