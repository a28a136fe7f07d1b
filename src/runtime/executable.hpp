// A kernel that is specialized for some facts and ready for one executor, and the cache that holds such kernels.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "emulate/emulator.hpp"
#include "interpret/interpreter.hpp"
#include "runtime/accessed.hpp"
#include "runtime/arguments.hpp"
#include "runtime/executor.hpp"

namespace hocket {

struct Launch {
  Grid grid = {1, 1, 1};

  // On a GPU:
  Stream stream = 0;
  bool dependent = false;  // it may start before the previous kernel of the stream has ended

  // On the host:
  std::function<void(std::string_view)> print;
  std::function<void()> poll;  // may throw, to end a run of the interpreter or the emulator

  // In the emulator:
  std::optional<std::uint32_t> sms;  // these two win over the environment
  std::optional<std::uint64_t> seed;
  std::function<void(const emulate::Launch&, const emulate::Statistics&)> observe;  // after each hardware launch
};

// It never changes, so threads may launch it at once.
class Executable {
 public:
  // Compiles and loads the kernel, as far as the executor needs. The timeout is in seconds.
  static std::shared_ptr<Executable> make(Kernel kernel, const Executor& executor, std::optional<double> timeout = {});

  virtual ~Executable() = default;

  // The arguments have the facts that the kernel was traced with. An empty grid does nothing.
  void launch(Arguments& arguments, const Launch& launch) const;

  const std::vector<std::string> warnings;  // of its compile

 protected:
  explicit Executable(const Kernel& kernel, std::vector<std::string> warnings = {})
      : warnings(std::move(warnings)), written_(kernel, kWrites) {}

 private:
  virtual void run(Arguments& arguments, const Launch& launch) const = 0;

  Accessed written_;
};

// The specializations of one kernel, by key. Threads that miss together may each compile; the first to finish wins.
class ExecutableCache {
 public:
  [[nodiscard]] const Executable* find(const std::string& key) const;
  const Executable* insert(const std::string& key, std::shared_ptr<Executable> executable);
  [[nodiscard]] std::size_t size() const;

 private:
  mutable std::mutex mutex_;
  std::unordered_map<std::string, std::shared_ptr<Executable>> executables_;
};

}  // namespace hocket
