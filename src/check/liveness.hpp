// Which variables and places a team may still read. States that differ only in the others are one state.
#pragma once

#include <vector>

#include "check/protocol.hpp"

namespace hocket::checker {

class Liveness {
 public:
  struct Live {
    std::vector<bool> variables;
    std::vector<bool> places;
  };

  explicit Liveness(const Protocol& protocol);

  // When each team is about to run this step. Cells and cursors are always live.
  [[nodiscard]] Live at(const std::vector<int>& next) const;

 private:
  using Set = std::vector<char>;  // the variables, and then the places

  [[nodiscard]] Set before(const Step& step, Set after) const;

  const Protocol& protocol_;
  std::vector<std::vector<Set>> sets_;  // by team and step
};

}  // namespace hocket::checker
