#include "emit/named_tiles.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "emit/tile_ptx.hpp"
#include "emit/webs.hpp"

namespace hocket {
namespace {

constexpr std::int64_t kFewestNamedCells = 16;

bool is_long(const Value* value) { return is_float(value->dtype()) && cells_in(value->type) >= kFewestNamedCells; }

// The innermost loop that the region is in, or null.
const Op* repeater_of(const Region* region) {
  return region->parent == nullptr || repeats(*region->parent) ? region->parent : repeater_of(region->parent->parent);
}

}  // namespace

// Whatever could be named is, at first. Then what has no reason to be drops out, which may take the reason from others.
// Of the webs that have dropped out, the sums that loops only carry are named after all.
NamedTiles::NamedTiles(Region& body, Expressions& expressions) : expressions_(expressions) {
  const std::vector<Op*> products = all_ops(body, Opcode::Wgmma);
  if (products.empty()) return;
  for (const Op* product : products) {
    for (const Op* outer = repeater_of(product->parent); outer != nullptr;)
      around_loops_.insert(outer = repeater_of(outer->parent));
  }
  std::vector<Values> groups = webs_in(body, expressions);
  const std::vector<Op*> ops = all_ops(body);
  for (Op* op : ops) {
    if (has_ptx(*op) && !expressions.is_written_out(op->result()) && has_whole_cells(op->result()->type))
      groups.push_back({op->result()});
  }
  for (const Values& group : groups) {
    for (const Value* value : group) stems_[value] = {};
  }
  const auto drops_out = [&](const Values& group) {
    if (is_worth_naming(group)) return false;
    for (const Value* value : group) stems_.erase(value);
    return true;
  };
  do {
    find_readers(ops);
  } while (std::erase_if(groups, drops_out) > 0);
  for (Values& sum : carried_sums_in(body)) {
    if (!stems_.contains(sum.front())) groups.push_back(std::move(sum));
  }

  for (const Values& group : groups) {
    const Value* first = group.front();
    const std::string stem = expressions.temporary(first->name + "_tile") + "_";
    declarations_ +=
        fmt::format(".reg .{} {}<{}>; ", first->dtype() == DType::F32 ? "f32" : "b32", stem, cells_in(first->type));
    for (const Value* value : group) stems_[value] = stem;
  }
  find_readers(ops);
}

const std::string* NamedTiles::stem_of(const Value* value) const {
  const auto found = stems_.find(value);
  return found != stems_.end() ? &found->second : nullptr;
}

bool NamedTiles::is_in_ptx(const Value* value) const {
  return stems_.contains(value) || (expressions_.is_written_out(value) && can_compute(*value->op));
}

bool NamedTiles::takes_names(const Op& op, int operand) const {
  const Value* tile = op.operands[operand];
  const bool takes_halves = (op.is(Opcode::Wgmma) && operand == 1) || (op.is(Opcode::StoreMatrices) && operand == 2);
  return (stems_.contains(successor(op, operand)) || (takes_halves && per_cell(tile->dtype()) == 2)) && is_in_ptx(tile);
}

bool NamedTiles::can_compute(const Op& op) const {
  bool reads_named = false;
  const std::function<bool(const Op&)> is_plain = [&](const Op& each) {
    return has_ptx(each) && std::ranges::all_of(each.operands, [&](const Value* operand) {
             if (is_left_to_cpp(operand)) return true;
             if (expressions_.is_written_out(operand)) return is_plain(*operand->op);
             const bool is_named = stems_.contains(operand);
             reads_named |= is_named && is_long(operand);
             return is_named || !is_long(operand);
           });
  };
  return is_plain(op) && reads_named;
}

// A sum may pass to and from C++ between its loops. Within them, that would cost as much as the names save. Where C++
// holds one sum of a role, little is left to save, and the moves have cost such roles registers that they lack.
bool NamedTiles::is_worth_naming(const Values& group) const {
  const bool is_sum = has_product(group);
  const auto is_in_cpp = [&](const Op& op) { return op.is(Opcode::Wgmma) && !stems_.contains(op.result()); };
  if (is_sum && contains(role_of(group.front()->scope()->yield()), is_in_cpp)) return false;
  const auto may_cross = [&](const Value* value) { return around_loops_.contains(repeater_of(value->scope())); };
  const auto may_enter = [&](const Value* x) { return is_zero(x) || is_in_ptx(x) || (is_sum && may_cross(x)); };
  return std::ranges::all_of(group, [&](const Value* value) {
    if (is_read_by_cpp(value) && (is_sum || is_long(value)) && !may_cross(value)) return false;
    const Values sources = predecessors(value);
    if (sources.empty()) return can_compute(*value->op);
    return (is_sum || is_long(value)) && std::ranges::all_of(sources, may_enter);
  });
}

void NamedTiles::find_readers(const std::vector<Op*>& ops) {
  read_by_cpp_.clear();
  for (const Op* op : ops) {
    if (op->results.size() == 1 && expressions_.is_written_out(op->result())) continue;
    const bool is_computed = has_ptx(*op) && stems_.contains(op->result());
    for (int i = 0; i < std::ssize(op->operands); ++i)
      note_read(op->operands[i], (is_computed && !is_left_to_cpp(op->operands[i])) || takes_names(*op, i));
  }
}

void NamedTiles::note_read(const Value* value, bool by_ptx) {
  if (expressions_.is_written_out(value)) {
    for (const Value* operand : value->op->operands) note_read(operand, by_ptx && !is_left_to_cpp(operand));
  } else if (!by_ptx) {
    read_by_cpp_.insert(value);
  }
}

}  // namespace hocket
