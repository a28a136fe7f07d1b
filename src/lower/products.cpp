#include "lower/products.hpp"

#include <fmt/format.h>

#include <array>

#include "analysis/dependence.hpp"
#include "ir/access.hpp"
#include "ir/axes.hpp"
#include "ir/nibbles.hpp"
#include "layout/fragments.hpp"
#include "lower/descriptors.hpp"
#include "lower/scalar_products.hpp"
#include "lower/signed_scales.hpp"
#include "target/tensor_memory.hpp"

namespace hocket {
namespace {

constexpr std::int64_t kLargestAlternatingStage = 16 << 10;

Value* pin(Thread& thread, Value* registers) {
  Value* pinned = thread.value(Opcode::Pin, {registers}, registers->type);
  pinned->name = registers->name;
  return pinned;
}

void build_wall_after(RoleContext& role, const Value* tile) {
  role.set(tile, pin(role.thread, role.get_all(tile, role.layouts.of(tile))));
  role.thread.op(Opcode::Wall);
}

bool is_computed_from_product(const Op& op) {
  return std::ranges::any_of(backward_slice(op.operands).ops,
                             [](const Op* source) { return source->is(Opcode::MmaAsync); });
}

// Where the instructions of one machine op find their operands.
struct Instructions {
  Ints a_at, b_at, acc_at;

  [[nodiscard]] Attributes attributes(const Op& product) const {
    return {{"types", operand_types(product)}, {"a_at", a_at}, {"b_at", b_at}, {"acc_at", acc_at}};
  }
};

class Product {
 public:
  using Operands = std::array<std::optional<SharedTile>, 2>;

  Product(RoleContext& role, const Op& op)
      : role_(role),
        thread_(role.thread),
        op_(op),
        shape_(op),
        plan_(role.layouts.plan(op)),
        layout_(role.layouts.of(op.result())),
        rows_(layout_.rank() - 2),
        columns_(layout_.rank() - 1),
        step_(kProductStepBytes / byte_width(shape_.dtype)) {}

  Value* lower() {
    if (shape_.dtype != DType::F32)
      explain_unit(op_, plan_, role_.kernel.remarks);  // split-float32 has explained those

    const Value* start = op_.operands[2];
    const bool chains = plan_.unit->is_asynchronous() && role_.layouts.of(start) == layout_;
    const bool has_groups = role_.kernel.target.best_unit().completion == Completion::CommitGroup;
    if (start->type.kind == Kind::Future && !chains && has_groups) {
      role_.set(start, await_products(thread_, 0, role_.get_all(start, role_.layouts.of(start))));
    }
    Value* acc = role_.get_all(start, layout_);
    if (plan_.unit == &kWgmma) return on_warp_groups(acc);
    return plan_.unit->is_tensor_core() ? on_warps(acc) : multiply_by_scalars(role_, op_, acc);
  }

  bool place_in_shared_memory(bool with_left, Operands& shared) {
    Forms forms;
    for (int side = with_left ? 0 : 1; side < 2; ++side) {
      if (is_read_in_place(side)) {
        shared[side] = *role_.borrowed(op_.operands[side]);
      } else {
        forms[side] = staged_form(side);
      }
    }
    return stage(forms, shared, true);
  }

  [[nodiscard]] bool is_read_in_place(int side) const {
    const SharedTile* tile = role_.borrowed(op_.operands[side]);
    return tile != nullptr && suits_descriptor(side, tile->layout);
  }

 private:
  using Forms = std::array<std::optional<SharedLayout>, 2>;

  [[nodiscard]] int k_axis(int side) const { return side == 0 ? columns_ : rows_; }
  [[nodiscard]] const Type& type(int side) const { return op_.operands[side]->type; }

  // The coordinates, in an operand, of step `k` for the result at `at`.
  [[nodiscard]] Ints in_operand(int side, Ints at, std::int64_t k) const {
    at[k_axis(side)] = k;
    return at;
  }

  // The first element of each instruction's result, less what the thread contributes.
  [[nodiscard]] std::vector<Ints> results_of(std::int64_t columns) const {
    std::vector<Ints> origins;
    for (std::int64_t i = 0; i < layout_.registers(); i += columns / 2)
      origins.push_back(layout_.coordinates(Owner::Register, i));
    return origins;
  }

