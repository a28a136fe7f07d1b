#include "emulate/instructions/reduction.hpp"

#include <cmath>

#include "emulate/instructions/lanewise.hpp"

namespace hocket::emulate {
namespace {

uint64_t reduce_floats(Reduction reduction, Type type, uint64_t old, uint64_t operand) {
  const double a = decode(type.format, old);
  const double b = decode(type.format, operand);
  return encode(type.format, reduction == Reduction::Min   ? std::fmin(a, b)
                             : reduction == Reduction::Max ? std::fmax(a, b)
                                                           : a + b);
}

}  // namespace

Reduction take_reduction(Decoder& decoder) {
  return static_cast<Reduction>(decoder.choose({"add", "min", "max", "and", "or", "xor", "inc", "dec", "exch"}));
}

uint64_t reduce(Reduction reduction, Type type, uint64_t old, uint64_t operand) {
  if (type.is_float() && reduction != Reduction::Exchange) {
    return elementwise(
        type, [=](uint64_t a, uint64_t b) { return reduce_floats(reduction, type, a, b); }, old, operand);
  }
  switch (reduction) {
    case Reduction::Add: return old + operand;
    case Reduction::Min: return type.less(operand, old) ? operand : old;
    case Reduction::Max: return type.less(old, operand) ? operand : old;
    case Reduction::And: return old & operand;
    case Reduction::Or: return old | operand;
    case Reduction::Xor: return old ^ operand;
    case Reduction::Increment: return type.less(old, operand) ? old + 1 : 0;
    case Reduction::Decrement: return type.truncate(old) == 0 || type.less(operand, old) ? operand : old - 1;
    case Reduction::Exchange: break;
  }
  return operand;
}

}  // namespace hocket::emulate
