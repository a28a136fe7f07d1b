#include "harness.hpp"

namespace hocket {
namespace {

std::string ring(int depth) { return "%ring = channel {depth = " + std::to_string(depth) + "} : channel\n"; }

std::string role(const std::string& name, const std::string& body) {
  return "role {name = \"" + name + "\", warps = 4} {\n" + body + "\n}\n";
}

std::string repeat(int count, const std::string& body) {
  return "for i32(0), i32(" + std::to_string(count) + "), i32(1) (%k: i32) {\n" + body + "\n}";
}

std::string filler(int count) { return role("fill", repeat(count, "put %ring, %k\nprint %k {format = \"p%d \"}")); }

std::string reader(const std::string& name, int count) {
  return role(name, repeat(count, "%x = get %ring : i32\nconsumed %ring\nprint %x {format = \"" + name + "%d \"}"));
}

TEST(Channels, TheProducerRunsAheadByTheDepth) {
  EXPECT_EQ(TestLaunch().run(ring(2) + filler(3) + reader("a", 3)), "p0 p1 a0 a1 p2 a2 ");
}

TEST(Channels, ASlotIsEmptyOnceEveryReaderHasReturnedIt) {
  EXPECT_EQ(TestLaunch().run(ring(1) + reader("a", 2) + filler(2) + reader("b", 2)), "p0 b0 a0 p1 b1 a1 ");
}

TEST(Channels, ADeadlockSaysWhoWaitsForWhat) {
  TestLaunch().expect_error(ring(1) + filler(3) + reader("a", 1) + reader("b", 3), ErrorKind::Protocol,
                            "<ir>:5: deadlock in block (0, 0, 0):\n"
                            "  role `fill` waits at <ir>:5 for an empty slot of channel `ring`\n"
                            "  role `a` has finished\n"
                            "  role `b` waits at <ir>:18 for a full slot of channel `ring`");
}

TEST(Channels, MisuseIsAProtocolError) {
  const auto expect = [](const std::string& uses, const std::string& message) {
    const std::string start = ring(1) + role("fill", "put %ring, f16[2, 2](1)");
    TestLaunch().expect_error(start + role("math", "%t = get %ring : f16[2, 2]\n" + uses), ErrorKind::Protocol,
                              message);
  };
  const std::string product = "%f = mma_async %t, %t, f32[2, 2](0) : future<f32[2, 2]>\n";
  const std::string chained = "%g = mma_async %t, %t, %f : future<f32[2, 2]>\n";
  expect("consumed %ring\n%u = neg %t",
         "<ir>:9: this uses a tile from the get() at <ir>:7, whose slot was returned at <ir>:8");
  expect("consumed %ring\nconsumed %ring", "none is borrowed");
  expect(product + "consumed %ring", "the product at <ir>:8 may still be reading it");
  expect(product + chained + "wait %f\nconsumed %ring", "the product at <ir>:9 may still be reading it");
  expect(product + chained + "%sum = wait %f : f32[2, 2]", "the product at <ir>:9 has taken over");
}

TEST(Channels, APipelineRunsOnAcrossBlocks) {
  std::vector<float> data = {1, 2, 3, 4, 5, 6};
  TestLaunch launch{.grid = {1, 2, 1}};
  launch.pass("p", "f32", data);
  EXPECT_EQ(launch.run(R"(
    %v = view %p, i32(0), i32(0), i32(2), i32(3), i32(3), i32(1) : view<f32>
    %ring = channel {depth = 2} : channel
    role {name = "load", warps = 4} {
      blocks (%x: i32, %y: i32, %z: i32, %round: i32) {
        for i32(0), i32(3), i32(1) (%k: i32) {
          %t = load_async %v, %y, %k, bool(1), f32(0) {axes = [0, 1]} : future<f32[1, 1]>
          put %ring, %t
        }
      }
    }
    role {name = "math", warps = 4} {
      blocks (%x: i32, %y: i32, %z: i32, %round: i32) {
        %zero = ready f32[1, 1](0) : future<f32[1, 1]>
        %last = for i32(0), i32(3), i32(1), %zero : future<f32[1, 1]> (%k: i32, %before: future<f32[1, 1]>) {
          %t = get %ring : f32[1, 1]
          %sum = mma_async %t, %t, %before : future<f32[1, 1]>
          wait %before
          %later = lt i32(0), %k
          if %later {
            consumed %ring
          }
          yield %sum
        }
        %total = wait %last : f32[1, 1]
        consumed %ring
        print %total {format = "%g"}
      }
    })"),
            "[[14]][[77]]");
}

TEST(Futures, ALoadReadsMemoryAsLateAsItMay) {
  std::vector<int> data = {1};
  TestLaunch launch;
  launch.pass("p", "i32", data);
  EXPECT_EQ(launch.run(R"(
    %v = view %p : view<i32>
    %early = load_async %v, bool(1), i32(0) {axes = []} : future<i32>
    store %v, bool(1), i32(2) {axes = []}
    %seen = wait %early : i32
    print %seen {format = "%d"})"),
            "2");
}

}  // namespace
}  // namespace hocket
