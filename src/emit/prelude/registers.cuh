// Arrays of registers. An operand that differs from element to element is passed as EACH(expression in i), or
// as each(tile). NVRTC optimizes every lambda and instantiation apart, so the fewer there are, the quicker it is.

#define EACH(...) [&](int i) __attribute__((always_inline)) { return __VA_ARGS__; }

namespace hk {

// Longer arrays cannot stay in registers anyway, and their loops stay rolled.
#define HK_PRAGMA(text) _Pragma(#text)
#define HK_FOR_BY(factor, i, count) \
  HK_PRAGMA(unroll((factor) ? (factor) : (count) <= 256 ? (count) + 1 : 1)) for (int i = 0; i < (count); ++i)
#define HK_FOR(i, count) HK_FOR_BY(0, i, count)

template <int kCount>
struct Words {
  u32 at[kCount];

  template <class T>
  HK_FN T element(int i) const {
    if constexpr (sizeof(T) == 8) return from_bits<T>(u64(at[2 * i + 1]) << 32 | at[2 * i]);
    else return from_bits<T>(at[i / (4 / sizeof(T))] >> (i % (4 / sizeof(T)) * 8 * sizeof(T)));
  }
};

// The bits of kCount elements, from number `first` on, as memory holds them.
template <int kCount, class F>
HK_FN auto words(F element, int first) {
  using T = decltype(element(0));
  Words<(kCount * sizeof(T) + 3) / 4> packed{};
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const Word<T> bits = to_bits(element(first + i));
    packed.at[i * sizeof(T) / 4] |= u32(bits) << (i * sizeof(T) % 4 * 8);
    if constexpr (sizeof(T) == 8) packed.at[2 * i + 1] = bits >> 32;
  }
  return packed;
}

template <class T, int kCount, bool kPacked = (sizeof(T) < 4 && !kSame<T, bool>)>
struct Tile {
  T cells[kCount];

  HK_FN T operator[](int i) const { return cells[i]; }
  HK_FN void set(int i, T value) { cells[i] = value; }
};

// Narrow elements share registers. They are set in order.
template <class T, int kCount>
struct Tile<T, kCount, true> {
  static constexpr int kPerCell = 4 / sizeof(T);
  u32 cells[(kCount + kPerCell - 1) / kPerCell];

  HK_FN T operator[](int i) const { return from_bits<T>(cells[i / kPerCell] >> (i % kPerCell * 8 * sizeof(T))); }
  HK_FN void set(int i, T value) {
    const u32 lower = i % kPerCell == 0 ? 0 : cells[i / kPerCell];
    cells[i / kPerCell] = lower | u32(to_bits(value)) << (i % kPerCell * 8 * sizeof(T));
  }
};

template <class Array>
struct Each {
  const Array& array;

  HK_FN auto operator()(int i) const { return array[i]; }
};

template <class Array>
HK_FN Each<Array> each(const Array& array) {
  return {array};
}

// Narrow elements, given a register at a time.
template <class T, class F>
struct Cells {
  F cell;

  HK_FN T operator()(int i) const {
    return from_bits<T>(cell(i / (4 / sizeof(T))) >> (i % (4 / sizeof(T)) * 8 * sizeof(T)));
  }
};

template <class T, class F>
HK_FN Cells<T, F> cells(F cell) {
  return {cell};
}

template <class T, int kCount>
HK_FN auto each(const Tile<T, kCount, true>& tile) {
  return cells<T>(each(tile.cells));
}

// Whole registers need no unpacking. `first` is a multiple of kCount.
template <int kCount, class T, class F>
HK_FN auto words(Cells<T, F> elements, int first) {
  constexpr int kBytes = kCount * sizeof(T);
  const int at = first * int(sizeof(T)) / 4;
  if constexpr (kBytes % 4 != 0) {
    return words<kCount>(EACH(elements(i)), first);
  } else if constexpr (kBytes == 16) {  // the commonest, without a loop to unroll
    return Words<4>{elements.cell(at), elements.cell(at + 1), elements.cell(at + 2), elements.cell(at + 3)};
  } else {
    Words<kBytes / 4> packed;
    HK_FOR(i, kBytes / 4) packed.at[i] = elements.cell(at + i);
    return packed;
  }
}

