// Branches, calls, traps, and the instructions that only tune the hardware.
#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "emulate/instructions/lanewise.hpp"
#include "emulate/instructions/system_calls.hpp"

namespace hocket::emulate {
namespace {

Action branch(Decoder& d) {
  d.take("uni");
  return [target = d.label()](Warp& warp) { warp.jump(warp.active, target); };
}

Action branch_by_table(Decoder& d) {
  d.choose({"idx"});
  d.take("uni");
  const Row index = d.source();
  return [=, targets = d.label_table()](Warp& warp) {
    for (const int lane : warp.active) {
      const auto chosen = static_cast<uint32_t>(warp[index][lane]);
      if (chosen >= targets.size()) warp.fail(FaultKind::IllegalInstruction, "has an index outside its table");
      warp.jump(Lanes::only(lane), targets[chosen]);
    }
  };
}

// A callee's return address holds the place for its result in the upper half, and is poison while it is not running.
Action call(Decoder& d) {
  d.take("uni");
  const std::vector<Parameter> results = d.arguments();
  const std::string_view name = d.operand().name;
  const std::vector<Parameter> arguments = d.arguments();
  if (Action action = system_call(name, results, arguments)) return action;

  const Callee callee = d.callee(name);
  const auto sizes_match = [](const std::vector<Parameter>& a, const std::vector<Parameter>& b) {
    return std::equal(a.begin(), a.end(), b.begin(), b.end(),
                      [](Parameter x, Parameter y) { return x.size == y.size; });
  };
  if (results.size() > 1 || !sizes_match(results, callee.results) || !sizes_match(arguments, callee.parameters)) {
    d.reject("the arguments do not match the function's parameters");
  }
  return [=](Warp& warp) {
    for (const int lane : warp.active) {
      uint64_t& return_address = warp[callee.return_address][lane];
      if (return_address != kPoison) warp.fail(FaultKind::Unsupported, "recurses, which the emulator cannot follow");
      return_address = (results.empty() ? 0 : uint64_t{results[0].offset} << 32) | (warp.pc + 1);
      std::byte* frame = warp.local_memory(lane);
      for (size_t i = 0; i < arguments.size(); ++i) {
        std::memcpy(frame + callee.parameters[i].offset, frame + arguments[i].offset, arguments[i].size);
      }
    }
    warp.jump(warp.active, callee.entry);
  };
}

Action exit(Decoder&) { return &Warp::exit; }

Action leave(Decoder& d) {
  d.take("uni");
  const std::optional<Callee> self = d.own_frame();
  if (!self) return exit(d);
  return [self = *self](Warp& warp) {
    for (const int lane : warp.active) {
      const uint64_t return_address = std::exchange(warp[self.return_address][lane], kPoison);
      std::byte* frame = warp.local_memory(lane);
      for (const Parameter& result : self.results) {
        std::memcpy(frame + (return_address >> 32), frame + result.offset, result.size);
      }
      warp.jump(Lanes::only(lane), static_cast<uint32_t>(return_address));
    }
  };
}

Action trap(Decoder&) {
  return [](Warp& warp) { warp.fail(FaultKind::Trap, "stops the kernel"); };
}

// A block's registers are a pool: a warp that asks for more waits until others have given up enough.
Action set_register_count(Decoder& d) {
  d.choose({"inc", "dec"});
  d.ignore({"sync", "aligned", "u32"});
  const uint64_t count = d.immediate();
  if (count < 24 || count > 256 || count % 8 != 0) d.reject("the count must be a multiple of 8 from 24 to 256");
  return [count = static_cast<uint32_t>(count)](Warp& warp) {
    if (!warp.gather() || !warp.machine.kernel.entry_registers) return;
    const int64_t more = int64_t{count} - warp.register_count;
    if (more > warp.block.spare_registers) return warp.stall({Wait::Kind::Registers, count});
    warp.block.spare_registers -= more;
    warp.register_count = count;
    if (more < 0) warp.block.wake();
  };
}

Action control_grids(Decoder& d) {
  const bool waits = d.choose({"launch_dependents", "wait"}) == 1;
  return [=](Warp& warp) {
    InFlight* in_flight = warp.machine.launch.in_flight;
    if (in_flight == nullptr) return;
    if (!waits) return in_flight->let_next_start(warp);
    if (warp.cluster.grid_waits.contains(warp.agent)) return;
    warp.tick();
    warp.cluster.grid_waits.emplace(warp.agent, warp.clock.seen(warp.agent));
  };
}

}  // namespace

const Opcodes& control_opcodes() {
  static const Opcodes kOpcodes = {
      {"bra", branch},
      {"brx", branch_by_table},
      {".branchtargets", hint},
      {"call", call},
      {"ret", leave},
      {"exit", exit},
      {"trap", trap},
      {"brkpt", trap},
      {"prefetch", hint},
      {"createpolicy", hint},
      {"nanosleep", hint},
      {"griddepcontrol", control_grids},
      {"setmaxnreg", set_register_count},
  };
  return kOpcodes;
}

}  // namespace hocket::emulate
