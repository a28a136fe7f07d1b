// Where the compiler's one exception becomes the public ones.
#pragma once

#include "ir/diagnostic.hpp"

namespace hocket::api {

[[noreturn]] void throw_publicly(const Error& error);

// Every way into the library goes through this, but for the operations, which run inside one that does.
template <class Work>
auto with_public_errors(const Work& work) {
  try {
    return work();
  } catch (const Error& error) {
    throw_publicly(error);
  }
}

}  // namespace hocket::api
