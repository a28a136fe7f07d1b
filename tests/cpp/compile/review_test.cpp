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
  EXPECT_FALSE(review.accepts(machine, /*has_simpler=*/true));
  ASSERT_EQ(review.warnings.size(), 1U);
  EXPECT_NE(review.warnings[0].find("it gets a simpler schedule"), std::string::npos);
  EXPECT_TRUE(review.accepts(machine, /*has_simpler=*/false));
  EXPECT_FALSE(review.is_proved());
  EXPECT_NE(review.warnings.back().find("its waits are bounded"), std::string::npos);
}

}  // namespace
}  // namespace hocket
