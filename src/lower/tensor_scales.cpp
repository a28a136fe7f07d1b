#include "lower/tensor_scales.hpp"

#include "ir/axes.hpp"
#include "target/tensor_memory.hpp"

namespace hocket {
namespace {

constexpr int kFirstScales = 3;                             // among the operands of an mma_scaled
constexpr std::int64_t kCopiedRow = 16;                     // bytes, for each of a quarter's lanes
constexpr std::int64_t kCopiedBytes = kLanes * kCopiedRow;  // by one instruction

}  // namespace

int axis_of_blocks(const KernelContext& kernel, const Value* tile) {
  if (!kernel.target.has_tensor_memory()) return -1;
  for (const auto& [op, operand] : kernel.uses.of(tile)) {
    if (op->is(Opcode::MmaScaled) && operand >= kFirstScales) return 1 - (operand - kFirstScales);
    const std::optional<Ints> renamed = renamed_axes(*op);
    if (const int axis = renamed ? axis_of_blocks(kernel, op->result()) : -1; axis >= 0)
      return static_cast<int>(std::ranges::find(*renamed, axis) - renamed->begin());
  }
  return -1;
}

bool suits_copy(int side, const SharedLayout& shared) { return shared.folded == side && shared.inner == 1 - side; }

SharedScales place_scales(RoleContext& role, const Op& product) {
  const auto place = [&](int side) -> SharedTile {
    const Value* scales = product.operands[kFirstScales + side];
    if (const SharedTile* tile = role.borrowed(scales); tile != nullptr && suits_copy(side, tile->layout)) return *tile;
    const SharedLayout shared = SharedLayout::scales(scales->type, 1 - side);
    const Layout layout = role.layouts.of(scales);
    Value* registers = role.get(scales, layout);
    const SharedTile tile{role.thread.slot({role.kernel.declare_buffer("scales", 1, shared.bytes, 128)}),
                          role.thread.i32(0), shared};
    role.write(tile, registers, layout);
    role.thread.fence("shared");
    return tile;
  };
  return {place(0), place(1)};
}

std::array<TensorTile, 2> copy_scales(Thread& thread, const SharedScales& scales, TensorTile to) {
  std::array<TensorTile, 2> copied{};
  for (const int side : {0, 1}) {
    copied[side] = to;
    const std::int64_t first = constant_integer(scales[side].offset).value();
    const std::int64_t end = first + scales[side].layout.bytes;
    Ints to_at, from_at;
    for (std::int64_t from = first; from < end; from += kCopiedBytes, to.column += kCopiedRow / kCellBytes) {
      to_at.push_back(to.column);
      from_at.push_back(from);
    }
    thread.op(Opcode::TensorCopy, {to.slot, scales[side].slot}, {},
              {{"shape", std::string("32x128b")},
               {"to_at", to_at},
               {"from_at", from_at},
               {"form", Ints{kCopiedRow, 0, 8 * kCopiedRow, 0, first, end}}});
  }
  return copied;
}

ScaleRing::ScaleRing(RoleContext& role, const Op& product)
    : thread_(role.thread),
      cells_(role.kernel.declare_columns("scales", kSlots, columns_of_scales(product))),
      empty_(role.kernel.declare_barriers("scales_empty", kSlots, 1)),
      cursor_(thread_.cursor(cells_, "scales_at")) {}

TensorTile ScaleRing::acquire() {
  thread_.op(Opcode::AwaitBarrier, {empty_, cursor_}, {}, {{"previous_lap", 1}});
  return {thread_.slot({cells_, cursor_}), 0};
}

void ScaleRing::release() {
  thread_.op(Opcode::TensorCommit, {thread_.slot({empty_, cursor_})});
  thread_.op(Opcode::Advance, {cursor_});
}

}  // namespace hocket
