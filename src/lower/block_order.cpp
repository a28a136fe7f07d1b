#include "lower/block_order.hpp"

#include <algorithm>

#include "analysis/dependence.hpp"
#include "analysis/neighbours.hpp"
#include "analysis/ragged.hpp"
#include "ir/bands.hpp"
#include "ir/rewrite.hpp"

namespace hocket {
namespace {

constexpr std::int64_t kShortRow = 8;  // of blocks

// In a band. A lone row may be one round long, and would turn with the rounds: the same blocks would draw all long
// work.
constexpr std::int64_t kFewestRows = 2;

// A team goes through at least so many layers for each block that a layer may have, so that no layer can hold it up.
constexpr std::int64_t kLayersForBlock = 8;

// The grid as rows of blocks whose work grows along the row. A band has enough rows to give each resident block two of
// its blocks, and is sorted by work. Rounds are dealt to and fro, so whoever draws a long block draws a short one next,
// while the blocks that run together lie in few rows and share what those read. The last band takes the rows that are
// left over and ends on its shortest blocks; bands before it alternate in direction, so that work never jumps.
//
// Short rows are bound by memory. Where they fill a round exactly, each round is a band, so that a row is read only
// once.
//
// That balances as well as a shared counter does, and leaves no state for streams or graphs to share.
std::pair<Value*, Value*> place_by_work(Inserter& at, Value* number, Value* rows, Value* columns, Value* residents,
                                        bool grows) {
  Value* is_halved = at.apply(Opcode::And, {at.apply(Opcode::Le, columns, kShortRow),
                                            at.apply(Opcode::Eq, at.apply(Opcode::Mod, {residents, columns}), 0)});
  Value* halves = at.cast(is_halved, DType::U32);
  Value* blocks = at.apply(Opcode::Shr, {at.apply(Opcode::Mul, residents, 2), halves});
  Value* band = at.apply(Opcode::Max, at.apply(Opcode::FloorDiv, {blocks, columns}), kFewestRows);
  Value* joined = at.apply(Opcode::Add, halves, 1);  // bands that make up the last
  Value* last =
      at.apply(Opcode::Sub, {at.apply(Opcode::Max, {at.apply(Opcode::FloorDiv, {rows, band}), joined}), joined});
  // Of a choice between two divisions of one dividend, NVRTC makes one division, which cannot leave the loop. So this
  // reciprocal has another, which serves for fewer than 2^31 blocks.
  Value* of_band = at.apply(Opcode::FloorDiv, {at.constant(DType::U32, 0xfffffffe), band});
  Value* which =
      at.apply(Opcode::Min, {divide(at, divide(at, number, columns).quotient, band, of_band).quotient, last});
  Value* top = at.mul(which, band);
  Value* left_over = at.apply(Opcode::Sub, {rows, at.mul(last, band)});
  const auto by_band = [&](Value* of_last, Value* of_others) {
    return at.apply(Opcode::Select, {at.apply(Opcode::Eq, {which, last}), of_last, of_others});
  };
  Value* height = by_band(left_over, band);
  Value* inverse = by_band(reciprocal(at, left_over), of_band);
  const auto [column, row] = divide(at, at.apply(Opcode::Sub, {number, at.mul(top, columns)}), height, inverse);
  Value* turns =
      at.apply(Opcode::And, {is_odd(at, at.apply(Opcode::Sub, {last, which})), at.apply(Opcode::Not, {is_halved})});
  Value* flip = grows ? at.apply(Opcode::Not, {turns}) : turns;
  return {at.add(top, row), mirrored(at, flip, column, columns)};
}

// Computes again, at another place, a scalar of this region. `copies` has what stands there for the values it needs.
Value* recomputed(Inserter& at, Value* scalar, const Region& region, ValueMap& copies) {
  if (copies(scalar) == scalar && scalar->scope() == &region) {
    for (Value* operand : scalar->op->operands) recomputed(at, operand, region, copies);
    clone(*scalar->op, at, copies);
  }
  return copies(scalar);
}

// One past the last place along an axis at which all conditions hold. They were computed for a block at `coordinate`.
// A step of this search is a few instructions, since what it reads is the same at every place.
Value* extent_of_work(Inserter at, Value* extent, const Values& conditions, const Value* coordinate) {
  const Region& block = *coordinate->scope();
  ValueMap copies;
  for (const Op* op : backward_slice(conditions, [&](const Op& each) { return each.parent == &block; }).ops) {
    if (op->has(kReads)) recomputed(at, op->result(), block, copies);
  }
  Value* zero = at.i32(0);
  const auto step = [&](const Values& arguments) {
    copies.set(coordinate, arguments[0]);
    Value* works = at.boolean(true);
    for (Value* condition : conditions)
      works = at.apply(Opcode::And, {works, recomputed(at, condition, block, copies)});
    return Values{at.apply(Opcode::Select, {works, at.apply(Opcode::Add, arguments[0], 1), arguments[1]})};
  };
  return at.cast(at.for_loop(zero, at.cast(extent, DType::I32), at.i32(1), {zero}, step).result(), DType::U32);
}

class BlockLoop {
 public:
  BlockLoop(Inserter& at, const Attributes& order, std::int64_t cluster)
      : at_(at),
        order_(order),
        cluster_(cluster),
        cluster_axis_(cluster > 1 ? order.integer("cluster_axis", kAlongRanks) : kAlongRanks),
        first_(in_clusters(Opcode::ResidentId)),
        residents_(in_clusters(Opcode::ResidentCount)) {
    for (int axis = 0; axis < 3; ++axis) {
      Value*& extent = extents_.emplace_back(number(Opcode::NumBlocks, {{"axis", axis}}));
      if (axis == cluster_axis_)
        extent = at.apply(Opcode::FloorDiv, at.apply(Opcode::Add, extent, cluster - 1), cluster);
    }
    total_ = at.mul(at.mul(extents_[0], extents_[1]), extents_[2]);
  }

