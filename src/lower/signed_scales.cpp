#include "lower/signed_scales.hpp"

namespace hocket {
namespace {

constexpr std::int64_t kScaleSign = 0x80;

// The sizes of the scales whose sign bit is `sign`, and 0 for the others.
Value* sizes_with_sign(Thread& thread, Value* scales, Value* sign) {
  Value* codes = thread.apply(Opcode::Xor, {thread.bitcast(scales, DType::U8), thread.cast(sign, DType::U8)});
  Value* zero = thread.constant(DType::U8, 0);
  return thread.bitcast(thread.apply(Opcode::Select, {thread.apply(Opcode::Lt, codes, kScaleSign), codes, zero}),
                        DType::E4M3);
}

// Rounds 0 to 3 take the signs ++, +-, -- and -+. Each negates the sum, so that every other one subtracts.
Value* multiply_by_signs(Thread& thread, Value* sum, const Values& scales, const ScaledProduct& multiply) {
  const auto round = [&](const Values& arguments) {
    Values sizes;
    for (const int side : {0, 1}) {
      Value* is_negative = thread.apply(Opcode::And, thread.apply(Opcode::Add, arguments[0], side), 2);
      sizes.push_back(sizes_with_sign(thread, scales[side], thread.apply(Opcode::Mul, is_negative, kScaleSign / 2)));
    }
    return Values{thread.apply(Opcode::Neg, {multiply(arguments[1], sizes)})};
  };
  Op& rounds = thread.for_loop(thread.i32(0), thread.i32(4), thread.i32(1), {sum}, round);
  rounds.attributes.set("unroll", 1);
  return rounds.result();
}

}  // namespace

Value* with_signs_of_scales(Thread& thread, Value* sum, const Values& scales, const ScaledProduct& multiply) {
  if (scales.empty() || scales[0]->dtype() != DType::E4M3) return multiply(sum, scales);
  Value* is_negative = thread.apply(Opcode::Lt, thread.bitcast(thread.join(scales), DType::I8), 0);
  return thread
      .branch(
          thread.value(Opcode::Any, {is_negative}, Type::scalar(DType::Bool)),
          [&] { return Values{multiply_by_signs(thread, sum, scales, multiply)}; },
          [&] { return Values{multiply(sum, scales)}; })
      .result();
}

}  // namespace hocket
