// The members of RoleContext that pass data between threads through shared memory.
#include <algorithm>

#include "analysis/dependence.hpp"
#include "ir/access.hpp"
#include "lower/context.hpp"
#include "lower/lane_swaps.hpp"

namespace hocket {
namespace {

// A small exchange gets space of its own while this lasts, and so need not wait for the readers of the last one.
constexpr std::int64_t kPrivateScratchBytes = 2048;

// A conversion goes in rounds to stay within this, and so leaves room for rings and for other blocks.
constexpr std::int64_t kConversionBytes = 16 << 10;

// Halves the tile until it is small enough, where possible along an axis that no thread then has to sit out.
Shape part_for_rounds(DType dtype, const Layout& from, const Layout& to) {
  Shape part = from.shape();
  while (product(part) * byte_width(dtype) > kConversionBytes) {
    Shape best;
    std::int64_t fewest = 0;
    for (int axis = 0; axis < from.rank(); ++axis) {
      for (std::int64_t divisor = 2; divisor <= std::min<std::int64_t>(part[axis], 31); ++divisor) {
        Shape smaller = part;
        smaller[axis] /= divisor;
        const auto writers = part[axis] % divisor == 0 ? from.split(smaller) : std::nullopt;
        const auto readers = writers ? to.split(smaller) : std::nullopt;
        if (!writers || !readers) continue;
        const std::int64_t work = divisor * (writers->within.registers() + readers->within.registers());
        if (best.empty() || work < fewest) std::tie(best, fewest) = std::pair(smaller, work);
        break;
      }
    }
    if (best.empty()) break;
    part = best;
  }
  return part;
}

// Whether this thread holds anything of the part at `origin`.
Value* takes_part(Thread& thread, const Layout& origins, const Ints& origin) {
  Value* holds = thread.boolean(true);
  for (const PlacedDigit& digit : origins.digits()) {
    if (digit.owner != Owner::Lane && digit.owner != Owner::Warp) continue;
    holds = thread.both(
        holds, thread.apply(Opcode::Eq, thread.digit_of(digit), origin[digit.axis] / digit.weight % digit.size));
  }
  return holds;
}

}  // namespace

Value* RoleContext::scratch(std::int64_t bytes, std::int64_t alignment) {
  staged.clear();
  // Of two exchanges in one step, the sync of each keeps the other's writers behind its last readers.
  const auto [first, is_first] = first_exchanges_.try_emplace(&thread.region());
  if (Op* sync = std::exchange(first->second, nullptr)) sync->erase();
  if (private_scratch_bytes_ + bytes <= kPrivateScratchBytes) {
    private_scratch_bytes_ += bytes;
    if (is_first && is_in_loop(thread.region())) first->second = &thread.sync();
    return thread.slot({kernel.declare_buffer("exchange", 1, bytes, alignment)});
  }
  if (common_scratch_ != nullptr || is_in_loop(thread.region())) thread.sync();
  if (common_scratch_ == nullptr) common_scratch_ = kernel.declare_buffer("scratch", 1, bytes, alignment);
  Attributes& size = common_scratch_->op->attributes;
  if (bytes >= size.integer("slot_bytes")) common_scratch_->op->location = thread.location;
  size.set("slot_bytes", std::max(size.integer("slot_bytes"), bytes));
  size.set("alignment", std::max(size.integer("alignment"), alignment));
  return thread.slot({common_scratch_});
}

Value* RoleContext::alternating_scratch(std::int64_t bytes, const Op& product) {
  if (alternating_ == nullptr) {
    alternating_ = kernel.declare_buffer("operands", 2, bytes, 1024);
    Inserter start = Inserter::after(*thread.lane()->op);
    alternating_cursor_ = start.value(Opcode::Cursor, {}, Type::of(Kind::Cursor), {{"slots", 2}});
    alternating_cursor_->name = "operands_at";
  }
  Attributes& size = alternating_->op->attributes;
  size.set("slot_bytes", std::max(size.integer("slot_bytes"), bytes));
  if (std::exchange(reads_alternating_, &product) != nullptr) thread.op(Opcode::MmaWait, {}, {}, {{"pending", 0}});
  Value* slot = thread.slot({alternating_, alternating_cursor_});
  thread.op(Opcode::Advance, {alternating_cursor_});
  return slot;
}

void RoleContext::note_wait(const Op& wait) {
  if (wait.operands[0]->op == reads_alternating_) reads_alternating_ = nullptr;
}

void RoleContext::write(const SharedTile& tile, Value* registers, const Layout& layout) {
  write_shared(thread, tile, registers, layout, thread.is_first(layout), kernel.target.features.stmatrix);
}

void RoleContext::write_part(const SharedTile& part, Value* registers, const Layout& layout, const Ints& origin) {
  const auto [within, origins] = layout.split(part.layout.tile.shape).value_or(Layout::Parts{});
  write_shared(thread, part, thread.pick(registers, layout, within, origin), within,
               thread.both(thread.is_first(layout), takes_part(thread, origins, origin)),
               kernel.target.features.stmatrix);
}

Value* RoleContext::convert(Value* registers, const Layout& from, const Layout& to) {
  if (from.same_threads(to)) return thread.pick(registers, from, to);
  if (Value* swapped = swap_between_lanes(thread, registers, from, to)) return swapped;
  return pass_through_shared(registers, from, to);
}

Value* RoleContext::pass_through_shared(Value* registers, const Layout& from, const Layout& to) {
  const DType dtype = registers->dtype();
  if (from.shape() == to.shape()) return convert_in_rounds(registers, from, to, part_for_rounds(dtype, from, to));

  const auto row_major = [&](const Layout& layout) {
    return SharedLayout::dense(Type::tile(dtype, layout.shape()), layout.rank() - 1);
  };
  Value* slot = scratch(row_major(from).bytes);
  write({slot, thread.i32(0), row_major(from)}, registers, from);
  thread.sync();
  return read_shared(thread, {slot, thread.i32(0), row_major(to)}, to);
}

Value* RoleContext::convert_in_rounds(Value* registers, const Layout& from, const Layout& to, const Shape& part) {
  const Layout::Parts writers = from.split(part).value_or(Layout::Parts{});
  const Layout::Parts readers = to.split(part).value_or(Layout::Parts{});
  const SharedLayout shared =
      layout_between(registers->dtype(), writers.within, readers.within, kernel.target.features.stmatrix);
  const std::int64_t count = readers.within.registers();

  Values parts(readers.origins.registers());
  for (const Ints& origin : part_origins(from.shape(), part)) {
    const SharedTile tile{scratch(shared.bytes), thread.i32(0), shared};
    write_part(tile, registers, from, origin);
    thread.sync();
    Value* read = read_shared(thread, tile, readers.within);
    Value*& kept = parts[readers.origins.holder(Owner::Register, origin)];
    if (kept != nullptr) read = thread.apply(Opcode::Select, {takes_part(thread, readers.origins, origin), read, kept});
    kept = thread.spread(read, count);
  }
  return thread.take(thread.join(parts), to.registers(), [&](std::int64_t i) {
    const Ints at = to.coordinates(Owner::Register, i);
    return (readers.origins.holder(Owner::Register, at) * count) + readers.within.holder(Owner::Register, at);
  });
}

}  // namespace hocket
