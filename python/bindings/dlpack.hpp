// Reads arrays through DLPack: from a capsule, or with no Python call at all through its C exchange API.
#pragma once

#include <optional>

#include "bindings.hpp"
#include "runtime/arguments.hpp"

namespace hocket {

// Nothing unless the object's type offers the exchange API, as torch.Tensor does.
std::optional<Array> array_by_exchange(nb::handle object);

// The capsule is not consumed: the array is valid for as long as the capsule lives.
Array array_in_capsule(const nb::capsule& capsule);

}  // namespace hocket
