// The arguments of an exported kernel's C function, and what the kernel assumes of them.
#pragma once

#include <string>
#include <vector>

#include "export/export.hpp"

namespace hocket {

struct CSignature {
  struct Assumption {
    std::string condition;  // "a_.strides[0] % 8 == 0"
    std::string words;      // "a.strides[0] must be a multiple of 8"
  };

  std::vector<std::string> declarations;  // "hocket_array2 a_"
  std::vector<int> ranks;                 // of the arrays
  std::vector<std::string> parameters;    // for each of the IR's, the C variable that holds it
  std::vector<std::string> preparations;  // statements that come before the checks
  std::vector<Assumption> assumptions;
};

CSignature c_signature(const Specialization& specialization, const LaunchPlan& plan);

}  // namespace hocket