// Gives each half of a byte the low half of a byte of its own.
template <int kCount>
HK_FN Words<2 * kCount> spread_nibbles(Words<kCount> packed) {
  Words<2 * kCount> spread;
  HK_FOR(i, 2 * kCount) {
    const u32 pairs = __byte_perm(packed.at[i / 2], 0, i % 2 == 0 ? 0x4140 : 0x4342);
    spread.at[i] = pairs | pairs << 4;
  }
  return spread;
}

template <class T, int kCount, class F>
HK_FN Tile<T, kCount> from_cells(F cell) {
  Tile<T, kCount> made;
  HK_FOR(i, int(kCount * sizeof(T) / 4)) made.cells[i] = cell(i);
  return made;
}

template <int kCount, class T, int kAll, class F>
HK_FN void fill(Tile<T, kAll>& tile, int first, F element) {
  HK_FOR(i, kCount) tile.set(first + i, element(i));
}

// The same from the bits of the elements, as memory holds them. `first` is a multiple of kCount.
template <int kCount, class T, int kAll, bool kPacked, int kWords>
HK_FN void unpack(Tile<T, kAll, kPacked>& tile, int first, const Words<kWords>& packed) {
  const int at = first * int(sizeof(T)) / 4;
  if constexpr (kPacked && kCount * sizeof(T) == 16) {  // the commonest, without a loop to unroll
    u32* cells = tile.cells + at;
    cells[0] = packed.at[0], cells[1] = packed.at[1], cells[2] = packed.at[2], cells[3] = packed.at[3];
  } else if constexpr (kPacked && kCount * sizeof(T) % 4 == 0) {
    HK_FOR(i, int(kCount * sizeof(T) / 4)) tile.cells[at + i] = packed.at[i];
  } else {
    HK_FOR(i, kCount) tile.set(first + i, packed.template element<T>(i));
  }
}

template <int kCount, class F>
HK_FN auto tile(F element) {
  Tile<decltype(element(0)), kCount> made;
  fill<kCount>(made, 0, element);
  return made;
}

// A cast from f32, two elements to an instruction.
template <class T, int kCount, class F>
HK_FN Tile<T, kCount> narrowed(F element) {
  Tile<T, kCount> made;
  HK_FOR(i, kCount / 2) {
    const u32 pair = pack2<T>(element(2 * i), element(2 * i + 1));
    if constexpr (sizeof(T) == 2) made.cells[i] = pair;
    else made.cells[i / 2] = i % 2 == 0 ? pair : made.cells[i / 2] | pair << 16;
  }
  return made;
}

HK_FN f32 usual_quotient(f32 x, f32 y) {
  f32 inverse = reciprocal(y);
  inverse = fma(inverse, fma(-y, inverse, 1.f), inverse);
  const f32 guess = x * inverse;
  return ::copysignf(fma(inverse, fma(-y, guess, x), guess), guess);
}

// Correctly rounded quotients of f32. One `/` is a reciprocal, five multiply-adds and a branch for extreme operands,
// and those branches keep a thread's divisions from overlapping. Here a run shares its branch, equal divisors share
// their reciprocal, and a dividend of 0 is not extreme. Within these bounds nothing overflows and the remainder is
// exact.
template <int kCount, class X, class Y>
HK_FN Tile<f32, kCount> quotients(X dividend, Y divisor) {
  constexpr int kRun = 8;
  constexpr f32 kLeast = 0x1p-60f, kMost = 0x1p60f;
  const auto rank = [](f32 x) { return 2 * to_bits(x) - 1; };  // by size, but for 0, which comes last
  Tile<f32, kCount> made;
  HK_FOR(run, kCount / kRun) {
    const auto x = tile<kRun>(EACH(dividend(run * kRun + i))), y = tile<kRun>(EACH(divisor(run * kRun + i)));
    bool is_usual = true;
    HK_FOR(i, kRun) is_usual &= (abs(y[i]) >= kLeast) & (abs(y[i]) <= kMost);
    HK_FOR(i, kRun) is_usual &= (rank(x[i]) >= rank(kLeast)) & (abs(x[i]) <= kMost);
    if (__builtin_expect(is_usual, true)) {
      fill<kRun>(made, run * kRun, EACH(usual_quotient(x[i], y[i])));
    } else {
      fill<kRun>(made, run * kRun, EACH(x[i] / y[i]));
    }
  }
  return made;
}

