#include <numeric>

#include "support.hpp"

namespace {

using ct::Tile;

// The consumer answers each row with its sum, and the producer stores that. So one `get` must precede its `put`.
const auto row_sums = ct::kernel("row_sums", {"x", "out"}, [](ct::Array x, ct::Array out) {
  const ct::Channel rows = ct::channel(2, {.name = "rows"});
  const ct::Channel sums = ct::channel(1, {.items = {{{}, ct::float32}}});
  ct::role("producer", [&] {
    for (const Tile k : ct::range(x.shape(0))) {
      rows.put({ct::load_at_async(x, {k, 0}, {1, 64}).permute({1, 0}).reshape({64})});
      ct::store(out, {k}, sums.get());
      sums.consumed();
    }
  });
  ct::role("consumer", {.warp_groups = 2}, [&] {
    for (const Tile k : ct::range(x.shape(0))) {
      const Tile row = ct::copy(rows.get());
      rows.consumed();
      ct::turn([&] { sums.put({ct::sum(row)}); });
    }
  });
});

TEST(Temporal, RolesMeetThroughChannels) {
  Floats x(3 * 64);
  std::iota(x.begin(), x.end(), 0);
  Floats interpreted(3);
  ct::interpret({1}, row_sums, {array_over(x, {3, 64}), array_over(interpreted)});
  EXPECT_EQ(interpreted, (Floats{2016, 6112, 10208}));
}

TEST(Temporal, RolesTakeAlternateBlocks) {
  const auto alternate = ct::kernel("alternate", [](ct::Array out) {
    const ct::Channel numbers = ct::channel(2);
    ct::role("dealer", [&] {
      for (const auto [x, y, z] : ct::blocks()) numbers.put({x});
    });
    for (const int parity : {0, 1}) {
      ct::role("player" + std::to_string(parity), [&] {
        for (const auto [count, block] : ct::enumerate(ct::blocks())) {
          const Tile x = block[0];
          const auto play = [&] {
            ct::store(out, {x}, numbers.get() * 10 + parity);
            numbers.consumed();
          };
          ct::if_(count % 2 == parity, play, [&] { numbers.skip(); });
        }
      });
    }
  });
  Integers out(5);
  ct::emulate({5}, alternate, {array_over(out)}, {.sms = 1});
  EXPECT_EQ(out, (Integers{0, 11, 20, 31, 40}));
}

TEST(Temporal, ALoadCanBeWaitedForWhereItStarts) {
  Floats x{1, 2, 3, 4};
  const auto reverse = ct::kernel("reverse", [](ct::Array array) {
    ct::role("alone", {.warps = 1}, [&] {
      const ct::Future loading = ct::gather_async(array, {3 - ct::arange(4, ct::int32)});
      EXPECT_EQ(loading.shape(), ct::Shape{4});
      EXPECT_EQ(loading.dtype(), ct::float32);
      ct::store(array, {0}, loading.wait());
    });
  });
  ct::interpret({1}, reverse, {array_over(x)});
  EXPECT_EQ(x, (Floats{4, 3, 2, 1}));
}

TEST(Temporal, TheCheckerRefutesADeadlockAtItsLine) {
  const int line = __LINE__ + 6;
  const auto starved = ct::kernel("starved", [](ct::Scalar<int> n) {
    const ct::Channel signals = ct::channel(1);
    ct::role("sender", [&] { signals.put(); });
    ct::role("receiver", [&] {
      for (const Tile k : ct::range(n)) {
        signals.get<0>();
        signals.consumed();
      }
    });
  });
  const auto error = error_of<ct::TileProtocolError>([&] { ct::compile(starved, {1}, {.target = "sm_90a"}); });
  EXPECT_TRUE(says(error, "deadlock"));
  EXPECT_TRUE(says(error, "temporal_test.cpp:" + std::to_string(line)));
}

TEST(Temporal, MisuseIsRefused) {
  EXPECT_TRUE(says(error_in<ct::TileSyntaxError>([](ct::Array, Tile n) { ct::role("one", [&] { n += 1; }); }),
                   "a role cannot assign a variable that is declared outside it"));
  EXPECT_TRUE(says(error_in<ct::TileSyntaxError>([](ct::Array, Tile n) {
                     for (const auto [x, y, z] : ct::blocks()) n += x;
                   }),
                   "the loop over blocks cannot assign"));
  EXPECT_TRUE(says(error_in<ct::TileTypeError>([](ct::Array, Tile) { ct::channel(1, {.name = "early"}).get(); }),
                   "nothing has said yet what `early` carries"));
  EXPECT_TRUE(says(error_in<ct::TileTypeError>([](ct::Array, Tile n) {
                     const ct::Channel pairs = ct::channel(1);
                     pairs.put({n, n});
                     pairs.get();
                   }),
                   "use get<2>()"));
  EXPECT_TRUE(says(
      error_in<ct::TileTypeError>([](ct::Array, Tile n) { ct::channel(1, {.items = {{{}, ct::float32}}}).put({n}); }),
      "differ in number, dtype or shape"));
  EXPECT_TRUE(says(error_in<ct::TileTypeError>([](ct::Array x, Tile) { ct::load_async(x, {0}, {8}); }), "is dropped"));
  EXPECT_TRUE(says(error_in<ct::TileTypeError>([](ct::Array x, Tile) {
                     ct::load_async(x, {0}, {8}, {.memory_order = ct::MemoryOrder::Acquire});
                   }),
                   "cannot have a memory order"));
}

}  // namespace