  void run(const std::function<void(const Values&)>& body) {
    const bool uneven = order_.has("grows_along") || order_.has("shrinks_along");
    const auto [whole_rounds, left_over] = divide(at_, total_, residents_);
    const auto seat = [&](Value* round) {
      return uneven ? mirrored(at_, is_odd(at_, round), first_, residents_) : first_;
    };
    Value* rounds = at_.add(whole_rounds, at_.cast(at_.apply(Opcode::Lt, {seat(whole_rounds), left_over}), DType::U32));

    at_.for_loop(at_.i32(0), at_.cast(rounds, DType::I32), at_.i32(1), {}, [&](const Values& counter) {
      counter[0]->name = "round";
      Value* round = at_.cast(counter[0], DType::U32);
      Value* block = at_.add(at_.mul(round, residents_), seat(round));
      block->name = "block";
      Values place = uneven ? by_work(block) : by_locality(block);
      if (cluster_axis_ != kAlongRanks) {
        Value*& coordinate = place[cluster_axis_];
        coordinate = at_.add(at_.apply(Opcode::Mul, coordinate, cluster_), in_clusters(Opcode::ClusterRank));
      }
      for (Value*& coordinate : place) coordinate = at_.cast(coordinate, DType::I32);
      place.push_back(counter[0]);
      body(place);
      return Values{};
    });
  }

