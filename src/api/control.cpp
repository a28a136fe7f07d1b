// Whatever has a body: loops, branches, roles and turns.
#include "hocket/control.hpp"

#include <fmt/format.h>

#include "api/trace.hpp"
#include "ir/builder/typing.hpp"
#include "target/target.hpp"

namespace hocket::v1 {
namespace {

using api::Trace;

std::size_t enter_body(Trace& trace, Op& op, int region, const char* sealed = nullptr) {
  trace.builder.enter(*op.regions[region]);
  return trace.variables.open(&op, sealed);
}

api::Variables::Changes leave_body(Trace& trace, std::size_t scope) {
  api::Variables::Changes changes = trace.variables.close(scope);
  trace.builder.leave();
  return changes;
}

api::Variables::Changes record_body(Trace& trace, Op& op, int region, const Body& body, const char* sealed = nullptr) {
  const std::size_t scope = enter_body(trace, op, region, sealed);
  if (body) body();
  return leave_body(trace, scope);
}

Value* truth_of(const TileLike& condition) {
  Builder& b = api::builder_at(condition);
  const Operand scalar = api::operand_of(condition);
  if (!shape_of(scalar).empty()) {
    b.type_error(fmt::format("a condition must be a scalar, not {}", describe(scalar)),
                 "ct::where chooses element by element, and item() makes a scalar of a single element");
  }
  return convert(b, scalar, hocket::DType::Bool);
}

}  // namespace

// ---- Loops and branches ---------------------------------------------------------------------------------------------

Tile detail::Pass::counter(int axis) const {
  const Trace& trace = Trace::within();
  return api::tile_of(trace.variables.op_of(trace.index_of(loop_)).body().arguments[axis]);
}

void detail::Pass::operator++() {
  Trace& trace = Trace::within();
  trace.variables.carry_out(leave_body(trace, trace.index_of(loop_)));
  has_ended_ = true;
}

Loop<Tile> range(TileLike stop, const RangeOptions& options) {
  return range({0, api::Inside::here(stop)}, stop, 1, options);
}

Loop<Tile> range(TileLike start, TileLike stop, const RangeOptions& options) { return range(start, stop, 1, options); }

Loop<Tile> range(TileLike start, TileLike stop, TileLike step, const RangeOptions& options) {
  return Loop<Tile>([=] {
    Trace& trace = Trace::at(api::Inside::here(start));
    const Operands bounds = api::operands_of({start, stop, step});
    Op& loop = trace.builder.for_loop(bounds[0], bounds[1], bounds[2], options.unroll);
    return detail::Pass(trace.handle(enter_body(trace, loop, 0)));
  });
}

void if_(TileLike condition, const Body& then, const Body& otherwise) {
  Value* holds = truth_of(condition);
  Trace& trace = *Trace::current();
  Op& branch = trace.builder.branch(holds);
  const api::Variables::Changes if_true = record_body(trace, branch, 0, then);
  trace.variables.merge(branch, if_true, record_body(trace, branch, 1, otherwise));
}

// The condition is recorded twice: before the loop, and at the end of its body.
void while_(const std::function<Tile()>& condition, const Body& body, Here here) {
  Trace& trace = Trace::at(here);
  Op& loop = trace.builder.while_loop(truth_of({condition(), here}));
  trace.variables.carry_out(record_body(trace, loop, 0, [&] {
    if (body) body();
    trace.builder.repeat_if(loop, truth_of({condition(), here}));
  }));
}

// ---- Roles ----------------------------------------------------------------------------------------------------------

void role(const std::string& name, const Body& body, Here here) { role(name, {}, body, here); }

void role(const std::string& name, const RoleOptions& options, const Body& body, Here here) {
  Trace& trace = Trace::at(here);
  if (options.warps && options.warp_groups != 1)
    trace.builder.type_error("a role takes warp_groups or warps, not both");
  const std::int64_t warps = options.warps ? *options.warps : std::int64_t{options.warp_groups} * kWarpsPerGroup;
  record_body(trace, language::role(trace.builder, name, warps, options.registers), 0, body, "a role");
}

Loop<Block> blocks(const BlockOrder& order, Here here) {
  Attributes attributes;
  for (const auto& [name, value] : {std::pair("band", order.band),
                                    {"band_axis", order.band_axis},
                                    {"sweep_axis", order.sweep_axis},
                                    {"grows_along", order.grows_along},
                                    {"shrinks_along", order.shrinks_along},
                                    {"cluster", order.cluster},
                                    {"cluster_axis", order.cluster_axis}}) {
    if (value) attributes.set(name, std::int64_t{*value});
  }
  return Loop<Block>([=] {
    Trace& trace = Trace::at(here);
    Op& loop = language::block_loop(trace.builder, attributes);
    return detail::Pass(trace.handle(enter_body(trace, loop, 0, "the loop over blocks")));
  });
}

void take_turn(Here here) { api::builder_at(here).op(Opcode::TakeTurn, {}); }
void pass_turn(Here here) { api::builder_at(here).op(Opcode::PassTurn, {}); }

void turn(const Body& body, Here here) {
  take_turn(here);
  if (body) body();
  pass_turn(here);
}

}  // namespace hocket::v1
