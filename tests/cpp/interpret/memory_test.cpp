#include <numeric>
#include <random>

#include "harness.hpp"

namespace hocket {
namespace {

using Integers = std::vector<std::int32_t>;

// %p points to 0, 1, ... 11. %v is rows 1 and 2, and the first three columns, of that as a 3 x 4 matrix.
class Matrix : public testing::Test {
 protected:
  Matrix() {
    std::iota(data.begin(), data.end(), 0);
    launch.pass("p", "i32", data);
  }

  static std::string with_view(const std::string& body) {
    return "%v = view %p, i32(1), i32(0), i32(2), i32(3), i64(4), i32(1) : view<i32>\n" + body;
  }
  std::string result_of(const std::string& body) {
    return launch.run(with_view(body) + "\nprint %r {format = \"%d\"}");
  }

  Integers data = Integers(12);
  TestLaunch launch;
};

TEST_F(Matrix, LoadsPadAtTheViewsOwnEdges) {
  EXPECT_EQ(result_of("%r = load %v, i32(-1), i32(2), bool(1), i32(-1) {axes = [0, 1]} : i32[3, 2]"),
            "[[-1, -1], [6, -1], [10, -1]]");
  EXPECT_EQ(result_of("%r = load %v, i32(0), i32(0), bool(1), i32(0) {axes = [1, 0]} : i32[2, 2]"), "[[4, 8], [5, 9]]");
  EXPECT_EQ(result_of(R"(
    %rows = table {values = [1, 0, -1, 0]} : i64[4]
    %mask = table {values = [1, 1, 1, 0]} : bool[4]
    %padding = iota : i32[4]
    %r = load %v, %rows, i32(0), %mask, %padding {axes = [-1, 0]} : i32[4])"),
            "[8, 5, 2, 3]");
}

TEST_F(Matrix, OnlyUndeterminedPaddingIsPoisoned) {
  const std::string load = "%r = load %v, i32(0), i32(2), bool(1), i32(0) {axes = [-1, 0]";
  EXPECT_EQ(result_of(load + ", undetermined} : i32[2]"), "[6, 0]");
  launch.options.poison_padding = true;
  EXPECT_EQ(result_of(load + ", undetermined} : i32[2]"), "[6, 1515870810]");
  EXPECT_EQ(result_of(load + "} : i32[2]"), "[6, 0]");
}

TEST_F(Matrix, StoresDropDeadElements) {
  launch.run(with_view("store %v, i32(1), i32(1), bool(1), i32[2, 4](-1) {axes = [0, 1]}"));
  EXPECT_EQ(data, (Integers{0, 1, 2, 3, 4, 5, 6, 7, 8, -1, -1, 11}));
}

TEST_F(Matrix, AtomicsGiveTheOldElements) {
  const auto atomic = [&](const std::string& operation, const std::string& values) {
    return result_of("%columns = table {values = [0, 0, 7]} : i32[3]\n%r = atomic %v, i32(0), %columns, bool(1), " +
                     values + " {op = \"" + operation +
                     R"(", axes = [-1, -1], order = "relaxed", scope = "device"} : i32[3])");
  };
  EXPECT_EQ(atomic("add", "i32[3](10)"), "[4, 14, 10]");
  EXPECT_EQ(atomic("cas", "i32[3](24), i32[3](6)"), "[24, 6, 24]");
  EXPECT_EQ(atomic("xor", "i32[3](3)"), "[6, 5, 3]");
  EXPECT_EQ(atomic("min", "i32[3](-2)"), "[6, -2, -2]");
  EXPECT_EQ(atomic("max", "i32[3](-5)"), "[-2, -2, -5]");
  EXPECT_EQ(data[4], -2);
}

TEST_F(Matrix, ChecksFindStrayAccessesAndBrokenPromises) {
  launch.expect_error(with_view("%r = load %v, i32(0), i32(0), bool(1), i32(0) {axes = [-1, 0], in_bounds} : i32[4]"),
                      ErrorKind::Value, "uses index 3 on an axis of extent 3");
  launch.expect_error(
      "%v = view %p, i32(0), i32(99), i32(1) : view<i32>\nstore %v, i32(12), bool(1), i32(0) {axes = [-1]}",
      ErrorKind::Value, "<ir>:3: this store touches memory outside every array: byte 48 of `p`, which has 48");
  launch.expect_error("%n = assume i32(-12) {divisible_by = 8}", ErrorKind::Value, "divisible by 8, but is -12");
  launch.options.memory[0].writable = false;
  launch.expect_error(with_view("store %v, i32(0), i32(0), bool(1), i32(0) {axes = [-1, -1]}"), ErrorKind::Value,
                      "`p`, which is read-only");
  TestLaunch{"%n: i32 {nonnegative}", {0xffffffff}}.expect_error("", ErrorKind::Value,
                                                                 "`n` is promised not to be negative");
}

TEST(Memory, FourBitFloatsArePackedLowHalfFirst) {
  std::vector<std::uint8_t> bytes = {0x21, 0x43, 0xff};
  TestLaunch launch;
  launch.pass("p", "e2m1", bytes);
  EXPECT_EQ(launch.run(R"(
    %v = view %p, i32(0), i32(6), i32(1) : view<e2m1>
    %t = load %v, i32(1), bool(1), e2m1(0) {axes = [0]} : e2m1[2]
    store %v, i32(3), bool(1), %t {axes = [0]}
    print %t {format = "%g"})"),
            "[1, 1.5]");
  EXPECT_EQ(bytes, (std::vector<std::uint8_t>{0x21, 0x23, 0xf3}));
}

TEST(Memory, AProductOfLargeMatricesIsExactOnIntegers) {
  constexpr int kSize = 512;
  std::mt19937 random(1);
  std::vector<std::uint16_t> a(std::size_t{kSize} * kSize);
  std::vector<std::uint16_t> b(a.size());
  std::vector<float> c(a.size());
  for (auto* matrix : {&a, &b}) {
    for (std::uint16_t& bits : *matrix) bits = encode(FloatFormat::BF16, static_cast<int>(random() % 17) - 8);
  }
  TestLaunch launch{.grid = {8, 8, 1}};
  launch.pass("a", "bf16", a);
  launch.pass("b", "bf16", b);
  launch.pass("c", "f32", c);
  launch.run(R"(
    %n = constant {value = 512} : i32
    %va = view %a, i32(0), i32(0), %n, %n, %n, i32(1) : view<bf16>
    %vb = view %b, i32(0), i32(0), %n, %n, %n, i32(1) : view<bf16>
    %vc = view %c, i32(0), i32(0), %n, %n, %n, i32(1) : view<f32>
    %x = bid {axis = 0} : i32
    %y = bid {axis = 1} : i32
    %row = mul %x, i32(64)
    %column = mul %y, i32(64)
    %total = for i32(0), %n, i32(32), f32[64, 64](0) : f32[64, 64] (%k: i32, %sum: f32[64, 64]) {
      %left = load %va, %row, %k, bool(1), bf16(0) {axes = [0, 1]} : bf16[64, 32]
      %right = load %vb, %k, %column, bool(1), bf16(0) {axes = [0, 1]} : bf16[32, 64]
      %next = mma %left, %right, %sum : f32[64, 64]
      yield %next
    }
    store %vc, %row, %column, bool(1), %total {axes = [0, 1]})");
  for (std::size_t i = 0; i < c.size(); i += 97) {
    double sum = 0;
    for (std::size_t k = 0; k < kSize; ++k) {
      sum += decode(FloatFormat::BF16, a[i / kSize * kSize + k]) * decode(FloatFormat::BF16, b[k * kSize + i % kSize]);
    }
    ASSERT_EQ(c[i], sum) << i;
  }
}

// Each block waits for the next one's flag, and then sets its own. `patience` is added to a carried count each round.
std::string relay(int patience) {
  return R"(
    %v = view %p, i32(0), i32(5), i32(1) : view<i32>
    %me = bid {axis = 0} : i32
    %other = add %me, i32(1)
    %rounds = while bool(1), i32(0) : i32 (%count: i32) {
      %flag = load %v, %other, bool(1), i32(0) {axes = [-1], order = "acquire", scope = "device"} : i32
      %unset = eq %flag, i32(0)
      %more = add %count, i32()" +
         std::to_string(patience) + R"()
      yield %unset, %more
    }
    print %me {format = "%d"}
    store %v, %me, bool(1), i32(1) {axes = [-1], order = "release", scope = "device"})";
}

TEST(Memory, ABlockMayWaitForALaterOne) {
  for (const int patience : {0, 1}) {
    Integers flags = {0, 0, 0, 0, 1};
    TestLaunch launch{.grid = {4, 1, 1}};
    launch.pass("p", "i32", flags);
    EXPECT_EQ(launch.run(relay(patience)), "3210");
  }
}

TEST(Memory, WaitingForAWriteThatNeverComesIsADeadlock) {
  Integers flags(5);
  TestLaunch launch{.grid = {4, 1, 1}};
  launch.pass("p", "i32", flags);
  launch.expect_error(relay(0), ErrorKind::Protocol, "deadlock in block (0, 0, 0):\n  it loops at <ir>:5");
}

}  // namespace
}  // namespace hocket
