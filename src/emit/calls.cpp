#include "emit/calls.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "emit/tensor_memory.hpp"
#include "ir/inserter.hpp"
#include "ir/print_format.hpp"
#include "ir/rewrite.hpp"
#include "target/target.hpp"

namespace hocket {
namespace {

// Whether it is a cursor of two slots in a role that leaves all its stores to others, and so has registers to spare.
bool toggles(const Op& cursor) {
  const Op* role = cursor.parent->parent;
  const auto has = [&](Opcode opcode) { return contains(*role, [&](const Op& op) { return op.is(opcode); }); };
  return cursor.attributes.integer("slots") == 2 && role != nullptr && has(Opcode::Wgmma) && !has(Opcode::TmaStore) &&
         !has(Opcode::StoreGlobal);
}

// Whether the kernel has a use for a warp's number that ptxas knows to be uniform: roles branch on it, and products and
// copies take operands from it. Any other kernel would only wait for that number before its first load.
bool needs_uniform_warp(const Op& warp) {
  const Region* body = warp.parent;
  while (body->parent != nullptr) body = body->parent->parent;
  const auto needs_it = [](const Op& op) {
    return op.is(Opcode::Barriers) || op.is(Opcode::Wgmma) || op.is(Opcode::TmaStore);
  };
  return std::ranges::count_if(body->ops, [](const Op& op) { return op.is(Opcode::Role); }) > 1 ||
         std::ranges::any_of(body->ops, [&](const Op& op) { return contains(op, needs_it); });
}

class Call {
 public:
  Call(const Op& op, const Expressions& expressions) : op_(op), expressions_(expressions) {}

  [[nodiscard]] std::string text(const std::string& grid) const {
    const std::int64_t axis = number("axis");
    switch (op_.opcode) {
      case Opcode::BlockId:
        return axis == 0 ? in_clusters("blockIdx.x", '/')
                         : fmt::format("blockIdx.{} + {}.first[{}]", "xyz"[axis], grid, axis);
      case Opcode::NumBlocks: return fmt::format("{}.extent[{}]", grid, axis);
      case Opcode::ResidentId: return in_clusters("blockIdx.x", '/');
      case Opcode::ResidentCount: return in_clusters("gridDim.x", '/');
      case Opcode::ClusterRank: return in_clusters("blockIdx.x", '%');
      case Opcode::Warp:
        return needs_uniform_warp(op_) ? fmt::format("hk::warp({})", number("first")) : "hk::own_warp()";
      case Opcode::ToPointer: return fmt::format("reinterpret_cast<{}>({})", cpp_type(op_.result()->type), scalar(0));
      case Opcode::ToAddress: return fmt::format("reinterpret_cast<i64>({})", scalar(0));
      case Opcode::SetRegisters: return call(numbers({"count", "grow"}), {});
      case Opcode::Shuffle:
        return Expressions::made_of(op_.result()->type, 2, [&](const std::string& index) {
          return fmt::format("hk::shuffle_xor({}, {})", expressions_.element(op_.operands[0], index), number("xor"));
        });
      case Opcode::Renew: return call(std::to_string(op_.result()->type.size()), {each(0), grid + ".first[0]"});
      case Opcode::Any: return call(std::to_string(op_.operands[0]->type.size()), {each(0)});
      case Opcode::Print: return printing();
      case Opcode::Assert: return assertion();
      case Opcode::LoadGlobal:
      case Opcode::StoreGlobal: return op_.attributes.has("order") ? ordered_access() : weak_access();
      case Opcode::AtomicGlobal: return op_.attributes.has("width") ? sum_in_runs() : ordered_access();
      case Opcode::LoadShared: return tile(call(numbers({"count", "width"}) + result_dtype(), {scalar(0), each(1)}));
      case Opcode::StoreShared:
        return call(numbers({"count", "width"}) + (op_.attributes.has("packs") ? ", true" : ""),
                    {scalar(0), each(1), each(2)});
      case Opcode::StoreAsync:
        return call(numbers({"count", "width"}), {scalar(0), each(1), each(2), scalar(3), scalar(4)});
      case Opcode::LoadMatrices:
        return tile(call(numbers({"count", "matrices", "transpose"}) + result_dtype(), {scalar(0), each(1)}));
      case Opcode::StoreMatrices:
        return call(numbers({"count", "matrices", "transpose"}), {scalar(0), each(1), each(2)});
      case Opcode::CopyAsync:
        return call(numbers({"count", "bytes", "checked", "unroll"}),
                    {scalar(0), each(1), scalar(2), each(3), each(4)});
      case Opcode::Buffer:
      case Opcode::Barriers: return fmt::format("hk::shared({})", number("offset"));
      case Opcode::Cursor: return toggles(op_) ? "hk::Toggle()" : fmt::format("hk::Cursor<{}>()", number("slots"));
      case Opcode::Advance: return scalar(0) + ".advance()";
      case Opcode::Slot: return slot();
      case Opcode::InitBarriers:
        return call(fmt::format("{}, {}", ring().integer("slots"), ring().integer("arrivals")), scalars());
      case Opcode::AwaitBarrier:
        return call("", {slot(), scalar(1) + (op_.attributes.has("previous_lap") ? ".lap() ^ 1" : ".lap()")});
      case Opcode::Arrive:
        return op_.attributes.has("bytes") ? call("", {scalar(0), numbers({"bytes"})}) : call("", scalars());
      case Opcode::Sync: return call(numbers({"barrier", "warps"}), {});
      case Opcode::Signal:
      case Opcode::AwaitSignal: return call(numbers({"warps"}), scalars());
      case Opcode::TmaLoad: return call(fmt::format("{}, {}", group(), flags_and_unroll()), map_and_scalars());
      case Opcode::TmaStore: return call(flags_and_unroll(), map_and_scalars());
      case Opcode::Multicast: return call(numbers({"blocks"}) + ", " + flags_and_unroll(), map_and_scalars());
      case Opcode::Fence:
        return fmt::format("hk::fence_{}({})", op_.attributes.text("of"), fmt::join(map_and_scalars(), ", "));
      case Opcode::TmaWait: return call(numbers({"pending", "read"}), {});
      case Opcode::MmaWait: return call(numbers({"pending"}), {});
      case Opcode::AllocateTensor:
      case Opcode::FreeTensor: return call(fmt::format("{}, {}", number("columns"), group()), scalars());
      case Opcode::TensorBuffer: return fmt::format("u32({} + {})", scalar(0), number("offset"));
      case Opcode::LoadTensor: return tile(call(move_of() + result_dtype(), {scalar(0), each(1)}));
      case Opcode::StoreTensor: return call(move_of(), {scalar(0), each(1), each(2)});
      case Opcode::TensorWait: return call(numbers({"stores"}), {});
      case Opcode::TensorFence: return call(numbers({"after"}), {});
      case Opcode::TensorMma: return tensor_products(op_, expressions_);
      case Opcode::TensorCopy: return tensor_copies(op_, expressions_);
      case Opcode::TensorCommit: return call(fmt::format("{}, {}", number("blocks"), group()), scalars());
      default:
        return op_.has(kElementwise) || op_.is(Opcode::Take) ? expressions_.definition(op_) : call("", scalars());
    }
  }

