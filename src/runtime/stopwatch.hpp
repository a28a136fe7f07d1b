// Times the work that is put on a GPU's stream, starting from a cold L2 cache.
#pragma once

#include <functional>

#include "runtime/device_memory.hpp"

namespace hocket {

class Stopwatch {
 public:
  // Throws a Runtime error, and leaves the capture intact, if the stream is being captured.
  Stopwatch(const Device& device, Stream stream);

  // The seconds that the GPU spends on what `launch` puts on the stream.
  double time(const std::function<void()>& launch) const;

 private:
  CUcontext context_;
  Stream stream_;
  DeviceBuffer scratch_;
};

}  // namespace hocket