// A function that has a short way, unless an element is rare. A run of elements shares its branch. The long way is
// there only once, in a loop through which the registers rotate.
template <int kCount, class X, class IsRare, class Short, class Long>
HK_FN auto mostly(X element, IsRare is_rare, Short short_way, Long long_way) {
  constexpr int kRun = kCount % 8 == 0 ? 8 : kCount % 4 == 0 ? 4 : 2;
  Tile<decltype(element(0)), kCount> made;
  HK_FOR(run, kCount / kRun) {
    auto x = tile<kRun>(EACH(element(run * kRun + i)));
    bool has_rare = false;
    HK_FOR(i, kRun) has_rare |= is_rare(x[i]);
    if (__builtin_expect(has_rare, false)) {
#pragma unroll 1
      for (int step = 0; step < kRun; ++step) x = tile<kRun>(EACH(i + 1 < kRun ? x[i + 1] : long_way(x[0])));
    } else {
      x = tile<kRun>(EACH(short_way(x[i])));
    }
    fill<kRun>(made, run * kRun, EACH(x[i]));
  }
  return made;
}

// Sines or cosines of f32. The library makes the same test, so NVVM drops its way for large angles from the short one.
template <int kCount, class X, class F>
HK_FN auto waves(X angle, F wave) {
  const auto is_large = [](f32 x) { return ::fabsf(x) >= 105615.f; };
  return mostly<kCount>(angle, is_large, [&](f32 x) { return is_large(x) ? x : wave(x); }, wave);
}

// Quotients or remainders by one integer. Within 32 bits and without signs, its reciprocal gives a quotient that is at
// most 1 short.
template <int kCount, bool kIsRemainder, class X, class T, class F>
HK_FN auto divided(X dividend, T divisor, F divide) {
  constexpr Word<T> kMost = kSame<T, i32> ? 0x7fffffff : 0xffffffff;
  const u32 y = divisor, reciprocal = 0xffffffff / ::max(y, 1U);
  const auto by_reciprocal = [&](u32 x) {
    const u32 guess = __umulhi(x, reciprocal), rest = x - guess * y;
    return T(kIsRemainder ? ::min(rest, rest - y) : guess + (rest >= y));
  };
  const auto is_rare = [&](T x) { return Word<T>(x | divisor) > kMost; };
  return mostly<kCount>(dividend, is_rare, by_reciprocal, [&](T x) { return divide(x, divisor); });
}

// A cast from 8-bit floats to 16-bit ones, which is exact.
template <class T, int kCount, class F>
HK_FN Tile<T, kCount> widened(F element) {
  Tile<T, kCount> made;
  HK_FOR(i, kCount / 2) {
    const auto low = element(2 * i), high = element(2 * i + 1);
    if constexpr (kSame<decltype(element(0)), e4m3> && __CUDA_ARCH__ >= 890) {
      // The instruction reads either half of a register, but only if it is given the register whole.
      const u32 four = i / 2 < kCount / 4 ? words<4>(element, i / 2 * 4).at[0] : words<2>(element, 2 * i).at[0];
      u16 halves[2];
      u32 pair;
      asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(four));
      asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(halves[i % 2]));
      made.cells[i] = kSame<T, f16> ? pair : pack2<T>(widen(f16{u16(pair)}), widen(f16{u16(pair >> 16)}));
    } else {
      made.cells[i] = pack2<T>(widen(low), widen(high));
    }
  }
  return made;
}

// Arithmetic on f16 or bf16, two elements to an instruction.
#define HK_PAIRS(name)                                                                                        \
  template <int kCount, class X, class Y>                                                                     \
  HK_FN auto name##_pairs(X x, Y y) {                                                                         \
    using T = decltype(x(0));                                                                                 \
    Tile<T, kCount> made;                                                                                     \
    HK_FOR(i, kCount / 2) {                                                                                   \
      const u32 a = words<2>(x, 2 * i).at[0], b = words<2>(y, 2 * i).at[0];                                   \
      if constexpr (kSame<T, f16>) asm(#name ".rn.f16x2 %0, %1, %2;" : "=r"(made.cells[i]) : "r"(a), "r"(b)); \
      else if constexpr (kHasHalfInstruction<0, T>)                                                           \
        asm(#name ".rn.bf16x2 %0, %1, %2;" : "=r"(made.cells[i]) : "r"(a), "r"(b));                           \
      else made.cells[i] = words<2>([&](int k) { return name(x(k), y(k)); }, 2 * i).at[0];                    \
    }                                                                                                         \
    return made;                                                                                              \
  }
HK_PAIRS(add)
HK_PAIRS(sub)
HK_PAIRS(mul)

template <int kCount, class X, class Y, class Z>
HK_FN auto fma_pairs(X x, Y y, Z z) {
  using T = decltype(x(0));
  Tile<T, kCount> made;
  HK_FOR(i, kCount / 2) {
    const u32 a = words<2>(x, 2 * i).at[0], b = words<2>(y, 2 * i).at[0], c = words<2>(z, 2 * i).at[0];
    if constexpr (kSame<T, f16>) asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(made.cells[i]) : "r"(a), "r"(b), "r"(c));
    else asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(made.cells[i]) : "r"(a), "r"(b), "r"(c));
  }
  return made;
}

