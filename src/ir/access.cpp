#include "ir/access.hpp"

namespace hocket {

int Loop::add_carried(Value* initial, Value* next, const std::string& name) const {
  op.operands.push_back(initial);
  op.body().add_argument(initial->type, name);
  op.body().yield().operands.push_back(next);
  return op.add_result(initial->type, name)->index;
}

void Loop::erase_carried(int i) const {
  Values& yielded = op.body().yield().operands;
  op.operands.erase(op.operands.begin() + first_initial() + i);
  yielded.erase(yielded.begin() + first_next() + i);
  op.body().arguments.erase(first_argument() + i);
  op.results.erase(i);
}

}  // namespace hocket
