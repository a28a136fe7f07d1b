// What the runtime has to know to launch a compiled kernel.
//
// The kernel's CUDA parameters are, in order: the parameters of its IR (a bool takes one byte); a BlockGrid; and one
// 128-byte tensor map for each of `tensor_maps`, or for a list a pointer to the maps of its arrays.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "analysis/guards.hpp"
#include "ir/type.hpp"

namespace hocket {

// A launch has at most 65,535 blocks along y and z, so a larger logical grid takes several launches, each with its own
// `first`. A persistent kernel is launched once, along x alone, and `first` is zero.
struct BlockGrid {
  std::array<std::int32_t, 3> extent;
  std::array<std::int32_t, 3> first;
};

// A number known at launch: a sum of terms, each a constant times some integer parameters.
struct LaunchTerm {
  std::int64_t scale = 0;
  std::vector<int> parameters;  // their indices
};
using LaunchValue = std::vector<LaunchTerm>;

// The arguments of cuTensorMapEncodeTiled, innermost axis first. Elements pad with zero.
// The compiler has checked alignments. Only in a list can an array of such a kernel be empty.
struct TensorMapPlan {
  struct Axis {
    LaunchValue extent;
    LaunchValue stride;  // in bytes; unused for the innermost axis
    int box = 1;
  };

  int base = 0;               // the index of a pointer parameter
  DType element = DType::U8;  // an unsigned integer, unless a store adds or a load rounds; e2m1 if it pads
  int swizzle_bytes = 0;      // 32, 64, 128, or 0 for none
  std::vector<Axis> axes;
  // If this is a list's parameter, each of its arrays has a map, and its record stands for the parameters.
  int list = -1;
};

struct RolePlan {
  std::string name;
  int first_warp = 0;
  int warps = 0;
};

struct LaunchPlan {
  std::string entry;  // the kernel's symbol
  int threads = 0;
  int shared_bytes = 0;       // dynamic
  bool persistent = false;    // then the launch has min(logical blocks, resident blocks) blocks
  int cluster = 1;            // so many blocks run side by side
  int cluster_axis = 0;       // along which they are neighbours; if it is negative, they run one logical block
  bool starts_early = false;  // it awaits the previous grid before all else, so each launch may be a dependent one
  std::vector<RolePlan> roles;
  std::vector<TensorMapPlan> tensor_maps;
  Guards guards;
};

}  // namespace hocket
