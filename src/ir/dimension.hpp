// What a specialization knows of an extent or a stride.
#pragma once

#include <cstdint>
#include <optional>

namespace hocket {

struct Dimension {
  std::optional<std::int64_t> constant;
  std::int64_t divisible_by = 1;
  bool nonnegative = true;
};

}  // namespace hocket
