#include "lower/casts.hpp"

#include <algorithm>

namespace hocket {
namespace {

constexpr std::int64_t kLargestExactInF32 = 1 << 24;

// The floats from `first` to twice that are the integers, and their encodings count up from `bits`.
struct Binade {
  std::int64_t first;
  std::int64_t bits;
};

constexpr Binade kOfF16{1024, 0x6400};
constexpr Binade kOfBF16{128, 0x4300};

}  // namespace

Value* cast_integers_to_halves(Thread& thread, const Op& cast, Value* registers, const Fact& fact) {
  const DType from = registers->dtype();
  const DType to = cast.result()->dtype();
  if (!is_integer(from) || from == DType::U64 || (to != DType::F16 && to != DType::BF16)) return nullptr;
  if (!cast.attributes.empty() || registers->type.size() % 2 != 0) return nullptr;

  // Integers that fit the binade need no conversion: they are put in its fraction, and the rest is subtracted.
  const Binade binade = to == DType::F16 ? kOfF16 : kOfBF16;
  const std::int64_t lowest = std::min<std::int64_t>(fact.min, 0);
  if (lowest > -binade.first && fact.max < binade.first + lowest) {
    Value* bits =
        thread.apply(lowest == 0 ? Opcode::Or : Opcode::Add, thread.cast(registers, DType::U16), binade.bits - lowest);
    return thread.apply(Opcode::Sub, {thread.value(Opcode::Bitcast, {bits}, bits->type.with(to)),
                                      thread.real(to, static_cast<double>(binade.first - lowest))});
  }
  // A byte's low seven bits go in the fraction. Its sign doubles what is subtracted, by landing in the exponent.
  if (from == DType::I8 && to == DType::BF16) {
    const auto with_bits = [&](std::int64_t mask) {
      Value* bits = thread.cast(thread.bitcast(registers, DType::U8), DType::U16);
      return thread.bitcast(thread.apply(Opcode::Or, thread.apply(Opcode::And, bits, mask), binade.bits), to);
    };
    return thread.apply(Opcode::Sub, {with_bits(0x7f), with_bits(0x80)});
  }
  // Two casts round once if the first is exact. Integers that f32 cannot hold lie beyond the range of f16.
  const bool rounds_once = to == DType::F16 || (fact.min >= -kLargestExactInF32 && fact.max <= kLargestExactInF32);
  return rounds_once ? thread.cast(thread.cast(registers, DType::F32), to) : nullptr;
}

}  // namespace hocket
