// Futures and channels.
#include <fmt/format.h>

#include "api/spelling.hpp"
#include "api/trace.hpp"

namespace hocket::v1 {
namespace {

using api::Trace;

api::TracedChannel& traced_channel(detail::Handle handle, const Here& here) {
  Trace& trace = Trace::at(here);
  return trace.channels[trace.index_of(handle)];
}

Value* future_at(const Future& future, const Here& here) {
  Trace::at(here);
  return api::pending_value_of(future);
}

}  // namespace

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

}  // namespace hocket::v1
