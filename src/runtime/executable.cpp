#include "runtime/executable.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <stdexcept>

#include "ir/verify.hpp"
#include "runtime/backends.hpp"

namespace hocket {

std::shared_ptr<Executable> Executable::make(Kernel kernel, const Executor& executor, std::optional<double> timeout) {
  verify(kernel);
  switch (executor.backend) {
    case Backend::Interpreter: return make_interpreted(std::move(kernel));
    case Backend::Emulator: return make_emulated(kernel, executor, timeout);
    case Backend::Gpu: break;
  }
  return make_for_gpu(kernel, executor, timeout);
}

void Executable::launch(Arguments& arguments, const Launch& launch) const {
  for (const ArrayArgument& argument : arguments.arrays()) {
    for (const Array& array : argument.arrays) {
      if (array.writable || !written_.includes(argument)) continue;
      throw std::invalid_argument(fmt::format("argument `{}` is read-only, but the kernel writes it", argument.name));
    }
  }
  if (std::find(launch.grid.begin(), launch.grid.end(), 0) == launch.grid.end()) run(arguments, launch);
}

const Executable* ExecutableCache::find(const std::string& key) const {
  const std::scoped_lock lock(mutex_);
  const auto found = executables_.find(key);
  return found == executables_.end() ? nullptr : found->second.get();
}

const Executable* ExecutableCache::insert(const std::string& key, std::shared_ptr<Executable> executable) {
  const std::scoped_lock lock(mutex_);
  return executables_.try_emplace(key, std::move(executable)).first->second.get();
}

std::size_t ExecutableCache::size() const {
  const std::scoped_lock lock(mutex_);
  return executables_.size();
}

}  // namespace hocket
