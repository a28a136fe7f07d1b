// What becomes of a schedule of the compiler's own that the checker does not prove.
#include "compile/review.hpp"

#include <gtest/gtest.h>

#include "ir/text.hpp"

namespace hocket {
namespace {

// Nobody initializes the barrier.
constexpr const char* kWaitsForNobody = R"(machine kernel stuck() {warps = 4} {
  %ring = barriers {arrivals = 1, offset = 0, slots = 1} : buffer
  role {first_warp = 0, name = "main", warps = 4} {
    %at = cursor {slots = 1} : cursor
    await_barrier %ring, %at
  }
})";

TEST(Review, AnUnprovedScheduleGivesWayToASimplerOneOrElseGetsBoundedWaits) {
  Review review(Kernel{.name = "stuck"});
  const Kernel machine = parse(kWaitsForNobody);
  const auto build = [](bool is_proved) {
    if (is_proved) throw Error(ErrorKind::CompilerExecution, {}, "of no account, as there is no proof");
  };
  EXPECT_FALSE(review.accepts(machine, /*has_simpler=*/true, build));
  ASSERT_EQ(review.warnings.size(), 1U);
  EXPECT_NE(review.warnings[0].find("it gets a simpler schedule"), std::string::npos);
  std::vector<bool> builds;
  EXPECT_TRUE(review.accepts(machine, /*has_simpler=*/false, [&](bool is_proved) { builds.push_back(is_proved); }));
  EXPECT_EQ(builds, std::vector({true, false}));
  EXPECT_FALSE(review.is_proved());
  EXPECT_NE(review.warnings.back().find("its waits are bounded"), std::string::npos);
}

TEST(Review, WhatIsProvedIsBuiltOnceAndItsErrorsCount) {
  Review review(Kernel{.name = "idle"});
  const Kernel machine = parse(R"(machine kernel idle() {warps = 4} {
  role {first_warp = 0, name = "main", warps = 4} {
  }
})");
  int builds = 0;
  EXPECT_TRUE(review.accepts(machine, true, [&](bool) { ++builds; }));
  EXPECT_EQ(builds, 1);
  EXPECT_THROW(review.accepts(machine, true, [](bool) { throw Error(ErrorKind::CompilerExecution, {}, ""); }), Error);
}

}  // namespace
}  // namespace hocket
