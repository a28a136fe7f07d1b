#include "analysis/sensitivity.hpp"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "ir/access.hpp"
#include "ir/rewrite.hpp"

namespace hocket {
namespace {

// Which values are computed from which. What a load gives comes from none.
class ValueFlow {
 public:
  using Set = std::unordered_set<const Value*>;

  explicit ValueFlow(Region& body) {
    for (const Op* op : all_ops(body)) {
      if (op->is(Opcode::Put)) link(op->operands, op->operands[0]);
      for (Value* result : Access::matches(*op) ? Values{} : op->results.all()) {
        const Values carried = incoming(result);
        link(carried.empty() ? op->operands : carried, result);
      }
      for (Value* argument : op->regions.empty() ? Values{} : op->body().arguments.all())
        link(incoming(argument), argument);
    }
  }

  // Both include the seeds.
  [[nodiscard]] Set before(Values seeds) const { return closure(sources_, std::move(seeds)); }
  [[nodiscard]] Set after(Values seeds) const { return closure(users_, std::move(seeds)); }

 private:
  using Edges = std::unordered_map<const Value*, Values>;

  void link(const Values& sources, Value* user) {
    for (Value* source : sources) {
      sources_[user].push_back(source);
      users_[source].push_back(user);
    }
  }

  static Set closure(const Edges& edges, Values pending) {
    Set reached;
    while (!pending.empty()) {
      const auto next = edges.find(pending.back());
      const bool is_new = reached.insert(pending.back()).second;
      pending.pop_back();
      if (is_new && next != edges.end()) pending.insert(pending.end(), next->second.begin(), next->second.end());
    }
    return reached;
  }

  Edges sources_;
  Edges users_;
};

bool is_among(const Op& op, std::initializer_list<Opcode> opcodes) {
  return std::ranges::count(opcodes, op.opcode) > 0;
}

ValueFlow::Set steering_values(const std::vector<Op*>& ops, const ValueFlow& flow) {
  using enum Opcode;
  Values places;
  for (const Op* op : ops) {
    if (is_among(*op, {Iota, Table, BlockId})) places.push_back(op->result());
    if (is_among(*op, {For, Blocks})) {
      for (int i = 0; i < (op->is(For) ? 1 : op->body().arguments.size()); ++i)
        places.push_back(op->body().arguments[i]);
    }
  }
  const ValueFlow::Set positions = flow.after(places);
  Values seeds;
  for (const Op* op : ops) {
    const auto take = [&](int first, int end) {
      seeds.insert(seeds.end(), op->operands.begin() + first, op->operands.begin() + end);
    };
    const auto count = static_cast<int>(op->operands.size());
    if (Access::matches(*op)) take(0, 2 + Access(*op).rank());
    if (is_among(*op, {If, While})) take(0, 1);
    if (op->is(While)) seeds.push_back(op->body().yield().operands[0]);
    if (op->is(For)) take(0, 3);
    if (is_among(*op, {Extract, Insert})) take(op->is(Extract) ? 1 : 2, count);
    if (is_among(*op, {Eq, Ne, Lt, Le}) && !is_float(op->operands[0]->dtype()) && positions.contains(op->result()))
      take(0, count);
  }
  return flow.before(seeds);
}

ValueFlow::Set summed_values(const std::vector<Op*>& ops, const ValueFlow& flow) {
  using enum Opcode;
  Values sums;
  for (const Op* op : ops) {
    if (!is_among(*op, {Reduce, Scan, Mma, MmaScaled, MmaAsync, For, While})) continue;
    std::ranges::copy_if(op->results.all(), std::back_inserter(sums),
                         [](const Value* result) { return is_float(result->dtype()); });
  }
  return flow.after(sums);
}

void note_rounding(const Value* value, Sensitivity& array) {
  if (is_float(value->dtype())) {
    const bool is_coarse =
        value->dtype() == DType::TF32 ||
        (value->op != nullptr && value->op->attributes.has("fast") && value->op->operands[0]->dtype() != DType::F32);
    array.rounded_to_bytes = std::min(array.rounded_to_bytes, is_coarse ? 2 : byte_width(value->dtype()));
  } else if (const Op* cast = value->made_by(Opcode::Cast)) {
    array.rounded_to_integer |= is_float(cast->operands[0]->dtype());
  }
}

}  // namespace

std::vector<Sensitivity> sensitivities(const Kernel& kernel) {
  const std::vector<Op*> ops = all_ops(*kernel.body);
  const ValueFlow flow(*kernel.body);
  const ValueFlow::Set steering = steering_values(ops, flow);
  const ValueFlow::Set summed = summed_values(ops, flow);
  std::vector<Sensitivity> found(kernel.body->arguments.size());
  std::vector<Values> written(found.size());
  for (const Op* op : ops) {
    if (!op->has(kWrites) || !Access::matches(*op)) continue;
    const Access access(*op);
    if (!kernel.is_parameter(access.view.base())) continue;
    const int array = access.view.base()->index;
    written[array].push_back(access.value());
    found[array].steers |= op->is(Opcode::Atomic) && steering.contains(op->result());
  }
  for (const Value* parameter : kernel.body->arguments.all()) {
    Sensitivity& each = found[parameter->index];
    if (parameter->type.kind != Kind::Pointer) each.steers = steering.contains(parameter);
    for (const Value* value : flow.before(written[parameter->index])) {
      if (summed.contains(value)) note_rounding(value, each);
    }
  }
  return found;
}

}  // namespace hocket
