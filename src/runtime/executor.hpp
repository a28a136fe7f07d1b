// Where a launch runs and which code path it takes, from its arrays' device and the HOCKET_ environment variables.
//
// The variables are read at every launch. One that holds nonsense throws std::invalid_argument.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "compile/generate.hpp"
#include "emulate/overlap.hpp"
#include "runtime/arguments.hpp"

namespace hocket {

enum class Backend : std::uint8_t { Interpreter, Emulator, Gpu };

struct Executor {
  Backend backend = Backend::Interpreter;
  int device = kHost;
  CompileOptions options;
  bool normalizes = false;  // the interpreter runs the kernel's normal form

  [[nodiscard]] Executor for_grid(std::span<const std::int32_t> grid) const;
  void add_to_key(Key& key) const;
};

// For a launch whose arrays are on this device. With no arrays, it is the current GPU, unless there is none or
// HOCKET_BACKEND is set.
Executor executor_for(int device);

// For the emulator, whatever HOCKET_BACKEND says. A target that is given wins over HOCKET_TARGET.
Executor emulator_executor(const std::optional<std::string>& target);

// For compiling without a launch. Host arrays stand for arrays on the current GPU, if there is one.
CompileOptions compile_options_for(int device, const std::optional<std::string>& target);

// While this thread has one, its launches on the host go to the emulator, which takes them as those of one stream.
std::optional<emulate::InFlight>& emulated_stream();

std::uint32_t emulated_sms();   // HOCKET_EMULATED_SMS
std::uint64_t emulator_seed();  // HOCKET_EMULATOR_SEED
bool interpreter_is_strict();   // HOCKET_STRICT

}  // namespace hocket
