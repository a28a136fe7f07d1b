#include "target/rates.hpp"

namespace hocket {
namespace {

constexpr Rates kH100{
    .cycles = 1.85,
    .shared_bytes = 450,
    .loaded_bytes = 165,
    .stored_bytes = 56.5,
    .exchanged_bytes = 17.7,
    .latency = 630,
    .step = 3,
    .block = 103,
    .exchange = 259,
    .to_decode = 11,
    .to_split = 37,
    .to_promote = 1,
    .to_scale = 5,
    .two_lines = 1.15,
    .split_sectors = 1.24,
    .by_copies = 5.47,
    .by_registers = 24.7,
    .narrow_stores = 2.24,
    .thread_stores = 2.61,
    .deferred_stores = 0.396,
    .paired_steps = 1.03,
    .paired_loads = 0.815,
    .uneven_blocks = 1.09,
    .chain_wait = 367,
    .chain_instruction = 4,
    .one_group = 0.6,
    .three_groups = 1.48,
    .four_groups = 1.8,
    .narrowest = 48,
    .chain_ends = 0.16,
    .chain_block = 130,
    .last_block = 0.26,
    .last_block_in_order = 0.4,
    .launch = 1370,
    .late_launch = 533,
    .pair = 781,
    .cached_bytes = 12600,
    .streamed_bytes = 3070,
    .both_ways = 1.12,
    .filled_bytes = 3950,
    .overlap_in_step = 3.1,
    .overlap_in_launch = 2.88,
    .overlap_with_filling = 1.47,
};

}  // namespace

const Rates& rates_of(const Target& /*target*/) { return kH100; }

}  // namespace hocket