  // Whether the product is in a loop, and is waited for before the step ends, but not at once.
  [[nodiscard]] bool is_awaited_in_its_step() const {
    const Op* wait = op_.is(Opcode::MmaAsync) ? role_.kernel.uses.only_user(op_.result()) : nullptr;
    return wait != nullptr && wait->is(Opcode::Wait) && wait->parent == op_.parent &&
           Loop::matches(*op_.parent->parent) &&
           std::any_of(std::next(op_.position), wait->position, [](const Op& op) { return op.is(Opcode::MmaAsync); });
  }

  [[nodiscard]] bool is_still_staged(const Value* right) const {
    const auto found = role_.staged.find(right);
    return found != role_.staged.end() && found->second.slot->scope() == &thread_.region() &&
           suits_descriptor(1, found->second.layout);
  }

  // Writes the operands that have a form to scratch memory. Returns whether there were any.
  bool stage(const Forms& forms, Operands& operands, bool for_wgmma) {
    if (!forms[0] && !forms[1]) return false;
    if (!forms[0] && for_wgmma && is_still_staged(op_.operands[1])) {
      operands[1] = role_.staged.at(op_.operands[1]);
      return true;
    }
    std::array<Value*, 2> registers{};
    std::array<Layout, 2> layouts;
    std::array<std::int64_t, 3> offsets{};
    for (int side = 0; side < 2; ++side) {
      const auto& form = forms[side];
      if (form) {
        layouts[side] = layout_to_write(*form, role_.layouts.of(op_.operands[side]), thread_.warps());
        registers[side] = role_.get(op_.operands[side], layouts[side]);
      }
      offsets[side + 1] = offsets[side] + (form ? (form->bytes + 1023) / 1024 * 1024 : 0);
    }
    stays_in_flight_ = plan_.unit->completion == Completion::CommitGroup && offsets[2] <= kLargestAlternatingStage &&
                       is_awaited_in_its_step();
    Value* slot = stays_in_flight_ ? role_.alternating_scratch(offsets[2], op_) : role_.scratch(offsets[2], 1024);
    for (int side = 0; side < 2; ++side) {
      const auto& form = forms[side];
      if (!form) continue;
      const SharedTile& tile = operands[side].emplace(SharedTile{slot, thread_.i32(offsets[side]), *form});
      role_.write(tile, registers[side], layouts[side]);
    }
    if (for_wgmma && forms[1] && !stays_in_flight_) role_.staged.emplace(op_.operands[1], operands[1].value());
    if (for_wgmma) thread_.fence("shared");
    thread_.sync();
    return true;
  }

  // Tensor cores transpose only 16-bit operands. Those keep the direction in which their threads hold runs.
  [[nodiscard]] SharedLayout staged_form(int side) const {
    if (plan_.unit->sum == Storage::Tensor && is_read_padded(op_, side))
      return SharedLayout::padded(type(side), k_axis(side));
    const int across = k_axis(1 - side);
    const Layout layout = role_.layouts.of(op_.operands[side]);
    const SharedLayout transposed = SharedLayout::panels(type(side), across);
    const bool keeps =
        layout.thread_run(across) > layout.thread_run(k_axis(side)) && suits_descriptor(side, transposed);
    return keeps ? transposed : SharedLayout::panels(type(side), k_axis(side));
  }

  [[nodiscard]] bool suits_descriptor(int side, const SharedLayout& shared) const {
    return hocket::suits_descriptor(op_, plan_, side, shared);
  }

  // Where this warp group's part of an operand starts.
  Values group_origin(int side) {
    Layout groups = layout_.collapsed(k_axis(side));
    for (std::vector<Digit>& digits : groups.axes) {
      for (Digit& digit : digits) {
        if (digit.owner != Owner::Warp || digit.stride < kWarpsPerGroup) digit.owner = Owner::Nobody;
      }
    }
    Values origin;
    for (int axis = 0; axis < groups.rank(); ++axis) origin.push_back(thread_.own_coordinate(groups, axis));
    return origin;
  }

  Value* group_shift(int side, const SharedTile& tile) { return unswizzled_offset(thread_, tile, group_origin(side)); }

