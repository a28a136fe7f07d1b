// Runs a few lines of PTX as a kernel.
#pragma once

#include <gtest/gtest.h>

#include <array>
#include <cstring>
#include <string>

#include "emulate/emulator.hpp"

namespace hocket::emulate {

// The body finds %out, the address of `memory`; %smem, that of 4 KiB of shared memory; %t, %w and %b, the indices of
// its thread, warp and block; %first, which holds in thread 0; and %w0, which holds in warp 0. It may use %r0 to %r15,
// %d0 to %d7, %h0 to %h3 and %p0 to %p3. `.loc 1 N 0` puts what follows at line N of user.py.
struct Snippet {
  std::string body;
  uint32_t threads = 64;
  uint32_t blocks = 1;
  uint32_t cluster = 1;
  std::string functions;
  std::string directives;
  alignas(128) std::array<uint32_t, 1024> memory{};

  Statistics run(uint64_t seed = 0) {
    const Program program(".version 9.0\n.target sm_90a\n.extern .shared .align 1024 .b8 pool[];\n" + functions +
                          ".entry test(.param .u64 out) " + directives + R"({
      .reg .b64 %out, %d<8>; .reg .b32 %smem, %t, %w, %b, %r<16>; .reg .b16 %h<4>; .reg .pred %first, %w0, %p<4>;
      ld.param.u64 %out, [out]; mov.u32 %smem, pool; mov.u32 %t, %tid.x; shr.u32 %w, %t, 5; mov.u32 %b, %ctaid.x;
      setp.eq.u32 %first, %t, 0; setp.eq.u32 %w0, %w, 0;
      )" + body + "\n}\n.file 1 \"user.py\"\n");
    const void* address = memory.data();
    std::vector<std::byte> parameter(sizeof address);
    std::memcpy(parameter.data(), &address, sizeof address);
    return program.run({.grid = {blocks, 1, 1},
                        .block = {threads, 1, 1},
                        .cluster = {cluster, 1, 1},
                        .dynamic_shared_bytes = 4096,
                        .parameters = {parameter},
                        .buffers = {{"out", address, sizeof memory}},
                        .roles = {{"producer", 0, 1}, {"consumer", 1, 31}},
                        .seed = seed});
  }
};

constexpr uint64_t kSeeds = 20;

inline void expect_clean(const Snippet& snippet) {
  for (uint64_t seed = 0; seed < kSeeds; ++seed) {
    try {
      Snippet(snippet).run(seed);
    } catch (const Fault& fault) {
      FAIL() << "seed " << seed << ": " << fault.what();
    }
  }
}

// Under every seed.
inline void expect_fault(const Snippet& snippet, FaultKind kind, std::initializer_list<std::string_view> phrases = {},
                         uint64_t seeds = kSeeds) {
  for (uint64_t seed = 0; seed < seeds; ++seed) {
    try {
      Snippet(snippet).run(seed);
      FAIL() << "seed " << seed << " ran clean";
    } catch (const Fault& fault) {
      const std::string text = fault.where().file + ":" + std::to_string(fault.where().line) + ": " + fault.what();
      ASSERT_EQ(fault.kind(), kind) << text;
      for (const std::string_view phrase : phrases) ASSERT_NE(text.find(phrase), std::string::npos) << text;
    }
  }
}

// The snippet with every `from` replaced.
inline Snippet edited(Snippet snippet, std::string_view from, std::string_view to = "") {
  size_t at = snippet.body.find(from);
  EXPECT_NE(at, std::string::npos) << from;
  for (; at != std::string::npos; at = snippet.body.find(from, at + to.size()))
    snippet.body.replace(at, from.size(), to);
  return snippet;
}

}  // namespace hocket::emulate
