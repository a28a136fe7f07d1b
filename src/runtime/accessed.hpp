// Which of its arguments a kernel may write, or may read.
#pragma once

#include <cstdint>
#include <vector>

#include "ir/kernel.hpp"
#include "runtime/arguments.hpp"

namespace hocket {

class Accessed {
 public:
  Accessed(const Kernel& kernel, Traits how);  // kWrites or kReads

  [[nodiscard]] bool includes(const ArrayArgument& argument) const;

 private:
  std::vector<bool> parameters_;
  Ints list_classes_;  // the IR knows an array of a list by its alias class alone
};

}  // namespace hocket
