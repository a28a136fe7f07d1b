#include "runtime/executor.hpp"

#include <algorithm>
#include <limits>

#include "compile/environment.hpp"
#include "runtime/trials.hpp"

namespace hocket {
namespace {

constexpr std::uint32_t kDefaultEmulatedSms = 4;

bool flag(const char* name) { return integer_variable(name, 0, 0, 1) == 1; }

Backend host_backend() {
  if (emulated_stream()) return Backend::Emulator;
  const std::string_view name = variable("HOCKET_BACKEND");
  if (name.empty() || name == "interpreter") return Backend::Interpreter;
  if (name == "emulator") return Backend::Emulator;
  refuse_variable("HOCKET_BACKEND", "interpreter or emulator; device arrays always run on their GPU");
}

std::optional<std::string> forced_target(const std::optional<std::string>& target) {
  if (target) return target;
  const std::string_view forced = variable("HOCKET_TARGET");
  return forced.empty() ? std::nullopt : std::optional<std::string>(forced);
}

CompileOptions options_for(int device, std::optional<std::string> forced) {
  CompileOptions options{.bounded_waits = flag("HOCKET_BOUNDED_WAITS")};
  if (forced) {
    options.target = std::move(*forced);
  } else if (device != kHost) {
    const Device& gpu = Device::get(device);
    options.trials = trials_of(gpu);
    const bool is_native = options.trials != nullptr && !options.trials->passed.empty();
    options.target = is_native ? options.trials->native : gpu.architecture();
  }
  return options;
}

int current_gpu_or_host() { return gpu_count() > 0 ? current_gpu() : kHost; }

}  // namespace

Executor Executor::for_grid(std::span<const std::int32_t> grid) const {
  Executor fitted = *this;
  fitted.options.has_long_axis = std::ranges::max(grid) > kLongestUsualAxis;
  return fitted;
}

void Executor::add_to_key(Key& key) const {
  key.add_to_key(static_cast<int>(backend) | static_cast<int>(options.bounded_waits) << 8 |
                 static_cast<int>(options.has_long_axis) << 9 | static_cast<int>(normalizes) << 10 |
                 static_cast<int>(options.trials != nullptr) << 11 | (device - kHost) << 16);
  key.add_to_key(options.target);
}

Executor executor_for(int device) {
  if (device == kAnyDevice) device = variable("HOCKET_BACKEND").empty() ? current_gpu_or_host() : kHost;
  const Backend backend = device == kHost ? host_backend() : Backend::Gpu;
  return {backend, device, options_for(device, forced_target({})),
          backend == Backend::Interpreter && flag("HOCKET_NORMALIZE")};
}

Executor emulator_executor(const std::optional<std::string>& target) {
  return {Backend::Emulator, kHost, options_for(kHost, forced_target(target))};
}

CompileOptions compile_options_for(int device, const std::optional<std::string>& target) {
  const std::optional<std::string> forced = forced_target(target);
  return options_for(device < 0 && !forced ? current_gpu_or_host() : device, forced);
}

std::optional<emulate::InFlight>& emulated_stream() {
  thread_local std::optional<emulate::InFlight> stream;
  return stream;
}

std::uint32_t emulated_sms() {
  return integer_variable("HOCKET_EMULATED_SMS", kDefaultEmulatedSms, 1, std::numeric_limits<std::int32_t>::max());
}

std::uint64_t emulator_seed() {
  return integer_variable("HOCKET_EMULATOR_SEED", 0, 0, std::numeric_limits<std::uint64_t>::max());
}

bool interpreter_is_strict() { return flag("HOCKET_STRICT"); }

}  // namespace hocket
