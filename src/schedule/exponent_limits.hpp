// Two kernels may compute the same product, and count on the results to cancel in an exponent: the backward pass of
// attention subtracts the forward pass's log-sum-exp from scores of its own. A chain of fmas gives the same bits for
// any tile, and either way round. A faster product does not, and the last bit of a huge score overflows an exponential.
// So it may stand in for the chain only while its last bits move no exponent by much.
#pragma once

#include "analysis/memory.hpp"
#include "analysis/slopes.hpp"

namespace hocket {

class ExponentLimit {
 public:
  ExponentLimit(Op& product, const Uses& uses, const Memory& memory);

  [[nodiscard]] bool applies() const { return slopes_.has_unknown || !slopes_.known.empty(); }

  // Whether all that scales the result on its way to an exponent is known by the time of the product.
  [[nodiscard]] bool is_testable() const;

  // The tile, with an infinity for each element that is too large. It is the product's result, or that of a loop
  // around it.
  [[nodiscard]] Value* witness(Value* tile) const;

 private:
  Op& product_;
  const Memory& memory_;
  Slopes slopes_;
};

}  // namespace hocket
