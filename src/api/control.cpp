// Loops, branches, roles and channels.
#include "hocket/control.hpp"

#include <fmt/format.h>

#include "api/spelling.hpp"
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

api::TracedChannel& traced_channel(detail::Handle handle, const Here& here) {
  Trace& trace = Trace::at(here);
  return trace.channels[trace.index_of(handle)];
}

Value* future_at(const Future& future, const Here& here) {
  Trace::at(here);
  return api::pending_value_of(future);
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

// ---- Futures --------------------------------------------------------------------------------------------------------

Future::Future(const Tile& tile) : variable_(api::Inside::variable(tile)) {}

DType Future::dtype(Here here) const { return api::public_dtype(future_at(*this, here)->dtype()); }
Shape Future::shape(Here here) const { return future_at(*this, here)->shape(); }

Tile Future::wait(Here here) const {
  return api::tile_of(language::wait(api::builder_at(here), future_at(*this, here)));
}

Future Future::reshape(const Shape& shape, Here here) const {
  return api::future_of(language::reshape(api::builder_at(here), future_at(*this, here), shape));
}

Future Future::permute(const Shape& axes, Here here) const {
  return api::future_of(language::permute(api::builder_at(here), future_at(*this, here), axes));
}

Future mma_async(TileLike x, TileLike y, const Future& acc, const MmaOptions& options) {
  Builder& b = api::builder_at(x);
  return api::future_of(
      language::mma_async(b, api::value_of(x), api::value_of(y), api::pending_value_of(acc), options.use_fast_acc));
}

// ---- Channels -------------------------------------------------------------------------------------------------------

Channel channel(int depth, const ChannelOptions& options, Here here) {
  Trace& trace = Trace::at(here);
  api::TracedChannel& made = trace.channels.emplace_back(language::channel(trace.builder, depth));
  made.value->name = options.name.empty() ? fmt::format("channel{}", trace.channels.size() - 1) : options.name;
  if (!options.items.empty()) made.items.emplace();
  for (const TileType& item : options.items)
    made.items->push_back(Type::tile(api::inner_dtype(item.dtype), item.shape));
  return api::Inside::make<Channel>(trace.handle(trace.channels.size() - 1));
}

void Channel::put(const std::vector<Future>& items, Here here) const {
  api::TracedChannel& channel = traced_channel(handle_, here);
  Values values;
  Types tiles;
  for (const Future& item : items)
    tiles.push_back(values.emplace_back(api::pending_value_of(item))->type.with(Kind::Tile));
  if (!channel.items) channel.items = tiles;
  Builder& b = api::builder_at(here);
  if (tiles != *channel.items) {
    b.type_error(
        fmt::format("these items differ in number, dtype or shape from those that `{}` carries", channel.value->name));
  }
  language::put(b, channel.value, values);
}

Tiles Channel::borrow(std::size_t count, Here here) const {
  api::TracedChannel& channel = traced_channel(handle_, here);
  Builder& b = api::builder_at(here);
  if (count == 0 && !channel.items) channel.items.emplace();
  if (!channel.items) {
    b.type_error(fmt::format("nothing has said yet what `{}` carries", channel.value->name),
                 "write the role that fills it first, or list its `items` where it is made");
  }
  if (const std::size_t carried = channel.items->size(); carried != count) {
    b.type_error(fmt::format("this gets {} items, but `{}` carries {}", count, channel.value->name, carried),
                 fmt::format("use get<{}>()", carried));
  }
  return api::tiles_of(language::get(b, channel.value, *channel.items));
}

void Channel::consumed(Here here) const {
  language::consumed(api::builder_at(here), traced_channel(handle_, here).value);
}

void Channel::skip(Here here) const { language::skip(api::builder_at(here), traced_channel(handle_, here).value); }

Tile copy(TileLike x) {
  Builder& b = api::builder_at(x);
  return api::tile_of(language::copy(b, api::value_of(x)));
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
