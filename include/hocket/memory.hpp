// Arrays in global memory as a kernel sees them, with their loads, stores and atomics.
#pragma once

#include "hocket/tile.hpp"

namespace hocket::v1 {

enum class PaddingMode : std::uint8_t { Undetermined, Zero, NegZero, Nan, PosInf, NegInf };
enum class MemoryOrder : std::uint8_t { Weak, Relaxed, Acquire, Release, AcqRel };
enum class MemoryScope : std::uint8_t { None, Block, Device, Sys };
enum class Eviction : std::uint8_t { Normal, First, Last };

struct LoadOptions {
  Shape order{};  // tile axis k walks array axis order[k]
  PaddingMode padding_mode = PaddingMode::Undetermined;
  bool check_bounds = true;
  std::optional<int> latency{};
  bool allow_tma = true;
  MemoryOrder memory_order = MemoryOrder::Weak;
  MemoryScope memory_scope = MemoryScope::None;
  Eviction eviction = Eviction::Normal;
  std::optional<int> unroll{};
};

struct StoreOptions {
  Shape order{};
  bool check_bounds = true;
  std::optional<int> latency{};
  bool allow_tma = true;
  MemoryOrder memory_order = MemoryOrder::Weak;
  MemoryScope memory_scope = MemoryScope::None;
  Eviction eviction = Eviction::Normal;
  std::optional<int> unroll{};
};

struct GatherOptions {
  TileLike mask = true;
  TileLike padding_value = 0;
  bool check_bounds = true;
  std::optional<int> latency{};
  Eviction eviction = Eviction::Normal;
  std::optional<int> unroll{};
};

struct ScatterOptions {
  TileLike mask = true;
  bool check_bounds = true;
  std::optional<int> latency{};
  Eviction eviction = Eviction::Normal;
  std::optional<int> unroll{};
};

struct AtomicOptions {
  bool check_bounds = true;
  MemoryOrder memory_order = MemoryOrder::AcqRel;
  MemoryScope memory_scope = MemoryScope::Device;
};

// A strided view of global memory. As a kernel's parameter, it has int32 extents and strides. It cannot be assigned.
class Array {
 public:
  [[nodiscard]] DType dtype(Here = Here::current()) const;
  [[nodiscard]] int ndim(Here = Here::current()) const;
  [[nodiscard]] Tile shape(int axis, Here = Here::current()) const;
  [[nodiscard]] Tile strides(int axis, Here = Here::current()) const;

  [[nodiscard]] Array slice(int axis, TileLike start, TileLike stop) const;

 private:
  friend detail::Access;
  explicit Array(detail::Handle handle) : handle_(handle) {}

  const detail::Handle handle_;
};

// A kernel's parameter that is a list of arrays of one dtype and rank.
class ArrayList {
 public:
  [[nodiscard]] Tile size(Here = Here::current()) const;
  [[nodiscard]] Array operator[](TileLike index) const;

 private:
  friend detail::Access;
  explicit ArrayList(detail::Handle handle) : handle_(handle) {}

  const detail::Handle handle_;
};

// By tiles: along axis k, the tile starts at the element index[k] * shape[k].
Tile num_tiles(Array array, int axis, const Shape& shape, const Shape& order = {}, Here = Here::current());
Tile load(Array array, const Index& index, const Shape& shape, const LoadOptions& = {}, Here = Here::current());
void store(Array array, const Index& index, TileLike tile, const StoreOptions& = {}, Here = Here::current());

// By tiles that start at any element.
Tile load_at(Array array, const Index& offset, const Shape& shape, const LoadOptions& = {}, Here = Here::current());
void store_at(Array array, const Index& offset, TileLike tile, const StoreOptions& = {}, Here = Here::current());

// By elements: one integer tile or scalar for each axis, which broadcast together.
Tile gather(Array array, const Index& indices, const GatherOptions& = {}, Here = Here::current());
void scatter(Array array, const Index& indices, TileLike value, const ScatterOptions& = {}, Here = Here::current());

// These index as `gather` does, and give the old elements.
Tile atomic_cas(Array array, const Index& indices, TileLike expected, TileLike desired, const AtomicOptions& = {});
Tile atomic_xchg(Array array, const Index& indices, TileLike update, const AtomicOptions& = {});
Tile atomic_add(Array array, const Index& indices, TileLike update, const AtomicOptions& = {});
Tile atomic_min(Array array, const Index& indices, TileLike update, const AtomicOptions& = {});
Tile atomic_max(Array array, const Index& indices, TileLike update, const AtomicOptions& = {});
Tile atomic_and(Array array, const Index& indices, TileLike update, const AtomicOptions& = {});
Tile atomic_or(Array array, const Index& indices, TileLike update, const AtomicOptions& = {});
Tile atomic_xor(Array array, const Index& indices, TileLike update, const AtomicOptions& = {});

// Adds a tile where `store` would put it, with a relaxed atomic add on each element.
void atomic_store_add(Array array, const Index& index, TileLike update);

}  // namespace hocket::v1
