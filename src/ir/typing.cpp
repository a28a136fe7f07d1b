#include "ir/typing.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "ir/access.hpp"
#include "ir/nibbles.hpp"
#include "ir/print_format.hpp"
#include "ir/spelling.hpp"

namespace hocket {
namespace {

bool is_arithmetic_float(DType dtype) { return is_float(dtype) && !is_restricted(dtype); }
bool is_tile(const Type& type) { return type.kind == Kind::Tile; }

// Whether an elementwise op computes on this dtype.
bool computes_on(Opcode opcode, DType dtype) {
  using enum Opcode;
  switch (opcode) {
    case Select:
    case Cast:
    case Copy:
    case Bitcast: return true;
    case Min:
    case Max:
    case Eq:
    case Ne:
    case Lt:
    case Le: return !is_restricted(dtype);
    case Add:
    case Sub:
    case Mul:
    case Fma:
    case Mod:
    case TruncMod:
    case Neg:
    case Abs: return is_integer(dtype) || is_arithmetic_float(dtype);
    case And:
    case Or:
    case Xor:
    case Not: return !is_float(dtype);
    case FloorDiv:
    case CeilDiv:
    case TruncDiv:
    case MulHigh:
    case Shl:
    case Shr:
    case Assume: return is_integer(dtype);
    default: return is_arithmetic_float(dtype);
  }
}

bool multiplies_into(DType a, DType b, DType sum) {
  if (is_integer(a)) return is_integer(b) && bit_width(a) == 8 && bit_width(b) == 8 && sum == DType::I32;
  const auto is_fp8 = [](DType dtype) { return dtype == DType::E4M3 || dtype == DType::E5M2; };
  if ((a != b && !(is_fp8(a) && is_fp8(b))) || !is_float(a)) return false;
  if (a == DType::F64 || sum == DType::F64) return sum == DType::F64 && (a == DType::F64 || a == DType::F32);
  return sum == DType::F32 || (sum == DType::F16 && (a == DType::F16 || is_fp8(a)));
}

class Rules {
 public:
  Rules(const Op& op, Levels level) : op_(op), level_(level) {}

  void check() const {
    using enum Opcode;
    attribute_kinds();
    region_count();
    if (op_.has(kElementwise)) return elementwise();
    switch (op_.opcode) {
      case Constant: return constant();
      case Table: return table();
      case Iota:
        return need(result().rank() == 1 && result() == Type::tile(DType::I32, result().shape), "it gives 1-D i32");
      case Broadcast: return broadcast();
      case Reshape: return need(rearranged().size() == result().size(), "it keeps the number of elements");
      case Permute: return permute();
      case Unpack:
        need(tile(0).dtype == DType::U8 && tile(0).rank() == 1, "it takes 1-D u8");
        return gives({Type::tile(DType::E2M1, {2 * tile(0).size()})});
      case Cat: return cat();
      case Extract: return sub_tile(rearranged(), result(), 1);
      case Insert: return insert();
      case Slice: return slice();
      case TakeAlong: return take_along();
      case Sort: return sort();
      case Reduce:
      case Scan: return combination();
      case ReduceScatter:
      case AllToAll: return exchange();
      case Mma:
      case MmaScaled:
      case MmaAsync: return matrix_product();
      case View: return view();
      case Load:
      case LoadAsync:
      case Store:
      case Atomic: return access();
      case ToPointer: return to_pointer();
      case ToAddress:
        need(operand(0).kind == Kind::Pointer, "it takes a pointer");
        return gives({Type::scalar(DType::I64)});
      case For: return for_loop();
      case While: return while_loop();
      case If: return branch();
      case BlockId:
      case NumBlocks: axis("axis", 3); return gives({Type::scalar(DType::I32)});
      case ClusterRank: return gives({Type::scalar(DType::I32)});
      case Print: return print();
      case Assert: need(tile(0).dtype == DType::Bool, "its condition is bool"); return gives({});
      case Require:
        for (int i = 0; i < operand_count(); ++i)
          need(tile(i).is_scalar() && is_integer(tile(i).dtype), "it compares integer scalars");
        return gives({});
      case Role: return role();
      case Blocks: return blocks();
      case Channel: return channel();
      case Put:
      case Get:
      case Skip:
      case Consumed: return channel_use();
      case Ready: return gives({tile(0).with(Kind::Future)});
      case Wait: return wait();
      default: return gives({});
    }
  }

