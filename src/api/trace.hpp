// One run of a kernel's lambda. The objects that the lambda handles are indices into this thread's Trace.
//
// The public names are in hocket::v1, where they hide the compiler's own: there, `Array` is the user's, and
// `hocket::Array` the runtime's. In hocket::api it is the other way round.
#pragma once

#include <deque>
#include <string>

#include "api/variables.hpp"
#include "hocket/temporal.hpp"
#include "ir/builder/parameters.hpp"
#include "runtime/arguments.hpp"

namespace hocket::api {

using v1::Here;
using v1::detail::Handle;

struct TracedList {
  language::List list;
  language::ArrayFacts facts;
};

struct TracedChannel {
  Value* value = nullptr;
  std::optional<Types> items;
};

class Trace {
 public:
  // It is the thread's current trace until it is destroyed.
  Trace(std::string name, const Here& here);
  ~Trace();
  Trace(const Trace&) = delete;
  Trace& operator=(const Trace&) = delete;

  // The current trace, with its next op placed here. Throws if there is none.
  static Trace& at(const Here& here);
  static Trace& within(const Here& here = {});  // the same, but leaves the place as it is
  static Trace* current();
  static Trace* owner_of(Handle handle);  // null unless it is the current one

  [[nodiscard]] Handle handle(std::size_t index) const { return {serial_, index}; }
  [[nodiscard]] std::size_t index_of(Handle handle) const;  // throws if it is another trace's

  Kernel finish();

  Builder builder;
  Variables variables{builder};
  std::deque<language::Array> arrays;
  std::deque<TracedList> lists;
  std::deque<TracedChannel> channels;

 private:
  std::uint64_t serial_;
  Trace* outer_;
};

// The builder, with its next op placed here, or at the line that made the operand.
inline Builder& builder_at(const Here& here) { return Trace::at(here).builder; }
Builder& builder_at(const v1::TileLike& x);

// From the user's objects to the builder's. These need a current trace.
Operand operand_of(const v1::TileLike& x);
Operands operands_of(const std::vector<v1::TileLike>& all);
Value* value_of(const v1::TileLike& x);
Value* pending_value_of(const v1::Future& future);
const language::Array& parts_of(const v1::Array& array);

// And back.
v1::Tile tile_of(Value* value);
v1::Tiles tiles_of(const Values& values);
v1::Future future_of(Value* value);
v1::Array array_of(language::Array parts);

}  // namespace hocket::api

struct hocket::v1::detail::Access {
  static const auto& value(const TileLike& x) { return x.value_; }
  static const Here& here(const TileLike& x) { return x.here_; }
  static const Variable& variable(const auto& object) { return object.variable_; }
  static Handle handle(const auto& object) { return object.handle_; }

  template <class Object>
  static Object make(Handle handle) {
    return Object(handle);
  }
};

namespace hocket::api {
using Inside = v1::detail::Access;
}
