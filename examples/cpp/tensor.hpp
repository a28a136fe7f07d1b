// The examples' arrays of bfloat16, which are on the GPU if there is one and HOCKET_BACKEND is not set.
#pragma once

#include <hocket/hocket.hpp>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <optional>
#include <random>
#include <vector>

namespace ct = hocket;

inline bool uses_gpu() { return std::getenv("HOCKET_BACKEND") == nullptr && ct::gpu::is_available(); }

class Tensor {
 public:
  // Of random numbers from -1 to 1.
  Tensor(const ct::Shape& shape, unsigned seed) : shape_(shape) {
    std::int64_t size = 1;
    for (const std::int64_t extent : shape) size *= extent;
    std::mt19937 random(seed);
    std::uniform_real_distribution<float> uniform(-1, 1);
    while (std::ssize(bits_) < size) bits_.push_back(std::bit_cast<std::uint32_t>(uniform(random)) >> 16);
    if (uses_gpu()) device_.emplace(bits_.data(), ct::bfloat16, shape);
  }

  operator ct::ArrayRef() {
    return device_ ? ct::ArrayRef(*device_) : ct::host_array(bits_.data(), ct::bfloat16, shape_);
  }

  // Waits for the kernels that write it, so that it can be read.
  void fetch() {
    if (device_) device_->copy_to(bits_.data());
  }

  float operator[](std::int64_t index) const { return std::bit_cast<float>(std::uint32_t{bits_[index]} << 16); }

 private:
  ct::Shape shape_;
  std::vector<std::uint16_t> bits_;
  std::optional<ct::gpu::DeviceArray> device_;
};

// Allows for the rounding of a result to bfloat16, and for that of what it was computed from. NaN is not close.
inline bool is_close(double actual, double expected) {
  return std::abs(actual - expected) <= 0.004 + std::abs(expected) / 128;
}