// Element i is byte place(i) of the tile. One instruction makes each register whose bytes come from at most two.
template <int kCount, class T, int kAll, class F>
HK_FN Tile<T, kCount> permuted(const Tile<T, kAll>& tile, F place) {
  Tile<T, kCount> made;
  HK_FOR(i, kCount / 4) {
    const int a = place(4 * i), b = place(4 * i + 1), c = place(4 * i + 2), d = place(4 * i + 3);
    const int other = b / 4 != a / 4 ? b : c / 4 != a / 4 ? c : d;
    const auto nibble = [&](int at) { return at % 4 + (at / 4 == a / 4 ? 0 : 4); };
    const auto is_near = [&](int at) { return at / 4 == a / 4 || at / 4 == other / 4; };
    const u32 selector = nibble(a) | nibble(b) << 4 | nibble(c) << 8 | nibble(d) << 12;
    made.cells[i] = is_near(c) && is_near(d) ? __byte_perm(tile.cells[a / 4], tile.cells[other / 4], selector)
                                             : words<4>(EACH(tile[place(i)]), 4 * i).at[0];
  }
  return made;
}

template <class T, Bits<T>... kValues>
HK_FN T pick(int i) {
  static constexpr Bits<T> kTable[] = {kValues...};
  return from_bits<T>(kTable[i]);
}

// Emits nothing. It keeps the C++ compiler from moving a use or a definition across an asynchronous product.
template <class T, int kCount>
HK_FN void pin(Tile<T, kCount>& tile) {
  if constexpr (kSame<T, f32> && kCount % 8 == 0) {  // in fewer statements, which compile sooner
    HK_FOR(i, kCount / 8) {
      f32* c = tile.cells + 8 * i;
      asm volatile(""
                   : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]), "+f"(c[4]), "+f"(c[5]), "+f"(c[6]),
                     "+f"(c[7])::"memory");
    }
  } else {
    HK_FOR(i, int(sizeof(tile.cells) / sizeof(tile.cells[0]))) {
      auto& cell = tile.cells[i];
      if constexpr (kSame<T, f32>) asm volatile("" : "+f"(cell)::"memory");
      else if constexpr (kSame<T, tf32>) asm volatile("" : "+r"(cell.bits)::"memory");
      else asm volatile("" : "+r"(cell)::"memory");
    }
  }
}

template <class T>
HK_FN T opaque(T x) {
  asm("" : "+r"(x));
  return x;
}

// ptxas would share what is computed from a plain copy with what was computed before. It cannot know that `zero` is 0.
template <int kCount, class F>
HK_FN auto renew(F element, i32 zero) {
  using T = decltype(element(0));
  auto packed = words<kCount>(element, 0);
#pragma unroll
  for (u32& word : packed.at) asm volatile("add.u32 %0, %0, %1;" : "+r"(word) : "r"(zero));
  return tile<kCount>(EACH(packed.template element<T>(i)));
}

template <class T, class... Scalars>
HK_FN T same_as(T x, Scalars...) {
  return x;
}

template <class T>
HK_FN T shuffle_xor(T x, int bits) {
  return from_bits<T>(__shfl_xor_sync(0xffffffff, Word<T>(to_bits(x)), bits));
}

template <int kCount, class F>
HK_FN bool any(F holds) {
  bool some = false;
  HK_FOR(i, kCount) some |= holds(i);
  return __any_sync(0xffffffff, some);
}

template <int kCount, class F>
HK_FN void check(F holds, const char* message, const char* file, int line) {
  bool all = true;
  HK_FOR(i, kCount) all &= holds(i);
  if (!all) __assertfail(message, file, line, "", 1);
}

// The next value of a loop's counter, which may not overflow.
template <class T>
HK_FN T step_toward(T stop, T counter, T step) {
  return Word<T>(stop) - Word<T>(counter) > Word<T>(step) ? counter + step : stop;
}

}  // namespace hk
