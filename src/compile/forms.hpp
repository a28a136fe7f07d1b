// The ways in which a kernel uses instructions that the portable path lacks.
//
// On a GPU that has never run them, what can be misread is such a *form*: a kind of product, a shape, a swizzle or a
// layout of scales. A self-test tries each, and only those that have passed are used by default.
#pragma once

#include <map>
#include <set>
#include <string>

#include "ir/kernel.hpp"

namespace hocket {

using Forms = std::set<std::string>;  // each in words

Forms forms_of(const Kernel& machine);

// What a GPU's self-tests have shown.
struct Trials {
  std::string portable;  // the targets between which they decide
  std::string native;
  std::map<std::string, Forms> passed;  // by the NVRTC that assembled them
};

}  // namespace hocket
