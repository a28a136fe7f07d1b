// Which of its arguments a kernel may write.
#pragma once

#include <cstdint>
#include <vector>

#include "ir/kernel.hpp"
#include "runtime/arguments.hpp"

namespace hocket {

class Writes {
 public:
  explicit Writes(const Kernel& kernel);

  [[nodiscard]] bool reach(const ArrayArgument& argument) const;

 private:
  std::vector<bool> parameters_;
  Ints list_classes_;  // the IR knows an array of a list by its alias class alone
};

}  // namespace hocket