 private:
  [[nodiscard]] std::int64_t number(std::string_view name) const { return op_.attributes.integer(name); }
  [[nodiscard]] std::string scalar(int i) const { return expressions_.element(op_.operands[i]); }
  [[nodiscard]] std::string each(int i) const { return expressions_.each(op_.operands[i]); }
  [[nodiscard]] std::string result_dtype() const { return fmt::format(", {}", short_name(op_.result()->dtype())); }
  [[nodiscard]] const Attributes& ring() const { return op_.operands[0]->op->attributes; }
  [[nodiscard]] std::int64_t group() const { return op_.attributes.integer("group", 1); }
  [[nodiscard]] std::string move_of() const { return fmt::format("{}, {}", tensor_move_name(op_), number("count")); }

  [[nodiscard]] std::string numbers(std::initializer_list<std::string_view> names) const {
    Ints values;
    for (const std::string_view name : names) values.push_back(number(name));
    return fmt::format("{}", fmt::join(values, ", "));
  }

  [[nodiscard]] std::vector<std::string> scalars() const {
    std::vector<std::string> texts;
    for (const Value* operand : op_.operands) texts.push_back(expressions_.element(operand));
    return texts;
  }

  // Of a list's tensor maps, the last operand picks one.
  [[nodiscard]] std::vector<std::string> map_and_scalars() const {
    std::vector<std::string> texts = scalars();
    if (texts.empty() || !op_.operands[0]->op->attributes.has("list")) return texts;
    texts.front() += fmt::format("[{}]", texts.back());
    texts.pop_back();
    return texts;
  }

  // The function that has the op's name.
  [[nodiscard]] std::string call(const std::string& parameters, const std::vector<std::string>& arguments) const {
    return fmt::format("hk::{}{}({})", op_.name(), parameters.empty() ? "" : "<" + parameters + ">",
                       fmt::join(arguments, ", "));
  }

  // The prelude gives a Tile even where the IR has a scalar.
  [[nodiscard]] std::string tile(const std::string& text) const {
    return op_.result()->type.rank() == 0 ? text + "[0]" : text;
  }

