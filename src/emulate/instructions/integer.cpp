// Integer arithmetic, logic and bit fields.
#include <algorithm>
#include <bit>

#include "emulate/instructions/lanewise.hpp"

namespace hocket::emulate {
namespace {

using Bits = uint64_t;
using Wide = __int128_t;

Wide widen(Type type, Bits value) {
  return type.is_signed() ? Wide{static_cast<int64_t>(type.extend(value))} : Wide{type.extend(value)};
}

Bits low_bits(Bits count) { return count >= 64 ? ~Bits{0} : (Bits{1} << count) - 1; }
Bits shift_amount(Bits operand) { return static_cast<uint32_t>(operand); }

enum class Part : uint8_t { Low, High, Whole };

Bits multiply(Type type, Part part, Bits a, Bits b) {
  if (part != Part::High) return type.extend(a) * type.extend(b);
  return static_cast<__uint128_t>(widen(type, a)) * static_cast<__uint128_t>(widen(type, b)) >> type.bits;
}

// The instructions that use the carry flag: `terms` gives two numbers to add, or to subtract with a borrow.
template <size_t kSources, typename Terms>
Action with_carry(Decoder& d, Type type, int sign, bool takes_carry, Terms terms) {
  const bool gives_carry = d.take("cc");
  const Row result = d.result();
  std::array<Row, 3> sources{};
  for (size_t i = 0; i < kSources; ++i) sources[i] = d.source();
  return [=](Warp& warp) {
    for (const int lane : warp.active) {
      const auto [x, y] = terms(warp[sources[0]][lane], warp[sources[1]][lane], warp[sources[2]][lane]);
      const Wide sum = type.truncate(x) + sign * (Wide{type.truncate(y)} + (takes_carry && warp.carry.has(lane)));
      warp[result][lane] = static_cast<Bits>(sum);
      if (!gives_carry) continue;
      warp.carry = warp.carry - Lanes::only(lane);
      if (sum >> type.bits != 0) warp.carry |= Lanes::only(lane);
    }
  };
}

template <int kSign, bool kTakesCarry>
Action add(Decoder& d) {
  const Type type = d.type();
  if (kTakesCarry || d.has("cc")) {
    return with_carry<2>(d, type, kSign, kTakesCarry, [](Bits a, Bits b, Bits) { return std::pair(a, b); });
  }
  if (d.take("sat")) {
    return lanewise<2>(d, [=](Bits a, Bits b) {
      return static_cast<Bits>(
          std::clamp<Wide>(widen(type, a) + kSign * widen(type, b), type.smallest(), type.largest()));
    });
  }
  constexpr auto kSum = [](Bits a, Bits b) { return a + kSign * b; };
  if (type.count == 1) return lanewise<2>(d, kSum);
  return lanewise<2>(d, [=](Bits a, Bits b) { return elementwise(type, kSum, a, b); });
}

Part part(Decoder& d) { return static_cast<Part>(d.choose({"lo", "hi", "wide"})); }

Action mul(Decoder& d) {
  return lanewise<2>(d, [type = d.type(), part = part(d)](Bits a, Bits b) { return multiply(type, part, a, b); });
}

template <bool kTakesCarry>
Action mad(Decoder& d) {
  const Type type = d.type();
  const auto terms = [type, part = part(d)](Bits a, Bits b, Bits c) {
    return std::pair(multiply(type, part, a, b), c);
  };
  if (kTakesCarry || d.has("cc")) return with_carry<3>(d, type, 1, kTakesCarry, terms);
  return lanewise<3>(d, [=](Bits a, Bits b, Bits c) { return terms(a, b, c).first + c; });
}

template <size_t kSources>
Action mul24(Decoder& d) {
  const Type narrow = {d.type().kind, 24};
  const int shift = d.choose({"lo", "hi"}) == 0 ? 0 : 16;
  return lanewise<kSources>(
      d, [=](Bits a, Bits b, auto... c) { return ((narrow.extend(a) * narrow.extend(b) >> shift) + ... + c); });
}

// PTX leaves division by zero to the machine.
template <bool kRemainder>
Action divide(Decoder& d) {
  return lanewise<2>(d, [type = d.type()](Bits a, Bits b) {
    const Wide x = widen(type, a);
    const Wide y = widen(type, b);
    return y == 0 ? ~Bits{0} : static_cast<Bits>(kRemainder ? x % y : x / y);
  });
}

template <bool kLargest>
Action extreme(Decoder& d) {
  return lanewise<2>(d, [type = d.type(), relu = d.take("relu")](Bits a, Bits b) {
    const auto choose = [=](Bits x, Bits y) {
      const Bits chosen = type.less(x, y) == kLargest ? y : x;
      return relu && type.less(chosen, 0) ? 0 : chosen;
    };
    return elementwise(type, choose, a, b);
  });
}

Action shift_left(Decoder& d) {
  d.type();
  return lanewise<2>(d, [](Bits a, Bits b) { return shift_amount(b) >= 64 ? 0 : a << shift_amount(b); });
}

Action shift_right(Decoder& d) {
  return lanewise<2>(d, [type = d.type()](Bits a, Bits b) {
    return static_cast<Bits>(widen(type, a) >> std::min<Bits>(shift_amount(b), 64));
  });
}

Bits clamp_or_wrap(bool clamps, Bits count) { return clamps ? std::min<Bits>(shift_amount(count), 32) : count % 32; }

Action funnel_shift(Decoder& d) {
  const Type type = d.type();
  const bool left = d.choose({"l", "r"}) == 0;
  const bool clamps = d.choose({"clamp", "wrap"}) == 0;
  return lanewise<3>(d, [=](Bits low, Bits high, Bits count) {
    const Bits both = high << 32 | type.truncate(low);
    return left ? both << clamp_or_wrap(clamps, count) >> 32 : both >> clamp_or_wrap(clamps, count);
  });
}

Action extract_field(Decoder& d) {
  return lanewise<3>(d, [type = d.type()](Bits a, Bits start, Bits length) -> Bits {
    length &= 0xff;
    if (length == 0) return 0;
    const Type field = {type.kind, static_cast<uint8_t>(std::min<Bits>(length, 64))};
    return field.extend(static_cast<Bits>(widen(type, a) >> std::min<Bits>(start & 0xff, 64)));
  });
}

Action insert_field(Decoder& d) {
  d.type();
  return lanewise<4>(d, [](Bits field, Bits base, Bits start, Bits length) {
    start &= 0xff;
    if (start >= 64) return base;
    const Bits mask = low_bits(length & 0xff) << start;
    return (base & ~mask) | (field << start & mask);
  });
}

Action find_leading_bit(Decoder& d) {
  return lanewise<1>(d, [type = d.type(), from_top = d.take("shiftamt")](Bits a) -> Bits {
    const auto width = static_cast<Bits>(std::bit_width(type.truncate(type.less(a, 0) ? ~a : a)));
    return from_top && width != 0 ? type.bits - width : width - 1;
  });
}

Action reverse_bits(Decoder& d) {
  return lanewise<1>(d, [type = d.type()](Bits a) {
    Bits reversed = 0;
    for (int bit = 0; bit < type.bits; ++bit) reversed = reversed << 1 | (a >> bit & 1);
    return reversed;
  });
}

Action permute_bytes(Decoder& d) {
  return lanewise<3>(d, [type = d.type()](Bits low, Bits high, Bits selectors) {
    const Bits both = high << 32 | type.truncate(low);
    Bits result = 0;
    for (int i = 0; i < 4; ++i, selectors >>= 4) {
      const Bits byte = both >> selectors % 8 * 8 & 0xff;
      result |= ((selectors & 8) != 0 ? (byte >> 7) * 0xff : byte) << 8 * i;
    }
    return result;
  });
}

Action lookup_table(Decoder& d) {
  d.type();
  return lanewise<4>(d, [](Bits a, Bits b, Bits c, Bits table) {
    Bits result = 0;
    for (int row = 0; row < 8; ++row) {
      if ((table >> row & 1) != 0)
        result |= ((row & 4) != 0 ? a : ~a) & ((row & 2) != 0 ? b : ~b) & ((row & 1) != 0 ? c : ~c);
    }
    return result;
  });
}

Action extend_field(Decoder& d) {
  return lanewise<2>(d, [type = d.type(), clamps = d.choose({"clamp", "wrap"}) == 0](Bits a, Bits count) {
    const auto bits = static_cast<uint8_t>(clamp_or_wrap(clamps, count));
    return bits == 0 ? 0 : Type{type.kind, bits}.extend(a);
  });
}

Action bit_mask(Decoder& d) {
  d.type();
  return lanewise<2>(d, [clamps = d.choose({"clamp", "wrap"}) == 0](Bits start, Bits length) {
    return low_bits(clamp_or_wrap(clamps, length)) << clamp_or_wrap(clamps, start);
  });
}

// dp4a multiplies four bytes by four bytes, and dp2a two halves by two of the bytes.
template <int kTerms>
Action dot_product(Decoder& d) {
  const Type left = {d.type().kind, 32 / kTerms};
  const Type right = {d.type().kind, 8};
  const int first = kTerms == 2 && d.choose({"lo", "hi"}) == 1 ? 2 : 0;
  return lanewise<3>(d, [=](Bits a, Bits b, Bits sum) {
    for (int i = 0; i < kTerms; ++i) sum += left.extend(left.element(a, i)) * right.extend(right.element(b, first + i));
    return sum;
  });
}

// An instruction whose only modifier is its type.
template <size_t kSources, auto kFunction>
Action plain(Decoder& d) {
  return lanewise<kSources>(d, [type = d.type()](auto... operands) -> Bits { return kFunction(type, operands...); });
}

}  // namespace

const Opcodes& integer_opcodes() {
  static const Opcodes kOpcodes = {
      {"add", add<1, false>},
      {"addc", add<1, true>},
      {"sub", add<-1, false>},
      {"subc", add<-1, true>},
      {"mul", mul},
      {"mad", mad<false>},
      {"madc", mad<true>},
      {"mul24", mul24<2>},
      {"mad24", mul24<3>},
      {"div", divide<false>},
      {"rem", divide<true>},
      {"min", extreme<false>},
      {"max", extreme<true>},
      {"dp4a", dot_product<4>},
      {"dp2a", dot_product<2>},
      {"shl", shift_left},
      {"shr", shift_right},
      {"shf", funnel_shift},
      {"bfe", extract_field},
      {"bfi", insert_field},
      {"bfind", find_leading_bit},
      {"brev", reverse_bits},
      {"bmsk", bit_mask},
      {"szext", extend_field},
      {"prmt", permute_bytes},
      {"lop3", lookup_table},
      {"neg", plain<1, [](Type, Bits a) { return -a; }>},
      {"abs", plain<1, [](Type type, Bits a) { return type.less(a, 0) ? -a : a; }>},
      {"sad", plain<3, [](Type type, Bits a, Bits b, Bits c) { return c + (type.less(a, b) ? b - a : a - b); }>},
      {"and", plain<2, [](Type, Bits a, Bits b) { return a & b; }>},
      {"or", plain<2, [](Type, Bits a, Bits b) { return a | b; }>},
      {"xor", plain<2, [](Type, Bits a, Bits b) { return a ^ b; }>},
      {"not", plain<1, [](Type, Bits a) { return ~a; }>},
      {"cnot", plain<1, [](Type type, Bits a) { return type.truncate(a) == 0; }>},
      {"popc", plain<1, [](Type type, Bits a) { return std::popcount(type.truncate(a)); }>},
      {"clz", plain<1, [](Type type, Bits a) { return type.bits - std::bit_width(type.truncate(a)); }>},
  };
  return kOpcodes;
}

}  // namespace hocket::emulate
