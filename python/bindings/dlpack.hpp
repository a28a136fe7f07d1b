// Reads arrays through DLPack: from a capsule, or with no Python call at all through its C exchange API. A description
// that a kernel cannot take is a TypeError.
#pragma once

#include <optional>

#include "bindings.hpp"
#include "runtime/arguments.hpp"

namespace hocket {

namespace dl {
struct ExchangeApi;
struct Tensor;
}  // namespace dl

// An array whose elements are of any type. They are taken for unsigned integers of their width.
struct RawArray {
  Array array;
  std::int64_t element = 0;  // stands for that type
};

class Exchange {
 public:
  // Nothing unless the type offers the API, as torch.Tensor does.
  static std::optional<Exchange> of(nb::handle type);

  [[nodiscard]] Array borrow(nb::handle object) const;
  [[nodiscard]] RawArray borrow_raw(nb::handle object) const;
  [[nodiscard]] std::uint64_t address_on_gpu(nb::handle object) const;  // 0 if it has none
  [[nodiscard]] Stream current_stream(int gpu) const;

 private:
  explicit Exchange(const dl::ExchangeApi* api) : api_(api) {}

  [[nodiscard]] dl::Tensor describe(nb::handle object) const;

  const dl::ExchangeApi* api_;
};

// The capsule is not consumed: the array is valid for as long as the capsule lives.
Array array_in_capsule(nb::handle capsule);

}  // namespace hocket
