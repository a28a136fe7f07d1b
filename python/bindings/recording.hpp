#pragma once

#include "bindings.hpp"
#include "runtime/recording.hpp"

namespace hocket {

// Dicts, lists, strings and numbers, so that it can be saved as JSON and read on another machine.
nb::object plain_data(const Recording& recording);

}  // namespace hocket
