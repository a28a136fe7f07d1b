#include "runtime/executable.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <stdexcept>

#include "ir/rewrite.hpp"
#include "ir/verify.hpp"
#include "runtime/backends.hpp"

namespace hocket {
namespace {

// Code that rests on guards. The first launch that fails some of them compiles the kernel without those.
class Guarded final : public Executable {
 public:
  Guarded(Kernel kernel, std::shared_ptr<Executable> usual, Executor executor, std::optional<double> timeout)
      : Executable(kernel, usual->warnings),
        kernel_(std::move(kernel)),
        usual_(std::move(usual)),
        executor_(std::move(executor)),
        timeout_(timeout) {
    advice = usual_->advice;
  }

  [[nodiscard]] std::vector<Compiled> retries() const override {
    std::unique_lock lock(mutex_);
    const auto retried = retried_;
    lock.unlock();
    std::vector<Compiled> all;
    for (const auto& [options, other] : retried) {
      all.push_back(compile(kernel_, options, {.timeout = timeout_}));
      std::ranges::move(other->retries(), std::back_inserter(all));
    }
    return all;
  }

 private:
  void run(Arguments& arguments, const Launch& launch, TensorMaps& maps) const override {
    const LaunchNumbers numbers = numbers_of(arguments, launch);
    std::string failed;
    for (std::size_t i = 0; i < usual_->guards.size(); ++i) {
      if (!usual_->guards[i].holds(numbers)) failed += std::to_string(i) + ' ';
    }
    if (failed.empty()) return usual_->launch(arguments, launch, maps);
    const auto make_other = [&] {
      Executor executor = executor_;
      executor.options.guards = executor.options.guards.after(usual_->guards, numbers);
      std::shared_ptr<Executable> other = make(clone(kernel_), executor, timeout_);
      const std::scoped_lock lock(mutex_);
      retried_.emplace_back(executor.options, other.get());
      return other;
    };
    others_.get(failed, make_other).launch(arguments, launch, maps);
  }

  Kernel kernel_;
  std::shared_ptr<Executable> usual_;
  Executor executor_;
  std::optional<double> timeout_;
  mutable ExecutableCache others_;  // by the guards that have failed
  mutable std::mutex mutex_;
  mutable std::vector<std::pair<CompileOptions, const Executable*>> retried_;
};

}  // namespace

LaunchNumbers numbers_of(const Arguments& arguments, const Launch& launch) {
  return {arguments.words(), launch.grid, [&arguments](std::size_t parameter) {
            const Array& array = std::ranges::find(arguments.arrays(), parameter, &ArrayArgument::parameter)->arrays[0];
            const Array::Bounds bounds = array.empty() ? Array::Bounds{} : array.bounds();
            return static_cast<std::int64_t>((bounds.end - bounds.begin) / byte_width(array.dtype));
          }};
}

std::shared_ptr<Executable> Executable::make(Kernel kernel, const Executor& executor, std::optional<double> timeout) {
  verify(kernel);
  std::shared_ptr<Executable> made;
  switch (executor.backend) {
    case Backend::Interpreter: made = make_interpreted(clone(kernel), executor); break;
    case Backend::Emulator: made = make_emulated(kernel, executor, timeout); break;
    case Backend::Gpu: made = make_for_gpu(kernel, executor, timeout); break;
  }
  return made->guards.empty() ? made : std::make_shared<Guarded>(std::move(kernel), made, executor, timeout);
}

void Executable::launch(Arguments& arguments, const Launch& launch) const {
  TensorMaps maps;
  this->launch(arguments, launch, maps);
}

void Executable::launch(Arguments& arguments, const Launch& launch, TensorMaps& maps) const {
  for (const ArrayArgument& argument : arguments.arrays()) {
    for (const Array& array : argument.arrays) {
      if (array.writable || !written.includes(argument)) continue;
      throw std::invalid_argument(fmt::format("argument `{}` is read-only, but the kernel writes it", argument.name));
    }
  }
  if (std::find(launch.grid.begin(), launch.grid.end(), 0) == launch.grid.end()) run(arguments, launch, maps);
}

const Executable& ExecutableCache::get(std::string_view key, const std::function<std::shared_ptr<Executable>()>& make) {
  std::unique_lock lock(mutex_);
  const auto found = entries_.find(key);
  Entry& entry = found != entries_.end() ? found->second : entries_[std::string(key)];
  if (entry.executable) return *entry.executable;
  if (entry.process != getpid()) entry = {.making = std::make_unique<std::mutex>(), .process = getpid()};
  lock.unlock();
  const std::scoped_lock turn(*entry.making);
  if (!entry.executable) {
    std::shared_ptr<Executable> made = make();
    lock.lock();
    entry.executable = std::move(made);
  }
  return *entry.executable;
}

}  // namespace hocket