 private:
  // ---- Vocabulary

  void need(bool holds, std::string_view rule) const {
    if (holds) return;
    const auto listed = [](const Values& values) {
      std::string text;
      for (const Value* value : values) text += (text.empty() ? "" : ", ") + value->type.str();
      return text;
    };
    reject(op_, fmt::format("{}; here it is ({}) -> ({})", rule, listed(op_.operands), listed(op_.results.all())));
  }

  [[nodiscard]] int operand_count() const { return static_cast<int>(op_.operands.size()); }
  [[nodiscard]] const Type& operand(int index) const { return op_.operands[index]->type; }
  [[nodiscard]] Types operands_from(int first) const {
    return types_of(Values(op_.operands.begin() + first, op_.operands.end()));
  }

  [[nodiscard]] const Type& tile(int index) const {
    need(is_tile(operand(index)), "it takes tiles");
    return operand(index);
  }

  [[nodiscard]] const Type& result() const {
    need(op_.results.size() == 1, "it has one result");
    return op_.result()->type;
  }

  void gives(const Types& types) const {
    need(op_.results.size() == std::ssize(types), "it has the wrong number of results");
    for (int i = 0; i < op_.results.size(); ++i) {
      if (op_.results[i]->type != types[i]) need(false, fmt::format("result {} must be {}", i, types[i].str()));
    }
  }

  void region(int index, const Types& arguments, const Types& yields) const {
    const Region& region = *op_.regions[index];
    need(types_of(region.arguments.all()) == arguments, "its region has the wrong arguments");
    need(types_of(region.yield().operands) == yields, "its region yields the wrong types");
  }

  int axis(std::string_view name, int rank) const {
    const std::int64_t axis = op_.attributes.integer(name);
    need(axis >= 0 && axis < rank, "its axis is out of range");
    return static_cast<int>(axis);
  }

  void one_of(std::string_view name, std::string_view choices) const {
    if (!op_.attributes.has(name) || is_among(op_.attributes.text(name), choices)) return;
    reject(op_, fmt::format("`{}` must be one of: {}", name, choices));
  }

  // ---- Every op

  void attribute_kinds() const {
    for (const auto& [name, value] : op_.attributes) {
      const std::int64_t* integer = std::get_if<std::int64_t>(&value);
      bool right = integer != nullptr;
      if (is_flag(name)) right = right && *integer == 1;
      if (is_among(name, "divisible_by depth warps band")) right = right && *integer > 0;
      if (is_among(name, "axes values")) right = std::holds_alternative<Ints>(value);
      if (is_among(name, "rounding order scope eviction op format message name"))
        right = holds_alternative<std::string>(value);
      if (!right && name != "value") reject(op_, fmt::format("the attribute `{}` cannot have this value", name));
    }
  }

  void region_count() const {
    using enum Opcode;
    const bool has_body = op_.is(Reduce) || op_.is(Scan) || Loop::matches(op_) || op_.is(Role) || op_.is(Blocks);
    need(op_.regions.size() == (op_.is(If) ? 2U : (has_body ? 1U : 0U)), "it has the wrong number of regions");
  }

  // ---- Elementwise