  Value* on_warp_groups(Value* acc) {
    const Layout left = left_layout(shape_, plan_, shape_.k / step_);
    Operands shared;
    const bool is_held = !is_read_in_place(0) && role_.is_at_hand(op_.operands[0], left);
    Value* a = is_held ? role_.get_all(op_.operands[0], left) : nullptr;
    const bool staged = place_in_shared_memory(!is_held, shared);
    const SharedTile& b = shared[1].value();

    Instructions list;
    const std::vector<Ints> results = results_of(plan_.instruction_n);
    for (std::int64_t k = 0; k < shape_.k; k += step_) {
      for (const Ints& at : results) {
        const Ints in_a = in_operand(0, at, k);
        list.a_at.push_back(shared[0] ? shared[0]->layout.offset(in_a) : left.holder(Owner::Register, in_a));
        list.b_at.push_back(b.layout.offset(in_operand(1, at, k)));
        list.acc_at.push_back(layout_.holder(Owner::Register, at));
      }
    }
    Attributes attributes = list.attributes(op_);
    attributes.set("n", plan_.instruction_n);
    attributes.set("b_form", descriptor_form(1, b));
    if (shared[0]) attributes.set("a_form", descriptor_form(0, *shared[0]));
    const bool overwrites = is_zero(op_.operands[2]);
    if (overwrites) attributes.set("overwrite", std::ssize(results));

    Values operands{overwrites ? acc : pin(thread_, acc), shared[0] ? shared[0]->slot : pin(thread_, a),
                    shared[0] ? group_shift(0, *shared[0]) : thread_.i32(0), b.slot, group_shift(1, b)};
    if (const Value* rows = limit_of(op_)) {
      Value* first_row = thread_.cast(group_origin(0)[rows_], DType::I64);
      operands.push_back(thread_.apply(Opcode::Lt, {first_row, role_.get(rows)}));
    }
    thread_.op(Opcode::MmaFence);
    acc = thread_.value(Opcode::Wgmma, operands, acc->type, attributes);
    thread_.op(Opcode::MmaCommit);
    // The scheduler carries a future into the next step if its operands lie in slots, but this one had to be read out.
    const Op* wait = role_.kernel.uses.only_user(op_.result());
    const bool is_read_out = !shared[0] && role_.borrowed(op_.operands[0]) != nullptr;
    if (is_read_out && (wait == nullptr || !wait->is(Opcode::Wait))) return await_products(thread_, 0, acc);
    // Ordinary scratch memory is free for reuse as soon as this returns.
    return (staged && !stays_in_flight_) || op_.is(Opcode::Mma) ? await_products(thread_, 0, acc) : acc;
  }

  // A step of K at a time, so that few fragments are live at once.
  Value* on_warps(Value* acc) {
    const auto fragment = [&](int side, std::int64_t steps) { return fragment_layout(op_, side, plan_, steps); };
    const std::array<Layout, 2> whole{fragment(0, shape_.k / step_), fragment(1, shape_.k / step_)};
    const std::array<Layout, 2> slice{fragment(0, 1), fragment(1, 1)};
    Operands shared;
    Forms forms;
    std::array<Value*, 2> held{};
    Values scales;  // which may pass through scratch memory, and so go before any operand lies there
    for (int side = 0; side < 2 && op_.is(Opcode::MmaScaled); ++side)
      scales.push_back(role_.get_all(op_.operands[3 + side], scale_layout(side)));
    for (int side = 0; side < 2; ++side) {
      if (const SharedTile* tile = role_.borrowed(op_.operands[side])) {
        shared[side] = *tile;
      } else if (role_.is_at_hand(op_.operands[side], whole[side])) {
        held[side] = role_.get(op_.operands[side], whole[side]);
      } else {
        forms[side] = staged_form(side);
      }
    }
    stage(forms, shared, false);

    Instructions list;
    for (const Ints& at : results_of(8)) {
      list.a_at.push_back(slice[0].holder(Owner::Register, in_operand(0, at, 0)));
      list.b_at.push_back(slice[1].holder(Owner::Register, in_operand(1, at, 0)));
      list.acc_at.push_back(layout_.holder(Owner::Register, at));
    }
    const auto multiply_with = [&](Value* acc, const Values& scales) {
      for (std::int64_t k = 0; k < shape_.k; k += step_) {
        Values operands{acc};
        for (int side = 0; side < 2; ++side) {
          const Ints origin = in_operand(side, Ints(layout_.rank()), is_packed_alone(op_, side) ? k / 2 : k);
          const auto& tile = shared[side];
          Value* part = tile ? read_shared(thread_, *tile, slice[side], origin)
                             : thread_.pick(held[side], whole[side], slice[side], origin);
          operands.push_back(thread_.spread(part, slice[side].registers()));
        }
        Attributes attributes = list.attributes(op_);
        for (int side = 0; side < std::ssize(scales); ++side) {
          operands.push_back(scales[side]);
          attributes.set(side == 0 ? "a_scale_at" : "b_scale_at", scales_at(side, k * scale_blocks() / shape_.k));
        }
        acc = thread_.value(Opcode::MmaSync, operands, acc->type, attributes);
        // Or ptxas spills, to widen the next step's operands early.
        if (op_.attributes.has("retry") && forms[1]) thread_.op(Opcode::Wall);
      }
      return acc;
    };
    return with_signs_of_scales(thread_, acc, scales, multiply_with);
  }

