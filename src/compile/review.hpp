// What becomes of the checker's verdict.
#pragma once

#include <string>
#include <vector>

#include "check/check.hpp"

namespace hocket {

class Review {
 public:
  explicit Review(const Kernel& source);

  // Checks one way of compiling the kernel. Returns false if it is the compiler's own, is not proved, and
  // `has_simpler`. Otherwise a refutation is thrown, and an unknown verdict is let through with a warning.
  bool accepts(const Kernel& machine, bool has_simpler);

  [[nodiscard]] bool is_proved() const { return verdict.kind == Verdict::Kind::Proved; }

  Verdict verdict{Verdict::Kind::Unknown};
  std::vector<std::string> warnings;

 private:
  bool is_users_;  // the source has roles of its own
};

}  // namespace hocket
