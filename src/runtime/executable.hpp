// A kernel that is specialized for some facts and ready for one executor, and the cache that holds such kernels.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "compile/compile.hpp"
#include "emulate/emulator.hpp"
#include "interpret/interpreter.hpp"
#include "runtime/accessed.hpp"
#include "runtime/arguments.hpp"
#include "runtime/executor.hpp"
#include "runtime/tensor_maps.hpp"

namespace hocket {

struct Launch {
  Grid grid = {1, 1, 1};

  // On a GPU:
  Stream stream = 0;
  bool joins_producers = false;  // later work on the streams of the arrays' producers waits for it
  bool dependent = false;        // it may start before the previous kernel of the stream has ended

  // On the host:
  std::function<void(std::string_view)> print;
  std::function<void()> poll;  // may throw, to end a run of the interpreter or the emulator

  // In the emulator:
  std::optional<std::uint32_t> sms;  // these two win over the environment
  std::optional<std::uint64_t> seed;
  std::function<void(const emulate::Launch&, const emulate::Statistics&)> observe;  // after each hardware launch
};

LaunchNumbers numbers_of(const Arguments& arguments, const Launch& launch);  // which must outlive them

// It never changes, so threads may launch it at once.
class Executable {
 public:
  // Compiles and loads the kernel, as far as the executor needs. The timeout is in seconds.
  static std::shared_ptr<Executable> make(Kernel kernel, const Executor& executor, std::optional<double> timeout = {});

  virtual ~Executable() = default;

  // The arguments have the facts that the kernel was traced with. An empty grid does nothing.
  void launch(Arguments& arguments, const Launch& launch) const;

  // The same, with the tensor maps that an earlier launch has left, whose arguments have only moved since.
  void launch(Arguments& arguments, const Launch& launch, TensorMaps& maps) const;

  // What has been compiled since, for launches that failed its guards.
  [[nodiscard]] virtual std::vector<Compiled> retries() const { return {}; }

  const std::vector<std::string> warnings;  // of its compile
  const Accessed written;
  const bool points_anywhere;  // it makes pointers of integers, which have no bounds
  const Guards guards;         // that its code rests on. What `make` gives has none: it tests them itself
  std::string advice;          // a warning, which only the first kernel of a process has that lacks a self-test

 protected:
  explicit Executable(const Kernel& kernel, std::vector<std::string> warnings = {}, Guards guards = {})
      : warnings(std::move(warnings)),
        written(kernel, kWrites),
        points_anywhere(kernel.attributes.has("points_anywhere")),
        guards(std::move(guards)) {}

 private:
  virtual void run(Arguments& arguments, const Launch& launch, TensorMaps& maps) const = 0;
};

// The specializations of one kernel, by key. Of the threads that miss one together, one makes it while the others wait.
class ExecutableCache {
 public:
  const Executable& get(std::string_view key, const std::function<std::shared_ptr<Executable>()>& make);

 private:
  struct Entry {
    std::shared_ptr<Executable> executable;
    std::unique_ptr<std::mutex> making;
    pid_t process = 0;  // that made the mutex: a forked child may have inherited it locked
  };

  std::mutex mutex_;
  KeyMap<Entry> entries_;
};

}  // namespace hocket