  // The working parts of the layers lie end to end, and a resident block takes every so many. It carries its next
  // number from one layer into the next, so the deal is even and needs no shared state. Many small layers would
  // take long to go through, so those are first shared out among teams of resident blocks.
  void run_in_layers(const RaggedGrid& grid, const std::function<void(const Values&)>& body,
                     const std::function<Value*(const Value*)>& lowered) {
    const std::int64_t down = order_.integer("band_axis", grid.layer_axis == 0 ? 1 : 0);
    const std::int64_t across = 3 - grid.layer_axis - down;
    const auto as_signed = [&](Value* x) { return at_.cast(x, DType::I32); };
    const auto quotient = [&](Value* x, Value* y) { return at_.apply(Opcode::FloorDiv, {x, y}); };
    const auto at_least_one = [&](Value* x) { return at_.apply(Opcode::Max, x, 1); };
    Value* layers = extents_[grid.layer_axis];
    Value* wanted = quotient(at_.apply(Opcode::FloorDiv, layers, kLayersForBlock),
                             at_least_one(at_.mul(extents_[down], extents_[across])));
    Value* teams = at_least_one(quotient(residents_, at_least_one(quotient(residents_, at_least_one(wanted)))));
    Value* team = at_.apply(Opcode::Mod, {first_, teams});
    Value* members =
        as_signed(at_least_one(at_.apply(Opcode::CeilDiv, {at_.apply(Opcode::Sub, {residents_, team}), teams})));

    const auto run_layer = [&](const Values& outer) {
      outer[0]->name = "layer";
      Op& count = *at_.mul(extents_[down], extents_[across])->op;
      Op& rows = *at_.apply(Opcode::Max, extents_[down], 1)->op;
      Op& columns = *at_.apply(Opcode::Max, extents_[across], 1)->op;
      Values place(3, outer[0]);
      Values conditions;
      const auto run_block = [&](const Values& inner) {
        inner[0]->name = "block";
        const auto [row, column] = in_layer(at_.cast(inner[0], DType::U32), rows.result(), columns.result(), down);
        std::tie(place[down], place[across]) = std::pair(as_signed(row), as_signed(column));
        body({place[0], place[1], place[2], inner[2]});
        for (const RaggedGrid::Test& test : grid.tests)
          conditions.push_back(at_.apply(Opcode::Eq, {lowered(test.condition), at_.boolean(test.passes)}));
        return Values{at_.add(inner[0], members), at_.apply(Opcode::Add, inner[2], 1)};
      };
      Value* stop = as_signed(count.result());
      const Op& blocks = at_.for_loop(outer[1], stop, members, {outer[1], outer[2]}, run_block);

      for (const std::int64_t axis : {down, across}) {  // only now are the tests lowered
        Values own;
        for (std::size_t i = 0; i < conditions.size(); ++i) {
          if (grid.tests[i].axis == axis) own.push_back(conditions[i]);
        }
        if (own.empty()) continue;
        Value* extent = extent_of_work(Inserter::before(count), extents_[axis], own, place[axis]);
        count.operands[axis == down ? 0 : 1] = (axis == down ? rows : columns).operands[0] = extent;
      }
      return Values{at_.apply(Opcode::Sub, {blocks.results[0], stop}), blocks.results[1]};
    };
    at_.for_loop(as_signed(team), as_signed(layers), as_signed(teams), {as_signed(quotient(first_, teams)), at_.i32(0)},
                 run_layer);
  }

 private:
  Value* number(Opcode opcode, Attributes attributes = {}) {
    return at_.cast(at_.value(opcode, {}, Type::scalar(DType::I32), std::move(attributes)), DType::U32);
  }

  Value* in_clusters(Opcode opcode) {
    return number(opcode, cluster_ > 1 ? Attributes{{"cluster", cluster_}} : Attributes{});
  }

  Values by_locality(Value* block) {
    const std::int64_t down = order_.integer("band_axis", 0);
    const std::int64_t across = order_.integer("sweep_axis", 1);
    const auto [layer, within] = divide(at_, block, at_.mul(extents_[down], extents_[across]));
    Values place(3, layer);
    std::tie(place[down], place[across]) = in_layer(within, extents_[down], extents_[across], down);
    return place;
  }

  // A row along the axis `down`, and a column.
  std::pair<Value*, Value*> in_layer(Value* number, Value* rows, Value* columns, std::int64_t down) {
    if (order_.has("band")) {
      const std::int64_t band = order_.integer("band") / (down == cluster_axis_ ? cluster_ : 1);
      return place_in_bands(at_, number, rows, columns, std::max<std::int64_t>(band, 1));
    }
    const auto [column, row] = divide(at_, number, rows);
    return {row, column};
  }

  Values by_work(Value* block) {
    const bool grows = order_.has("grows_along");
    const std::int64_t axis = order_.integer(grows ? "grows_along" : "shrinks_along");
    const int inner = axis == 0 ? 1 : 0;
    Value* rows = at_.mul(extents_[inner], extents_[3 - axis - inner]);
    const auto [row, column] = place_by_work(at_, block, rows, extents_[axis], residents_, grows);
    const auto [layer, within] = divide(at_, row, extents_[inner]);
    Values place(3, layer);
    place[inner] = within;
    place[axis] = column;
    return place;
  }

  Inserter& at_;
  const Attributes& order_;
  std::int64_t cluster_;
  std::int64_t cluster_axis_;
  Value* first_;
  Value* residents_;
  Values extents_;
  Value* total_;
};

}  // namespace

void loop_over_blocks(Inserter& at, const Op& blocks, std::int64_t cluster,
                      const std::function<void(const Values&)>& body,
                      const std::function<Value*(const Value*)>& lowered) {
  BlockLoop loop(at, blocks.attributes, cluster);
  if (!blocks.attributes.has("layer_axis")) return loop.run(body);
  const std::optional<RaggedGrid> grid = ragged_grid(blocks.body());
  if (!grid) internal_error("a role's blocks are not those of a ragged grid");
  loop.run_in_layers(*grid, body, lowered);
}

}  // namespace hocket
