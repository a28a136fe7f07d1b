// Which tiles lie in registers that only inline PTX names.
//
// As a C++ variable, each register of a sum would be an operand of every product and a phi of every loop, and each
// element of what is computed from it an inlined call. NVRTC spends a quarter of a compile on those, and finds nothing
// that ptxas does not. So the results of wgmma are named in PTX, and so is what plain arithmetic makes of them alone.
// Anything else reads a copy in a C++ variable.
#pragma once

#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "emit/expressions.hpp"

namespace hocket {

class NamedTiles {
 public:
  NamedTiles(Region& body, Expressions& expressions);

  // What the names of its registers start with, or null. Their numbers follow. Values that take each other's place
  // have the same.
  [[nodiscard]] const std::string* stem_of(const Value* value) const;

  // Whether PTX can make it of named tiles, with the help of no long C++ tile of floats.
  [[nodiscard]] bool is_in_ptx(const Value* value) const;

  // Whether the op takes that operand by the names of its registers.
  [[nodiscard]] bool takes_names(const Op& op, int operand) const;

  [[nodiscard]] bool is_read_by_cpp(const Value* value) const { return read_by_cpp_.contains(value); }

  // PTX for the start of the kernel.
  [[nodiscard]] const std::string& declarations() const { return declarations_; }

 private:
  [[nodiscard]] bool can_compute(const Op& op) const;
  [[nodiscard]] bool is_worth_naming(const Values& group) const;
  void find_readers(const std::vector<Op*>& ops);
  void note_read(const Value* value, bool by_ptx);

  const Expressions& expressions_;
  std::unordered_map<const Value*, std::string> stems_;
  std::unordered_set<const Value*> read_by_cpp_;
  std::unordered_set<const Op*> around_loops_;  // the loops that enclose a loop of products, and null for the kernel
  std::string declarations_;
};

}  // namespace hocket