  void elementwise() const {
    need(operand_count() > 0, "it takes an operand");
    const Type& x = op_.operands.back()->type;
    if (op_.is(Opcode::Select) && !is_tile(x)) return select_handle();
    if (op_.is(Opcode::Assume) && x.kind == Kind::Pointer) return gives({x});
    need(is_tile(result()), "it gives a tile");
    for (int i = 0; i < operand_count(); ++i) {
      need(tile(i).is_scalar() || tile(i).shape == result().shape,
           "each operand is a scalar or has the result's shape");
      if (op_.is(Opcode::Select) && i == 0) {
        need(tile(i).dtype == DType::Bool, "its condition is bool");
      } else {
        need(tile(i).dtype == x.dtype || is_foreign(op_.opcode), "its operands share one dtype");
      }
    }
    if (is_foreign(op_.opcode)) return foreign();
    need(computes_on(op_.opcode, x.dtype), "it is not defined for this dtype");
    if (op_.is(Opcode::Bitcast)) {
      need(bit_width(x.dtype) == bit_width(result().dtype), "it keeps the width");
    } else if (!op_.is(Opcode::Cast)) {
      gives({result().with(op_.opcode >= Opcode::Eq && op_.opcode <= Opcode::Le ? DType::Bool : x.dtype)});
    }
    need(!op_.attributes.has("rounding") || (is_float(x.dtype) && result().dtype != DType::Bool), "only floats round");
    need(!op_.attributes.has("ftz") || x.dtype == DType::F32, "only f32 flushes to zero");
  }

  void foreign() const {
    if (op_.is(Opcode::Libdevice)) return;
    const Ints& outputs = op_.attributes.ints("values");
    for (const std::int64_t dtype : outputs) need(dtype >= 0 && dtype < kDTypeCount, "`values` holds dtypes");
    gives({result().with(static_cast<DType>(outputs[axis("output", static_cast<int>(outputs.size()))]))});
  }

  void select_handle() const {
    need(operand(0) == Type::scalar(DType::Bool) && operand(1) == operand(2), "it picks one of two values of one type");
    carries({operand(1)});
    gives({operand(1)});
  }

  // ---- Making and rearranging tiles

  void constant() const {
    need(result().is_scalar(), "it gives a scalar");
    const DType dtype = result().dtype;
    const Attribute* value = op_.attributes.find("value");
    bool exact = false;
    if (const double* real = std::get_if<double>(value); real != nullptr && is_float(dtype)) {
      const double held = decode(float_format(dtype), encode(float_format(dtype), *real));
      exact = held == *real || (std::isnan(held) && std::isnan(*real));
    } else if (const std::int64_t* integer = std::get_if<std::int64_t>(value); integer != nullptr && !is_float(dtype)) {
      exact = wrap(dtype, *integer) == *integer;
    }
    need(exact, "its dtype must hold its value exactly");
  }

  void table() const {
    const Ints& values = op_.attributes.ints("values");
    const DType dtype = result().dtype;
    gives({Type::tile(dtype, {std::ssize(values)})});
    for (const std::int64_t value : values) need(wrap(dtype, value) == value, "its dtype must hold each value");
  }

  // The first operand, of an op that gives a tile of the same dtype.
  [[nodiscard]] const Type& rearranged() const {
    need(is_tile(result()) && result().dtype == tile(0).dtype, "it gives a tile of its operand's dtype");
    return tile(0);
  }

  void broadcast() const {
    const auto stretches = [](std::int64_t from, std::int64_t to) { return from == to || from == 1; };
    const Type& x = rearranged();
    need(x.is_scalar() || std::ranges::equal(x.shape, result().shape, stretches), "it stretches only extents of 1");
  }

  void permute() const {
    const Type& x = tile(0);
    const Ints& axes = op_.attributes.ints("axes");
    need(std::ssize(axes) == x.rank(), "`axes` names each axis once");
    Shape shape;
    for (const std::int64_t axis : axes) {
      need(axis >= 0 && axis < x.rank() && std::ranges::count(axes, axis) == 1, "`axes` names each axis once");
      shape.push_back(x.shape[axis]);
    }
    gives({x.with(shape)});
  }

  // The op's axis, which is all that the shapes of two tiles may differ in.
  int only_axis_between(const Type& x, const Type& y) const {
    const int along = axis("axis", x.rank());
    Shape shape = x.shape;
    if (y.rank() == x.rank()) shape[along] = y.shape[along];
    need(is_tile(y) && y.shape == shape, "its tiles differ only in their extents along its axis");
    return along;
  }

