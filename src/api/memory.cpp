#include "hocket/memory.hpp"

#include "api/spelling.hpp"
#include "api/trace.hpp"
#include "ir/builder/typing.hpp"

namespace hocket::v1 {
namespace {

using api::builder_at;
using api::operand_of;
using api::operands_of;
using api::parts_of;
using api::spelled;
using api::tile_of;

enum class IndexUnit : std::uint8_t { Tiles, Elements };

Ints order_of(const language::Array& parts, const Shape& order) {
  return order.empty() ? all_axes(parts.rank()) : order;
}

language::Selection select_tile(Builder& b, const Array& array, const Index& index, IndexUnit unit, const Shape& shape,
                                const Shape& order) {
  const language::Array& parts = parts_of(array);
  const Ints steps = unit == IndexUnit::Tiles ? shape : Ints{};
  return language::select_tile(b, parts, operands_of(index), shape, steps, order_of(parts, order));
}

language::Selection select_elements(Builder& b, const Array& array, const Index& indices, const TileLike& mask) {
  return language::select_elements(b, parts_of(array), operands_of(indices), operand_of(mask));
}

// From any struct of options, the fields that it has.
template <class Options>
language::AccessOptions access_options(const Options& options) {
  language::AccessOptions access{.check_bounds = options.check_bounds};
  if constexpr (requires { options.latency; }) {
    access.latency = options.latency;
    access.eviction = spelled(options.eviction);
    access.unroll = options.unroll;
  }
  if constexpr (requires { options.allow_tma; }) access.allow_tma = options.allow_tma;
  if constexpr (requires { options.memory_order; }) {
    access.order = spelled(options.memory_order);
    access.scope = spelled(options.memory_scope);
  }
  return access;
}

using LoadOperation = decltype(language::load);  // or load_async

// C++ does not tell the names of variables. This one serves in reports, and in the generated code.
Value* named_after(const language::Array& array, Value* loaded) {
  if (!array.base->name.empty()) loaded->name = array.base->name + "_tile";
  return loaded;
}

Value* load_tile(LoadOperation operation, const Array& array, const Index& index, IndexUnit unit, const Shape& shape,
                 const LoadOptions& options, const Here& here) {
  Builder& b = builder_at(here);
  if (operation == language::load_async && options.memory_order != MemoryOrder::Weak) {
    b.type_error("a load that gives a future cannot have a memory order");
  }
  const language::Selection from = select_tile(b, array, index, unit, shape, options.order);
  const std::optional<Operand> padding =
      language::padding_of(b, spelled(options.padding_mode), from.array.base->dtype());
  return named_after(from.array, operation(b, from, padding, access_options(options)));
}

Value* load_elements(LoadOperation operation, const Array& array, const Index& indices, const GatherOptions& options,
                     const Here& here) {
  Builder& b = builder_at(here);
  const language::Selection from = select_elements(b, array, indices, options.mask);
  return named_after(from.array, operation(b, from, operand_of(options.padding_value), access_options(options)));
}

void store_tile(const Array& array, const Index& index, IndexUnit unit, const TileLike& tile,
                const StoreOptions& options, const Here& here) {
  Builder& b = builder_at(here);
  const Operand stored = operand_of(tile);
  language::store(b, select_tile(b, array, index, unit, shape_of(stored), options.order), stored,
                  access_options(options));
}

Tile update_atomically(const std::string& op, const Array& array, const Index& indices, const Index& values,
                       const AtomicOptions& options) {
  Builder& b = builder_at(values[0]);
  const language::Selection at = select_elements(b, array, indices, true);
  return tile_of(language::atomic(b, op, at, operands_of(values), access_options(options)));
}

const language::Array& parts_at(const Array& array, const Here& here) {
  builder_at(here);
  return parts_of(array);
}

Tile along_axis(const Values& parts, int axis, const Here& here) {
  return tile_of(parts[checked_axis(builder_at(here), axis, static_cast<int>(parts.size()))]);
}

}  // namespace

DType Array::dtype(Here here) const { return api::public_dtype(parts_at(*this, here).base->dtype()); }
int Array::ndim(Here here) const { return parts_at(*this, here).rank(); }
Tile Array::shape(int axis, Here here) const { return along_axis(parts_at(*this, here).extents, axis, here); }
Tile Array::strides(int axis, Here here) const { return along_axis(parts_at(*this, here).strides, axis, here); }

Array Array::slice(int axis, TileLike start, TileLike stop) const {
  Builder& b = builder_at(start);
  return api::array_of(language::slice(b, parts_of(*this), axis, operand_of(start), operand_of(stop)));
}

Tile ArrayList::size(Here here) const {
  const api::Trace& trace = api::Trace::at(here);
  return tile_of(trace.lists[trace.index_of(handle_)].list.length);
}

Array ArrayList::operator[](TileLike index) const {
  api::Trace& trace = api::Trace::at(api::Inside::here(index));
  const auto& [list, facts] = trace.lists[trace.index_of(handle_)];
  return api::array_of(language::list_item(trace.builder, list, facts, operand_of(index)));
}

Tile num_tiles(Array array, int axis, const Shape& shape, const Shape& order, Here here) {
  const language::Array& parts = parts_at(array, here);
  return tile_of(language::num_tiles(builder_at(here), parts, axis, shape, order_of(parts, order)));
}

Tile load(Array array, const Index& index, const Shape& shape, const LoadOptions& options, Here here) {
  return tile_of(load_tile(language::load, array, index, IndexUnit::Tiles, shape, options, here));
}

Tile load_at(Array array, const Index& offset, const Shape& shape, const LoadOptions& options, Here here) {
  return tile_of(load_tile(language::load, array, offset, IndexUnit::Elements, shape, options, here));
}

Tile gather(Array array, const Index& indices, const GatherOptions& options, Here here) {
  return tile_of(load_elements(language::load, array, indices, options, here));
}

Future load_async(Array array, const Index& index, const Shape& shape, const LoadOptions& options, Here here) {
  return api::future_of(load_tile(language::load_async, array, index, IndexUnit::Tiles, shape, options, here));
}

Future load_at_async(Array array, const Index& offset, const Shape& shape, const LoadOptions& options, Here here) {
  return api::future_of(load_tile(language::load_async, array, offset, IndexUnit::Elements, shape, options, here));
}

Future gather_async(Array array, const Index& indices, const GatherOptions& options, Here here) {
  return api::future_of(load_elements(language::load_async, array, indices, options, here));
}

void store(Array array, const Index& index, TileLike tile, const StoreOptions& options, Here here) {
  store_tile(array, index, IndexUnit::Tiles, tile, options, here);
}

void store_at(Array array, const Index& offset, TileLike tile, const StoreOptions& options, Here here) {
  store_tile(array, offset, IndexUnit::Elements, tile, options, here);
}

void scatter(Array array, const Index& indices, TileLike value, const ScatterOptions& options, Here here) {
  Builder& b = builder_at(here);
  language::store(b, select_elements(b, array, indices, options.mask), operand_of(value), access_options(options));
}

Tile atomic_cas(Array array, const Index& indices, TileLike expected, TileLike desired, const AtomicOptions& options) {
  return update_atomically("cas", array, indices, {expected, desired}, options);
}

#define HOCKET_ATOMIC(op)                                                                              \
  Tile atomic_##op(Array array, const Index& indices, TileLike update, const AtomicOptions& options) { \
    return update_atomically(#op, array, indices, {update}, options);                                  \
  }
HOCKET_ATOMIC(xchg)
HOCKET_ATOMIC(add)
HOCKET_ATOMIC(min)
HOCKET_ATOMIC(max)
HOCKET_ATOMIC(and)
HOCKET_ATOMIC(or)
HOCKET_ATOMIC(xor)
#undef HOCKET_ATOMIC

void atomic_store_add(Array array, const Index& index, TileLike update) {
  Builder& b = builder_at(update);
  const Operand added = operand_of(update);
  language::atomic(b, "add", select_tile(b, array, index, IndexUnit::Tiles, shape_of(added), {}), {added},
                   {.order = "relaxed", .scope = "device"});
}

}  // namespace hocket::v1