  [[nodiscard]] std::string in_clusters(const char* blocks, char sign) const {
    return op_.attributes.has("cluster") ? fmt::format("{} {} {}", blocks, sign, number("cluster")) : blocks;
  }

  [[nodiscard]] std::string slot() const {
    if (op_.operands.size() == 1) return scalar(0);
    const std::int64_t pitch = ring().integer("slot_bytes", ring().integer("columns", kBarrierBytes));
    return fmt::format("{} + {}.slot() * {}", scalar(0), scalar(1), pitch);
  }

  // The IR's formats have no length modifiers, and C's need them.
  [[nodiscard]] std::string printing() const {
    std::string format;
    auto operand = op_.operands.begin();
    for (const FormatPiece& piece : split_format(op_.attributes.text("format")).value_or(std::vector<FormatPiece>{})) {
      for (const char c : piece.text) format.append(c == '%' ? 2 : 1, c);
      if (piece.conversion == 0) continue;
      const DType dtype = (*operand++)->dtype();
      format += "%" + piece.options + (is_integer(dtype) && bit_width(dtype) == 64 ? "ll" : "") + piece.conversion;
    }
    return fmt::format("printf({}{}{})", string_literal(format), op_.operands.empty() ? "" : ", ",
                       fmt::join(scalars(), ", "));
  }

  [[nodiscard]] std::string assertion() const {
    return fmt::format("hk::check<{}>({}, {}, {}, {})", op_.operands[0]->type.size(), each(0),
                       string_literal(op_.attributes.text("message")), string_literal(op_.location.file),
                       op_.location.line);
  }

  [[nodiscard]] std::string flags_and_unroll() const {
    std::vector<std::string> flags;
    if (op_.attributes.has("checked")) flags.emplace_back("hk::kChecked");
    if (op_.attributes.has("read_only")) flags.emplace_back("hk::kReadOnly");
    if (op_.is(Opcode::LoadGlobal) && splat_constant(op_.operands[2]) == nullptr) flags.emplace_back("hk::kMasked");
    if (op_.attributes.has("add")) flags.emplace_back("hk::kAdd");
    if (const std::string_view eviction = op_.attributes.text("eviction"); !eviction.empty())
      flags.emplace_back(eviction.ends_with("first") ? "hk::kEvictFirst" : "hk::kEvictLast");
    if (op_.attributes.text("eviction").starts_with("l1_")) flags.emplace_back("hk::kInL1");
    const std::string text = flags.empty() ? "0" : fmt::format("{}", fmt::join(flags, " | "));
    return op_.attributes.has("unroll") ? fmt::format("{}, {}", text, number("unroll")) : text;
  }

  [[nodiscard]] std::string weak_access() const {
    const std::string text =
        call(numbers({"count", "width"}) + ", " + flags_and_unroll(), {scalar(0), each(1), each(2), each(3)});
    return op_.is(Opcode::LoadGlobal) ? tile(text) : text;
  }

  // The prelude's name for an order or a scope.
  [[nodiscard]] std::string constant(std::string_view attribute) const {
    const std::string_view word = op_.attributes.text(attribute);
    return word == "acq_rel" ? "hk::kAcqRel" : fmt::format("hk::k{:c}{}", word[0] - 'a' + 'A', word.substr(1));
  }

  [[nodiscard]] std::string sum_in_runs() const {
    return fmt::format("hk::add_global<{}, {}, {}>({}, {}, {}, {})", constant("scope"), numbers({"count", "width"}),
                       flags_and_unroll(), scalar(0), each(1), each(2), each(3));
  }

  [[nodiscard]] std::string ordered_access() const {
    const std::vector<std::string> at = scalars();
    const std::string how = fmt::format("<{}, {}>({} + ({})", constant("order"), constant("scope"), at[0], at[1]);
    if (op_.is(Opcode::StoreGlobal))
      return fmt::format("HK_FOR(i, {}) if ({}) hk::store_ordered{}, {})", number("count"), at[2], how, at[3]);
    const std::string access = op_.is(Opcode::LoadGlobal)
                                   ? fmt::format("hk::load_ordered{})", how)
                                   : fmt::format("hk::atomic_{}{}, {})", op_.attributes.text("op"), how,
                                                 fmt::join(at.begin() + 3, at.end(), ", "));
    return tile(fmt::format("hk::tile<{}>(EACH({} ? {} : {}))", number("count"), at[2], access, at[3]));
  }

  const Op& op_;
  const Expressions& expressions_;
};

}  // namespace

std::string call_for(const Op& op, const Expressions& expressions, const std::string& grid) {
  return Call(op, expressions).text(grid);
}

}  // namespace hocket
