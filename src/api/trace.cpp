#include "api/trace.hpp"

#include <atomic>
#include <utility>

#include "explicit/admit.hpp"
#include "hocket/errors.hpp"

namespace hocket::api {
namespace {

thread_local Trace* current_trace = nullptr;
std::atomic<std::uint64_t> last_serial = 0;

Location location_of(const Here& here) {
  return {here.file_name(), static_cast<int>(here.line()), static_cast<int>(here.column())};
}

Value* held_by(Handle handle) {
  Trace& trace = *Trace::current();
  Value* value = handle.trace == 0 ? nullptr : trace.variables.read(trace.index_of(handle));
  if (value != nullptr) return value;
  trace.builder.type_error("this variable holds nothing here, or only on some paths",
                           "give it a value where it is declared");
}

Handle new_variable(Value* value) {
  Trace& trace = *Trace::current();
  return trace.handle(trace.variables.declare(value));
}

}  // namespace

Trace::Trace(std::string name, const Here& here)
    : builder(std::move(name), location_of(here)), serial_(++last_serial), outer_(std::exchange(current_trace, this)) {}

Trace::~Trace() { current_trace = outer_; }

Trace* Trace::current() { return current_trace; }

Trace* Trace::owner_of(Handle handle) {
  return current_trace != nullptr && current_trace->serial_ == handle.trace ? current_trace : nullptr;
}

Trace& Trace::within(const Here& here) {
  if (current_trace != nullptr) return *current_trace;
  throw v1::TileSyntaxError("this can be used only in a kernel", "move it into the lambda that ct::kernel is given",
                            here.file_name(), static_cast<int>(here.line()));
}

Trace& Trace::at(const Here& here) {
  within(here).builder.location() = location_of(here);
  return *current_trace;
}

std::size_t Trace::index_of(Handle handle) const {
  if (handle.trace == serial_) return handle.index;
  builder.type_error("this comes from another kernel, or from another specialization of this one",
                     "keep nothing that the lambda makes beyond its end");
}

Kernel Trace::finish() {
  variables.finish();
  Kernel kernel = builder.finish();
  if (kernel.level == kTemporal) admit(kernel);
  return kernel;
}

Builder& builder_at(const v1::TileLike& x) { return builder_at(Inside::here(x)); }

Operand operand_of(const v1::TileLike& x) {
  return std::visit(
      [&]<class T>(T held) -> Operand {
        if constexpr (std::same_as<T, Handle>) {
          return held_by(held);
        } else if constexpr (std::same_as<T, std::uint64_t>) {
          return std::in_range<std::int64_t>(held) ? Operand(static_cast<std::int64_t>(held)) : Operand(held);
        } else {
          return held;
        }
      },
      Inside::value(x));
}

Operands operands_of(const std::vector<v1::TileLike>& all) {
  Operands operands;
  for (const v1::TileLike& x : all) operands.push_back(operand_of(x));
  return operands;
}

Value* value_of(const v1::TileLike& x) { return Trace::current()->builder.typed(operand_of(x)); }

Value* pending_value_of(const v1::Future& future) { return held_by(Inside::variable(future).handle()); }

const language::Array& parts_of(const v1::Array& array) {
  const Trace& trace = *Trace::current();
  return trace.arrays[trace.index_of(Inside::handle(array))];
}

v1::Tile tile_of(Value* value) { return Inside::make<v1::Tile>(new_variable(value)); }

v1::Tiles tiles_of(const Values& values) {
  v1::Tiles tiles;
  tiles.reserve(values.size());
  for (Value* value : values) tiles.push_back(tile_of(value));
  return tiles;
}

v1::Future future_of(Value* value) { return Inside::make<v1::Future>(new_variable(value)); }

v1::Array array_of(language::Array parts) {
  Trace& trace = *Trace::current();
  trace.arrays.push_back(std::move(parts));
  return Inside::make<v1::Array>(trace.handle(trace.arrays.size() - 1));
}

}  // namespace hocket::api

// A variable of no current trace is copied and assigned as a bare handle. It is refused when an operation reads it.
namespace hocket::v1::detail {

Variable::Variable() : handle_(api::Trace::current() != nullptr ? api::new_variable(nullptr) : Handle{}) {}

Variable::Variable(const Variable& other) : handle_(other.handle_) {
  if (api::Trace* trace = api::Trace::owner_of(handle_))
    handle_ = api::new_variable(trace->variables.read(handle_.index));
}

Variable& Variable::operator=(const Variable& other) {
  if (api::Trace* trace = api::Trace::owner_of(handle_)) {
    trace->variables.write(handle_.index, trace->variables.read(trace->index_of(other.handle_)));
  } else {
    handle_ = Variable(other).handle_;
  }
  return *this;
}

Variable::~Variable() {
  if (api::Trace* trace = api::Trace::owner_of(handle_)) trace->variables.destroy(handle_.index);
}

}  // namespace hocket::v1::detail
