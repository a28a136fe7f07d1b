// A kernel's lambda, and the specializations that have been made of it.
#pragma once

#include "hocket/launch.hpp"
#include "runtime/executable.hpp"

namespace hocket::v1::detail {

class Dispatcher {
 public:
  explicit Dispatcher(Function function);

  [[nodiscard]] const Function& function() const { return function_; }

  [[nodiscard]] hocket::Arguments read(const Arguments& passed) const;
  // Runs the lambda. `arguments` is what `read` made of `passed`.
  [[nodiscard]] hocket::Kernel trace(const Arguments& passed, const hocket::Arguments& arguments) const;
  void run(const Arguments& passed, hocket::Arguments& arguments, const Executor& executor, const Launch& launch);

 private:
  Function function_;
  Attributes hints_;
  ExecutableCache cache_;
};

// To standard error: each time that the checker had no proof, why, and what was done about it.
void warn_unproved(const std::vector<std::string>& warnings);

}  // namespace hocket::v1::detail