  void cat() const {
    need(tile(0).dtype == tile(1).dtype, "its operands share one dtype");
    const int along = only_axis_between(tile(0), tile(1));
    Type joined = tile(0);
    joined.shape[along] += tile(1).shape[along];
    gives({joined});
  }

  void slice() const {
    const int along = only_axis_between(rearranged(), result());
    const std::int64_t start = op_.attributes.integer("start");
    need(start >= 0 && start <= tile(0).shape[along] - result().shape[along], "the slice lies within the tile");
  }

  void take_along() const {
    only_axis_between(rearranged(), result());
    need(tile(1) == result().with(DType::I32), "its indices are i32, in the result's shape");
  }

  void sort() const {
    need(op_.results.size() == 2, "it gives elements and indices");
    const Type& sorted = op_.result()->type;
    const int along = only_axis_between(tile(0), sorted);
    const std::int64_t extent = tile(0).shape[along];
    need((extent & (extent - 1)) == 0 && extent % sorted.shape[along] == 0,
         "its extents along its axis are powers of two, and the results' is not the greater");
    need(is_integer(tile(0).dtype) || is_arithmetic_float(tile(0).dtype), "it is not defined for this dtype");
    gives({tile(0).with(sorted.shape), sorted.with(DType::I32)});
  }

  void sub_tile(const Type& whole, const Type& part, int first_index) const {
    const auto divides = [](std::int64_t a, std::int64_t b) { return b % a == 0; };
    need(std::ranges::equal(part.shape, whole.shape, divides), "the part's extents divide the whole's");
    need(operands_from(first_index) == Types(whole.rank(), Type::scalar(DType::I32)), "each axis has an i32 index");
  }

  void insert() const {
    need(tile(0).dtype == tile(1).dtype, "its operands share one dtype");
    sub_tile(tile(0), tile(1), 2);
    gives({tile(0)});
  }

  // ---- Reductions and products

  void exchange() const {
    Type part = tile(0);
    const std::int64_t ranks = op_.attributes.integer("cluster");
    need(ranks > 1, "it is between several ranks");
    if (op_.attributes.has("axis")) {
      std::int64_t& extent = part.shape[axis("axis", part.rank())];
      need(extent % ranks == 0, "its axis has an equal part for each rank");
      extent /= ranks;
    }
    if (op_.is(Opcode::AllToAll)) need(op_.results.size() == ranks, "it has a result for each rank");
    gives(Types(op_.is(Opcode::AllToAll) ? ranks : 1, part));
  }

  void combination() const {
    need(operand_count() > 0, "it combines at least one tile");
    Shape shape = tile(0).shape;
    const int combined = axis("axis", tile(0).rank());
    if (op_.is(Opcode::Reduce)) shape[combined] = 1;
    Types results;
    Types scalars;
    for (int i = 0; i < operand_count(); ++i) {
      need(tile(i).shape == tile(0).shape, "its operands have one shape");
      results.push_back(tile(i).with(shape));
      scalars.push_back(Type::scalar(tile(i).dtype));
    }
    gives(results);
    Types both = scalars;
    both.insert(both.end(), scalars.begin(), scalars.end());
    region(0, both, scalars);
    for (const Op& inner : op_.body().ops) {
      const bool computes = inner.has(kElementwise) || inner.is(Opcode::Constant);
      need(inner.is(Opcode::Yield) || (computes && inner.result()->type.is_scalar()),
           "its region holds only elementwise ops and constants, on scalars");
      for (const Value* used : inner.operands)
        need(used->scope() == &op_.body(), "its region uses nothing from outside");
    }
  }

