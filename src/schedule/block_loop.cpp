#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "analysis/dependence.hpp"
#include "ir/rewrite.hpp"
#include "schedule/schedule.hpp"

namespace hocket {
namespace {

// traffic[p][q] is the size of the tiles whose address changes along grid axis p but not along q.
using Traffic = std::array<std::array<double, 3>, 3>;

Traffic traffic_of(Kernel& kernel) {
  Traffic traffic{};
  for (const Op* load : all_ops(*kernel.body, Opcode::LoadAsync)) {
    std::array<bool, 3> moves{};
    for (const Op* op : backward_slice(load->operands).ops) {
      if (op->is(Opcode::BlockId)) moves[op->attributes.integer("axis")] = true;
    }
    for (int p = 0; p < 3; ++p) {
      for (int q = 0; q < 3; ++q)
        traffic[p][q] += moves[p] && !moves[q] ? static_cast<double>(load->result()->type.bytes()) : 0;
    }
  }
  return traffic;
}

// S blocks that lie h high and S / h wide read h * down + S / h * across, which is least where the two are equal.
Attributes band_order(Kernel& kernel, const Target& target, Remarks& remarks) {
  const Traffic traffic = traffic_of(kernel);
  for (int p = 0; p < 3; ++p) {
    for (int q = p + 1; q < 3; ++q) {
      if (traffic[p][q] == 0 || traffic[q][p] == 0) continue;
      const double ideal = std::sqrt(target.typical_sms * traffic[q][p] / traffic[p][q]);
      const std::int64_t height = std::int64_t{1} << std::clamp(std::lround(std::log2(ideal)), 0L, 6L);
      remarks.chose({}, fmt::format("blocks run in bands of {} along grid axis {}, swept along axis {}", height, p, q));
      return {{"band", height}, {"band_axis", p}, {"sweep_axis", q}};
    }
  }
  return {};
}

}  // namespace

void add_block_loop(Kernel& kernel, const Target& target, Remarks& remarks) {
  kernel.level = kTemporal;
  remarks.chose({}, "persistent: resident blocks loop over the grid");
  Region& body = *kernel.body;
  Op& loop = Inserter::at_start(body, kernel.location).op(Opcode::Blocks, {}, {}, band_order(kernel, target, remarks));
  Region& inner = loop.add_region();
  for (const char* name : {"x", "y", "z"}) inner.add_argument(Type::scalar(DType::I32), std::string("block_") + name);
  Op& end = Inserter::at_end(inner).op(Opcode::Yield);
  while (body.ops.size() > 2) move_before(*std::next(loop.position), end);

  Uses uses(inner);
  for (const Op* id : all_ops(inner, Opcode::BlockId)) {
    Value* coordinate = inner.arguments[id->attributes.integer("axis")];
    if (!id->result()->name.empty()) coordinate->name = id->result()->name;
    uses.replace(id->result(), coordinate);
  }
  remove_dead_code(kernel);
}

}  // namespace hocket