  [[nodiscard]] std::int64_t scale_blocks() const { return op_.operands[3]->shape().back(); }

  [[nodiscard]] Layout scale_layout(int side) const {
    return (side == 0 ? left_scale_layout : right_scale_layout)(shape_, plan_, scale_blocks());
  }

  [[nodiscard]] Ints scales_at(int side, std::int64_t block) const {
    const Layout layout = scale_layout(side);
    Ints places;
    for (const Ints& at : results_of(8)) places.push_back(layout.holder(Owner::Register, in_operand(side, at, block)));
    return places;
  }

  RoleContext& role_;
  Thread& thread_;
  const Op& op_;
  ProductShape shape_;
  ProductPlan plan_;
  Layout layout_;
  int rows_;
  int columns_;
  std::int64_t step_;
  bool stays_in_flight_ = false;
};

}  // namespace

Value* multiply(RoleContext& role, const Op& product) {
  Value* result = Product(role, product).lower();
  role.forget_reads();
  return result;
}

bool place_in_shared_memory(RoleContext& role, const Op& product, bool with_left,
                            std::array<std::optional<SharedTile>, 2>& operands) {
  return Product(role, product).place_in_shared_memory(with_left, operands);
}

std::int64_t widest_panel(const KernelContext& kernel, const Value* tile, int inner, int warps) {
  std::int64_t widest = kWidestPanel;
  for (const auto& [op, operand] : kernel.uses.of(tile)) {
    if (const std::optional<Ints> renamed = renamed_axes(*op)) {
      widest = std::min(widest, widest_panel(kernel, op->result(), static_cast<int>((*renamed)[inner]), warps));
    } else if (is_product(*op) && operand == 1 && inner == tile->type.rank() - 1 && byte_width(tile->dtype()) == 2) {
      const ProductPlan plan =
          plan_product(kernel.target, ProductShape(*op), kernel.target.has_tensor_memory() ? kNoWarps : warps);
      if (plan.unit->right == Storage::Shared) widest = std::min(widest, power_of_two_in(2 * plan.instruction_n));
    }
  }
  return widest;
}

Value* await_products(Thread& thread, std::int64_t pending, Value* registers) {
  thread.op(Opcode::MmaWait, {}, {}, {{"pending", pending}});
  return registers != nullptr ? pin(thread, registers) : nullptr;
}

void keep_behind_arithmetic(RoleContext& role, const Op& wait) {
  for (auto op = std::make_reverse_iterator(wait.position); op != wait.parent->ops.rend(); ++op) {
    if (op->is(Opcode::Wait) || op->is(Opcode::MmaAsync) || Loop::matches(*op)) return;
    const Value* tile = op->has(kElementwise) ? op->result() : nullptr;
    if (tile == nullptr || tile->dtype() != DType::F32 || role.layouts.is_recomputable(tile)) continue;
    const Layout layout = role.layouts.of(tile);
    if (layout.registers() == 1 || !is_computed_from_product(*op)) continue;
    return build_wall_after(role, tile);
  }
}

void keep_before_products(RoleContext& role, const Op& op) {
  const auto is_product = [](const Op& other) { return other.is(Opcode::MmaAsync); };
  const auto is_awaited = [](const Value* x) {
    return x->made_by(Opcode::Wait) != nullptr && x->op->operands[0]->made_by(Opcode::MmaAsync) != nullptr;
  };
  const Op* user = role.kernel.uses.only_user(op.result());
  if (user == nullptr || std::ranges::none_of(op.operands, is_awaited)) return;
  const bool is_added_to = op.is(Opcode::Fma) && user->is(Opcode::Fma) && user->operands[2] == op.result();
  if (!user->is(Opcode::Yield) && !is_added_to) return;
  if (std::any_of(op.position, op.parent->ops.end(), is_product)) build_wall_after(role, op.result());
}

}  // namespace hocket