  void matrix_product() const {
    const bool is_async = op_.is(Opcode::MmaAsync);
    const Type& a = tile(0);
    const Type& b = tile(1);
    const Type& sum = is_async && operand(2).kind == Kind::Future ? operand(2) : tile(2);
    const int rank = sum.rank();
    need((rank == 2 || rank == 3) && a.rank() == rank && b.rank() == rank, "its operands all have rank 2, or all 3");
    need(rank == 2 || (a.shape[0] == sum.shape[0] && b.shape[0] == sum.shape[0]), "its operands have one batch extent");
    const int row = rank - 2;
    const int column = rank - 1;
    const std::int64_t depth = b.shape[row] * (is_packed(op_, 1) ? 2 : 1);
    need(a.shape[row] == sum.shape[row] && depth_of(op_) == depth && b.shape[column] == sum.shape[column],
         "it multiplies [M, K] by [K, N] into [M, N]");
    if (op_.is(Opcode::MmaScaled)) {
      scaled(a, tile(3), column);
      scaled(b, tile(4), row);
      need(sum.dtype == DType::F32, "it sums in f32");
    } else {
      need(multiplies_into(a.dtype, b.dtype, sum.dtype), "these dtypes do not multiply");
    }
    if (const Value* rows = limit_of(op_)) need(rows->type == Type::scalar(DType::I64), "its rows are an i64");
    gives({sum.with(is_async ? Kind::Future : Kind::Tile)});
  }

  void scaled(const Type& elements, const Type& scales, int k_axis) const {
    need(is_float(elements.dtype) || elements.dtype == DType::U8, "its operands are floats, or u8");
    need(is_float(scales.dtype) || scales.dtype == DType::U8, "its scales are floats, or their bytes");
    need(scales.rank() == elements.rank(), "scales have their operand's rank");
    for (int axis = 0; axis < scales.rank(); ++axis) {
      const std::int64_t extent = elements.shape[axis];
      need(axis == k_axis ? extent % scales.shape[axis] == 0 : extent == scales.shape[axis],
           "each scale covers a block along K");
    }
  }

  // ---- Global memory

  void view() const {
    need(operand(0).kind == Kind::Pointer && operand_count() % 3 == 1, "it takes a pointer and three scalars an axis");
    for (int i = 1; i < operand_count(); ++i) {
      need(operand(i).is_scalar() && is_index(operand(i).dtype), "its scalars are i32 or i64");
    }
    gives({Type::of(Kind::View, operand(0).dtype)});
  }

  void access() const {
    need(op_.operands[0]->made_by(Opcode::View) != nullptr, "its first operand comes from a view op");
    const Access access(op_);
    const int values = op_.attributes.text("op") == "cas" ? 2 : 1;
    need(operand_count() == 2 + access.rank() + values, "it takes an index for each axis, a mask and its values");
    const Type moved = Type::tile(operand(0).dtype, op_.is(Opcode::Store) ? access.value()->shape() : result().shape);
    const Type future = moved.with(access.gives_tf32() ? DType::TF32 : moved.dtype).with(Kind::Future);
    gives(op_.is(Opcode::Store) ? Types{} : Types{op_.is(Opcode::LoadAsync) ? future : moved});

    for (int i = 1; i < operand_count(); ++i) {
      need(tile(i).is_scalar() || tile(i).shape == moved.shape, "each operand is a scalar or has the tile's shape");
    }
    for (int axis = 0; axis < access.rank(); ++axis)
      need(is_index(access.index(axis)->dtype()), "indices are i32 or i64");
    need(access.mask()->dtype() == DType::Bool, "its mask is bool");
    for (int i = 0; i < values; ++i) {
      need(access.value(i)->dtype() == moved.dtype, "its values have the view's dtype");
      need(!op_.has(kWrites) || access.value(i)->type == moved, "the values that it writes have the tile's shape");
    }
    const Ints& axes = op_.attributes.ints("axes");
    need(std::ssize(axes) == access.rank(), "`axes` has an entry for each axis of the view");
    for (const std::int64_t axis : axes)
      need(axis >= -1 && axis < moved.rank(), "`axes` holds axes of the tile, or -1");
    memory_order();
    if (op_.is(Opcode::Atomic)) atomic_operation(moved.dtype);
  }

  void memory_order() const {
    if (op_.attributes.has("eviction"))
      one_of("eviction", op_.is(Opcode::LoadGlobal) ? "first last l1_first l1_last" : "first last");
    need(op_.attributes.has("order") == op_.attributes.has("scope"), "`order` and `scope` come together");
    one_of("scope", "block device sys");
    if (op_.is(Opcode::Atomic)) return one_of("order", "relaxed acquire release acq_rel");
    one_of("order", op_.has(kReads) ? "relaxed acquire" : "relaxed release");
  }

