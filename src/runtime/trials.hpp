// Keeps the results of self-tests in the cache folder, in a file for each model of GPU, driver and release of Hocket.
#pragma once

#include "compile/forms.hpp"
#include "runtime/device.hpp"

namespace hocket {

// Null if the GPU has no path that needs a self-test. The file is read once, so a process keeps to one choice.
const Trials* trials_of(const Device& device);

// These take the place of all that have passed with this NVRTC. Throws a Runtime error if they cannot be stored.
void store_passed_forms(const Device& device, Forms forms);

}  // namespace hocket
