// Roles, channels and futures, as docs/temporal.md describes them. A kernel that uses any is scheduled as written.
#pragma once

#include <string>

#include "hocket/control.hpp"
#include "hocket/memory.hpp"
#include "hocket/operations.hpp"

namespace hocket::v1 {

// ---- Futures --------------------------------------------------------------------------------------------------------

// A variable that holds a tile that is still being loaded or multiplied. It must be waited for, put in a channel, or
// given to `mma_async` as its accumulator.
class Future {
 public:
  Future() = default;
  Future(const Tile& tile);  // already complete

  [[nodiscard]] DType dtype(Here = Here::current()) const;
  [[nodiscard]] Shape shape(Here = Here::current()) const;

  Tile wait(Here = Here::current()) const;

  // The same load, with axes of extent 1 added or dropped, or with its axes reordered.
  [[nodiscard]] Future reshape(const Shape& shape, Here = Here::current()) const;
  [[nodiscard]] Future permute(const Shape& axes, Here = Here::current()) const;

 private:
  friend detail::Access;
  explicit Future(detail::Handle handle) : variable_(handle) {}

  detail::Variable variable_;
};

Future load_async(Array array, const Index& index, const Shape& shape, const LoadOptions& = {}, Here = Here::current());
Future load_at_async(Array array, const Index& offset, const Shape& shape, const LoadOptions& = {},
                     Here = Here::current());
Future gather_async(Array array, const Index& indices, const GatherOptions& = {}, Here = Here::current());
Future mma_async(TileLike x, TileLike y, const Future& acc, const MmaOptions& = {});

// ---- Channels -------------------------------------------------------------------------------------------------------

struct TileType {
  Shape shape;
  DType dtype;
};

struct ChannelOptions {
  std::string name{};  // for reports and errors
  // What a slot holds. It is needed only where a `get` comes before every `put` in the source.
  std::vector<TileType> items{};
};

// A ring of slots in shared memory. One role fills them, and each role that reads gets all of them, in order.
class Channel {
 public:
  // Waits for an empty slot, and fills it with tiles, scalars or the futures of loads, or with nothing.
  void put(const std::vector<Future>& items = {}, Here = Here::current()) const;

  // Waits for the next full slot and borrows its N items: `auto [x, y] = operands.get<2>()`. One comes as a Tile.
  template <std::size_t N = 1>
  auto get(Here here = Here::current()) const {
    const Tiles items = borrow(N, here);
    if constexpr (N == 1) {
      return items[0];
    } else if constexpr (N > 1) {
      return [&]<std::size_t... I>(std::index_sequence<I...>) {
        return std::array{items[I]...};
      }(std::make_index_sequence<N>());
    }
  }

  // Returns the oldest slot that this role has borrowed. Its tiles are then dead.
  void consumed(Here = Here::current()) const;

  // Leaves the next slot to another role. Of the roles that skip, exactly one gets each slot.
  void skip(Here = Here::current()) const;

 private:
  friend detail::Access;
  explicit Channel(detail::Handle handle) : handle_(handle) {}
  [[nodiscard]] Tiles borrow(std::size_t count, Here here) const;

  const detail::Handle handle_;
};

Channel channel(int depth, const ChannelOptions& = {}, Here = Here::current());
Tile copy(TileLike x);  // a copy of a borrowed tile outlives the slot

// ---- Roles ----------------------------------------------------------------------------------------------------------

struct RoleOptions {
  int warp_groups = 1;
  std::optional<int> warps{};      // in place of `warp_groups`, for a kernel's only role
  std::optional<int> registers{};  // each thread's budget
};

// Gives the body warps of their own. It cannot assign a variable that is declared outside it.
void role(const std::string& name, const Body& body, Here = Here::current());
void role(const std::string& name, const RoleOptions& options, const Body& body, Here = Here::current());

struct BlockOrder {
  std::optional<int> band{};
  std::optional<int> band_axis{};
  std::optional<int> sweep_axis{};
  std::optional<int> grows_along{};
  std::optional<int> shrinks_along{};
  std::optional<int> cluster{};
  std::optional<int> cluster_axis{};
};

// `for (auto [x, y, z] : ct::blocks())` makes the kernel persistent. It carries no variable from block to block.
Loop<Block> blocks(const BlockOrder& order = {}, Here = Here::current());

// `for (auto [count, block] : ct::enumerate(ct::blocks()))` also counts the blocks of this resident one.
inline Loop<std::pair<Tile, Block>> enumerate(const Loop<Block>& blocks) {
  return Loop<std::pair<Tile, Block>>([=] { return detail::Pass(blocks.begin()); });
}

// The warp groups of a role pass through the body one after another. The other two are its halves.
void turn(const Body& body, Here = Here::current());
void take_turn(Here = Here::current());
void pass_turn(Here = Here::current());

}  // namespace hocket::v1