  void atomic_operation(DType dtype) const {
    one_of("op", "add min max and or xor xchg cas");
    const std::string_view operation = op_.attributes.text("op");
    const bool wide = bit_width(dtype) >= (operation == "cas" ? 16 : 32);
    const bool takes_float = is_among(operation, "add min max") || (wide && is_among(operation, "xchg cas"));
    need(is_integer(dtype) ? wide : is_arithmetic_float(dtype) && takes_float, "it is not defined for this dtype");
  }

  void to_pointer() const {
    need(operand(0) == Type::scalar(DType::I64), "it takes an i64 scalar");
    gives({Type::of(Kind::Pointer, result().dtype)});
  }

  // ---- Control flow

  void carries(const Types& types) const {
    for (const Type& type : types) {
      const bool travels = is_tile(type) || type.kind == Kind::Pointer || type.kind == Kind::Future;
      need(travels || level_ == kMachine, "only tiles, pointers and futures may be carried");
    }
  }

  static Types prefixed(const Type& first, Types rest) {
    rest.insert(rest.begin(), first);
    return rest;
  }

  void for_loop() const {
    const Type& counter = operand(0);
    need(counter.is_scalar() && is_integer(counter.dtype) && operand(1) == counter && operand(2) == counter,
         "start, stop and step are integer scalars of one dtype");
    const Types carried = operands_from(3);
    carries(carried);
    gives(carried);
    region(0, prefixed(counter, carried), carried);
  }

  void while_loop() const {
    need(operand(0) == Type::scalar(DType::Bool), "its condition is a bool scalar");
    const Types carried = operands_from(1);
    carries(carried);
    gives(carried);
    region(0, carried, prefixed(operand(0), carried));
  }

  void branch() const {
    need(operand(0) == Type::scalar(DType::Bool), "its condition is a bool scalar");
    const Types results = types_of(op_.results.all());
    carries(results);
    region(0, {}, results);
    region(1, {}, results);
  }

  void print() const {
    const auto pieces = split_format(op_.attributes.text("format"));
    need(pieces && std::ssize(*pieces) == operand_count() + 1, "its format has one conversion for each operand");
    for (int i = 0; i < operand_count(); ++i) need(is_tile(operand(i)), "it takes tiles");
    gives({});
  }

  // ---- Roles, channels and futures

  void at_top() const { need(op_.parent->parent == nullptr, "it stands at the top of the kernel"); }

  void role() const {
    at_top();
    region(0, {}, {});
    gives({});
  }

  void blocks() const {
    axis("band_axis", 3);
    axis("sweep_axis", 3);
    axis("cluster_axis", 3);
    axis("layer_axis", 3);
    region(0, Types(4, Type::scalar(DType::I32)), {});
    gives({});
  }

  void channel() const {
    at_top();
    gives({Type::of(Kind::Channel)});
  }

  void channel_use() const {
    need(op_.operands[0]->made_by(Opcode::Channel) != nullptr, "its first operand comes from a channel op");
    carries(operands_from(1));
    if (!op_.is(Opcode::Get)) return gives({});
    for (const Value* value : op_.results.all()) {
      need(is_tile(value->type) || value->type.kind == Kind::Pointer, "it gives tiles and pointers");
    }
  }

  void wait() const {
    need(operand(0).kind == Kind::Future, "it takes a future");
    if (op_.results.size() != 0) gives({operand(0).with(Kind::Tile)});
  }

  const Op& op_;
  Levels level_;
};

}  // namespace

void reject(const Op& op, std::string_view rule) {
  internal_error(fmt::format("invalid `{}` op: {}", op.name(), rule), op.location);
}

void verify_typing(const Op& op, Levels level) {
  if ((info(op.opcode).levels & kHigh) != 0) Rules(op, level).check();
}

}  // namespace hocket
