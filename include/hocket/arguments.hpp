// Arrays as the host passes them to a kernel.
#pragma once

#include <memory>
#include <optional>

#include "hocket/dtypes.hpp"

namespace hocket::v1 {

// Memory that a kernel takes as an Array. It owns nothing.
struct ArrayRef {
  const void* data = nullptr;
  DType dtype = float32;
  Shape shape{};
  Shape strides{};           // in elements; empty for a dense row-major array
  std::optional<int> gpu{};  // the ordinal of the GPU that holds it, or none for the host
  bool writable = true;
};

// A pointer to const makes an array that a kernel may not write.
ArrayRef host_array(void* data, DType dtype, Shape shape, Shape strides = {});
ArrayRef host_array(const void* data, DType dtype, Shape shape, Shape strides = {});

// These ask the driver which GPU holds the memory.
ArrayRef device_array(void* data, DType dtype, Shape shape, Shape strides = {});
ArrayRef device_array(const void* data, DType dtype, Shape shape, Shape strides = {});

namespace gpu {

// Whether there is a GPU with a driver for CUDA 13. This starts the driver.
bool is_available();

// A dense row-major array on a GPU, for programs that have no framework to hold one. Copies of the object share it.
// Making one, and `copy_to`, wait for all work on that GPU.
class DeviceArray {
 public:
  DeviceArray(const void* host, DType dtype, Shape shape, std::optional<int> gpu = {});  // by default, the current GPU

  void copy_to(void* host) const;
  operator const ArrayRef&() const { return array_; }

 private:
  struct Buffer;

  std::shared_ptr<const Buffer> buffer_;
  ArrayRef array_;
};

}  // namespace gpu
}  // namespace hocket::v1
