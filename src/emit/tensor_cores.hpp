// Tensor-core instructions name every register, so each shape that a kernel uses gets a function of its own.
//
// NVRTC takes time for every operand of every `asm`. So all the instructions of a wgmma op are one statement, which
// makes their descriptors too, and starts with the fence that comes right before them.
#pragma once

#include <map>
#include <string>

#include "emit/tile_ptx.hpp"

namespace hocket {

// The wgmma whose statement includes this op, if it is a fence.
const Op* fenced_by(const Op& op);

// Whether it reads no register of its accumulator, and writes them all.
bool overwrites_all(const Op& product);

class TensorCores {
 public:
  // The statement for an mma_sync or wgmma. `acc` is the variable of its accumulator, unless that is named.
  std::string statement(const Op& op, const std::string& acc, const Expressions& expressions, const NamedTiles& named);

  [[nodiscard]] const std::string& definitions() const { return definitions_; }

 private:
  // The name of the function that has this definition, from its parameters on.
  const std::string& function(const std::string& stem, const std::string& definition);

  std::map<std::string, std::string> names_;
  std::string definitions_;
};

}  // namespace hocket
