#include "compile/nvrtc.hpp"

#include <gtest/gtest.h>

#include "compile/record.hpp"

namespace hocket {
namespace {

TEST(Resources, ComeFromTheLogOfPtxas) {
  const Resources resources = parse_resources(
      "ptxas info    : (C7510) Potential Performance Loss: wgmma.mma_async instructions are serialized\n"
      "ptxas info    : Compiling entry function 'f' for 'sm_90a'\n"
      "ptxas         .     16 bytes stack frame, 12 bytes spill stores, 20 bytes spill loads\n"
      "ptxas info    : Used 168 registers, used 16 barriers, 16 bytes cumulative stack size");
  EXPECT_EQ(resources.registers, 168);
  EXPECT_EQ(resources.spill_bytes, 12);
  ASSERT_EQ(resources.notes.size(), 1U);
  EXPECT_TRUE(resources.notes[0].starts_with("(C7510) Potential"));
}

TEST(Record, IsReadWholeOrNotAtAll) {
  const std::string binary("a\0b", 3);
  const std::string record = pack_record({"key", "", binary});
  EXPECT_EQ(unpack_record(record), (std::vector<std::string>{"key", "", binary}));
  for (std::size_t i = 0; i < record.size(); ++i) {
    std::string flipped = record;
    flipped[i] ^= 0x40;
    EXPECT_TRUE(unpack_record(flipped).empty()) << i;
    EXPECT_TRUE(unpack_record(record.substr(0, i)).empty()) << i;
  }
}

}  // namespace
}  // namespace hocket
