// The compiler proper: from tile IR to CUDA C++.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "analysis/between_blocks.hpp"
#include "compile/forms.hpp"
#include "compile/launch_plan.hpp"
#include "ir/kernel.hpp"
#include "plan/fault.hpp"
#include "profile/probe_plan.hpp"

namespace hocket {

// Along a longer axis of the grid, the start of a tile may overflow, so the code has to test more.
inline constexpr std::int32_t kLongestUsualAxis = 1 << 23;

struct CompileOptions {
  std::string target = "sm_90a";  // as NVRTC names it
  bool bounded_waits = false;     // a wait that lasts seconds traps, so that a deadlock is an error and not a hang
  int probe_events = 0;           // if not 0, the kernel has probes: see profile/add_probes.hpp
  bool has_long_axis = false;     // the grid may have an extent past kLongestUsualAxis
  GuardPolicy guards;
  const Trials* trials = nullptr;  // where nobody has named the target, and the GPU's own needs a self-test
};

// What the compiler chose, for people.
struct Report {
  struct Role {
    std::string name;
    int warps = 0;
    int registers = 0;  // each thread's budget, or 0 if roles do not trade registers
  };
  struct Channel {
    std::string name;
    int depth = 0;
    std::int64_t slot_bytes = 0;
    bool is_filled_once = false;  // so that nothing ever waits for its slot
  };

  std::vector<Role> roles;  // empty for the plain lowering
  std::vector<Channel> channels;
  std::vector<std::string> choices;    // "matmul.py:15: `a` is copied by TMA"
  std::vector<std::string> fallbacks;  // each optimization not taken, with its line and reason
  std::string verdict = "unknown";
  BlocksVerdict between_blocks;
  std::vector<std::string> warnings;  // each time that the checker had no proof, why, and what was done about it
};

struct Generated {
  std::string cuda;  // header-free; needs --fmad=false and C++17
  LaunchPlan plan;
  Report report;
  ProbePlan probes;
  std::shared_ptr<const Kernel> machine;  // what `cuda` was printed from
  int entry_registers = 0;  // if not 0, the binary must have at least these for each thread, or its roles would hang
  std::shared_ptr<const Kernel> scheduled;  // the temporal IR that was lowered, with its `blocks_per_sm`
};

// Runs ptxas on a candidate, and gives what that finds wrong. It is called at most twice for a kernel.
using Assembler = std::function<std::vector<Fault>(const Generated&)>;

// Machine IR is printed as it stands, unchecked. That is how tests run the mutants that the checker refuses.
Generated generate(const Kernel& kernel, const CompileOptions& options, const Assembler& assemble = {});

// Runs only the passes that come before the planner, which leave tile IR. Gives the guards that it then rests on.
Guards normalize(Kernel& kernel, const CompileOptions& options);

// Runs one pass by name, for tests of IR text.
void run_pass(Kernel& kernel, std::string_view name, const CompileOptions& options);

}  // namespace hocket
