// What becomes of the checker's verdict.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "check/check.hpp"

namespace hocket {

class Review {
 public:
  explicit Review(const Kernel& source);

  // Checks one way of compiling the kernel. Returns false if it is the compiler's own, is not proved, and
  // `has_simpler`. Otherwise a refutation is thrown, and an unknown verdict is let through with a warning.
  //
  // What it accepts has been given to `build`. The compiler's own ways are nearly always proved, so each is built on
  // trust while the checker runs, and built again if that was wrong.
  bool accepts(const Kernel& machine, bool has_simpler, const std::function<void(bool is_proved)>& build);

  [[nodiscard]] bool is_proved() const { return verdict.kind == Verdict::Kind::Proved; }

  Verdict verdict{Verdict::Kind::Unknown};
  std::vector<std::string> warnings;

 private:
  bool tolerates(const Kernel& machine, bool has_simpler);

  bool is_users_;  // the source has roles of its own
};

}  // namespace hocket
