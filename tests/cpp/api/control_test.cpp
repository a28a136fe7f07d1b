#include <random>

#include "support.hpp"

namespace {

using ct::Tile;

static_assert(!std::is_constructible_v<bool, Tile>, "`if (tile)` must not compile");
static_assert(!std::is_convertible_v<ct::Future, ct::TileLike>, "a future is not read without its wait");
static_assert(!std::is_copy_assignable_v<ct::Array>, "no loop carries an array");

TEST(Control, ALoopCarriesWhatItAssigns) {
  const auto fibonacci = [](Tile n) {
    Tile x = 0;
    Tile y = 1;
    for (const Tile step : ct::range(n)) x = std::exchange(y, x + y);
    return x;
  };
  EXPECT_EQ(evaluate(fibonacci, 0), Integers{0});
  EXPECT_EQ(evaluate(fibonacci, 1), Integers{1});
  EXPECT_EQ(evaluate(fibonacci, 10), Integers{55});
}

TEST(Control, VariablesThatHoldOneValueStayApart) {
  const auto compute = [](Tile n) {
    Tile changing = n;
    const Tile fixed = changing;
    for (const Tile k : ct::range(2, 9, 3)) changing += fixed * k;
    return ct::astile({changing, fixed}, ct::int32);
  };
  EXPECT_EQ(evaluate(compute, 10), (Integers{160, 10}));
}

TEST(Control, WhileTestsBeforeEachStep) {
  const auto collatz = [](Tile n) {
    Tile steps = 0;
    ct::while_([&] { return n != 1; },
               [&] {
                 ct::if_(n % 2, [&] { n = 3 * n + 1; }, [&] { n = ct::floordiv(n, 2); });
                 steps += 1;
               });
    return steps;
  };
  EXPECT_EQ(evaluate(collatz, 1), Integers{0});
  EXPECT_EQ(evaluate(collatz, 27), Integers{111});
}

TEST(Control, BothArmsCanGiveAVariableItsFirstValue) {
  const auto compute = [](Tile n) {
    Tile x;
    ct::if_(n > 0, [&] { x = ct::arange(2, ct::int32); }, [&] { x = ct::full({2}, n, ct::int32); });
    return x;
  };
  EXPECT_EQ(evaluate(compute, 1), (Integers{0, 1}));
  EXPECT_EQ(evaluate(compute, -4), (Integers{-4, -4}));
}

// One random program, run on plain integers and recorded on tiles.
template <class Number>
class RandomProgram {
 public:
  RandomProgram(unsigned seed, Number n) : seed_(seed), variables_{n, 1, 2, n} {}

  Number run() {
    statements(seed_, 3);
    return ((variables_[0] * 1009 + variables_[1]) * 101 + variables_[2]) * 11 + variables_[3];
  }

 private:
  void statements(unsigned seed, int depth) {
    std::minstd_rand random(seed);
    for (int count = 0; count < 3; ++count) {
      Number& x = variables_[random() % 4];
      Number& y = variables_[random() % 4];
      const unsigned inner = random();
      const auto body = [&](unsigned salt) { return [=, this] { statements(inner + salt, depth - 1); }; };
      switch (random() % (depth > 0 ? 5 : 3)) {
        case 0: x = (x * 3 + y + 1) % 97; break;
        case 1: x = y; break;
        case 2: std::swap(x, y); break;
        case 3: branch(x % 2, body(0), body(7919)); break;
        default: repeat(y % 3, body(0));
      }
    }
  }

  static void branch(int test, const ct::Body& then, const ct::Body& otherwise) { test != 0 ? then() : otherwise(); }
  static void branch(const Tile& test, const ct::Body& then, const ct::Body& otherwise) {
    ct::if_(test, then, otherwise);
  }
  static void repeat(int count, const ct::Body& body) {
    for (int k = 0; k < count; ++k) body();
  }
  static void repeat(const Tile& count, const ct::Body& body) {
    for (const Tile k : ct::range(count)) body();
  }

  unsigned seed_;
  std::array<Number, 4> variables_;
};

TEST(Control, TilesBehaveAsPlainVariablesDo) {
  for (unsigned seed = 1; seed <= 200; ++seed) {
    const int n = static_cast<int>(seed % 13);
    EXPECT_EQ(evaluate([&](Tile x) { return RandomProgram(seed * 7907, x).run(); }, n),
              Integers{RandomProgram(seed * 7907, n).run()})
        << seed;
  }
}

TEST(Control, ACarriedVariableKeepsItsType) {
  const int line = __LINE__ + 4;
  const auto error = error_in<ct::TileTypeError>([](ct::Array x, Tile n) {
    Tile total = 0;
    for (const Tile k : ct::range(n)) {
      total += ct::load(x, {k}, {8});
    }
  });
  EXPECT_EQ(error.line, line);
  EXPECT_TRUE(says(error, "holds an int32 scalar before the loop, but a float32 tile of shape (8,) at the end"));
  EXPECT_TRUE(says(error_in<ct::TileTypeError>([](ct::Array, Tile n) { ct::if_(n, [&] { n = 0.5; }); }),
                   "a float32 scalar if the condition holds, but an int32 scalar if not"));
}

TEST(Control, WhatCannotBeRecordedIsRefused) {
  const int line = __LINE__ + 2;
  const auto left = error_in<ct::TileSyntaxError>([](ct::Array, Tile n) {
    for (const Tile k : ct::range(n)) break;
  });
  EXPECT_EQ(left.line, line);
  EXPECT_TRUE(says(left, "a break, a return or an exception has left this body"));

  EXPECT_TRUE(says(error_in<ct::TileSyntaxError>([](ct::Array, Tile n) {
                     std::optional<Tile> total = n;
                     for (const Tile k : ct::range(n)) total.emplace(*total + k);
                   }),
                   "a tile is destroyed in a loop"));
  EXPECT_TRUE(says(error_in<ct::TileTypeError>([](ct::Array x, Tile n) {
                     std::optional<Tile> last;
                     for (const Tile k : ct::range(n)) last = k;
                     ct::store(x, {0}, *last);
                   }),
                   "declared in a loop, a branch or a role that has ended"));
  EXPECT_TRUE(says(error_in<ct::TileTypeError>([](ct::Array x, Tile n) {
                     Tile sometimes;
                     ct::if_(n, [&] { sometimes = 1; });
                     ct::store(x, {0}, sometimes);
                   }),
                   "holds nothing here, or only on some paths"));
  EXPECT_TRUE(says(error_in<ct::TileTypeError>([](ct::Array x, Tile) { ct::if_(ct::load(x, {0}, {4}) > 0, [] {}); }),
                   "a condition must be a scalar"));
}

TEST(Control, TilesLiveOnlyInTheirKernel) {
  const auto outside = error_of<ct::TileSyntaxError>([] { ct::bid(0); });
  EXPECT_EQ(outside.line, __LINE__ - 1);
  EXPECT_TRUE(says(outside, "only in a kernel"));

  Tile kept;
  evaluate([&](Tile n) { return kept = n; });
  EXPECT_TRUE(says(error_of<ct::TileTypeError>([&] { evaluate([&](Tile n) { return n + kept; }); }), "another kernel"));
  EXPECT_TRUE(says(error_of<ct::TileSyntaxError>([&] { (void)kept.shape(); }), "only in a kernel"));
}

}  // namespace
