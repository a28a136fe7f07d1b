#include "target/target.hpp"

#include <algorithm>
#include <array>
#include <string>

#include "ir/diagnostic.hpp"

namespace hocket {
namespace {

constexpr std::int64_t kKiB = 1024;

constexpr auto kTargets = std::to_array<Target>({
    {"sm_80", 163 * kKiB, 108, false},
    {"sm_86", 99 * kKiB, 82, false},
    {"sm_87", 163 * kKiB, 16, false},
    {"sm_89", 99 * kKiB, 128, false},
    {"sm_90", 227 * kKiB, 132, false},
    {"sm_90a", 227 * kKiB, 132, true},
    {"sm_100", 227 * kKiB, 148, false},
    {"sm_103", 227 * kKiB, 148, false},
    {"sm_110", 227 * kKiB, 20, false},
    {"sm_120", 99 * kKiB, 170, false},
    {"sm_121", 99 * kKiB, 48, false},
});

}  // namespace

const Target& target_named(std::string_view name) {
  std::string known;
  for (const Target& target : kTargets) {
    if (target.name == name) return target;
    known += (known.empty() ? "" : ", ") + std::string(target.name);
  }
  throw Error(ErrorKind::Value, {}, "there is no target '" + std::string(name) + "'", "the targets are " + known);
}

int entry_registers(int warps, int blocks) {
  // An SM has four schedulers, each with 512 registers a lane, which it deals to its warps in units of 8.
  const int warps_per_scheduler = ((warps * blocks) + 3) / 4;
  return std::min(512 / warps_per_scheduler / 8 * 8, 255);
}

}  // namespace hocket
