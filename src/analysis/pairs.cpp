#include "analysis/pairs.hpp"

#include <algorithm>
#include <set>

#include "analysis/dependence.hpp"
#include "analysis/neighbours.hpp"
#include "ir/axes.hpp"
#include "ir/rewrite.hpp"

namespace hocket {
namespace {

constexpr std::int64_t kRowsOfEach = 128;
constexpr std::int64_t kColumnStep = 16;
constexpr std::int64_t kMostColumns = 256;

bool suits_pair(const Op& product) {
  const Shape& shape = product.result()->shape();
  return (shape.size() == 2 || shape[0] == 1) && shape.end()[-2] % kRowsOfEach == 0 &&
         shape.back() % kColumnStep == 0 && shape.back() <= kMostColumns;
}

Pairing::Item item_of(const Value* operand) {
  const Value* borrowed = before_renaming(operand);
  return {borrowed->op->operands[0], borrowed->index};
}

int axis_in_item(const Value* tile, int axis) {
  const std::optional<Ints> renamed = renamed_axes(*tile->op);
  if (!renamed) return axis;
  return axis_in_item(tile->op->operands[0], static_cast<int>(std::ranges::find(*renamed, axis) - renamed->begin()));
}

}  // namespace

Pairing pairing_of(const Kernel& kernel, const Op& multiplier, std::int64_t axis, const Memory& memory) {
  const std::vector<Op*> ops = all_ops(*kernel.body);
  Pairing pairing;
  std::set<Pairing::Item> whole;
  for (const Op* product : ops) {
    if (!is_product(*product)) continue;
    if (&role_of(*product) != &multiplier) return {"another role has products too"};
    if (!suits_pair(*product)) return {"a block needs a multiple of 128 rows, by a multiple of 16 columns up to 256"};
    const Value* right = product->operands[1];
    const int columns = axis_in_item(right, right->type.rank() - 1);
    if (pairing.halved.emplace(item_of(right), columns).first->second != columns) whole.insert(item_of(right));
    for (const std::size_t operand : {0, 3, 4}) {  // the left operand, and any scales
      if (operand < product->operands.size() && is_borrowed(product->operands[operand]))
        whole.insert(item_of(product->operands[operand]));
    }
  }
  if (std::ranges::any_of(whole, [&](const Pairing::Item& item) { return pairing.halved.contains(item); }))
    return {"a right operand is needed whole"};

  std::set<const Value*> read;
  for (const Op* get : all_ops(multiplier.body(), Opcode::Get)) read.insert(get->operands[0]);
  for (const Op* op : ops) {
    if (op->operands.empty() || op->operands[0]->type.kind != Kind::Channel) continue;
    const bool is_own = &role_of(*op) == &multiplier;
    if (!is_own && !read.contains(op->operands[0])) continue;
    if (!is_own && !op->is(Opcode::Put)) return {"another role reads an operand too"};
    if (!neighbours_agree(controls_of(*op), axis, memory)) return {"neighbouring blocks may take different steps"};
    for (int item = 0; item + 1 < std::ssize(op->operands); ++item) {
      if (!pairing.halved.contains({op->operands[0], item})) continue;
      Value* tile = op->operands[item + 1];
      if (tile->made_by(Opcode::LoadAsync) == nullptr) return {"a right operand is computed"};
      if (!neighbours_agree({tile}, axis, memory)) return {"neighbouring blocks have different right operands"};
    }
  }
  for (const Op* product : ops) {
    if (is_product(*product) && !neighbours_agree(controls_of(*product), axis, memory))
      return {"neighbouring blocks may take different steps"};
  }
  return pairing;
}

}  // namespace hocket
