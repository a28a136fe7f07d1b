// PyTorch's tensors: what DLPack says of them, with no Python call, and what it leaves out.
#pragma once

#include <optional>

#include "bindings.hpp"
#include "dlpack.hpp"
#include "runtime/arguments.hpp"

namespace hocket {

bool is_tensor(nb::handle object);

// 0 unless the object is a tensor whose first element is on a GPU.
std::uint64_t address_on_gpu(nb::handle object);

// Nothing unless the object is a tensor. One whose memory does not hold its values is a TypeError.
std::optional<Array> array_of_tensor(nb::handle object);

// The same for a tensor of any dtype, with nothing in place of an error.
std::optional<RawArray> memory_of_tensor(nb::handle tensor);

// One that has just been allocated needs no checks.
Array memory_of_new_tensor(nb::handle tensor);

// PyTorch's current stream on the GPU that holds this tensor.
Stream current_stream_of(nb::handle tensor, int gpu);

// Tells autograd that a tuple of tensors are overwritten, as an in-place op does.
void mark_overwritten(nb::handle tensors);

}  // namespace hocket
