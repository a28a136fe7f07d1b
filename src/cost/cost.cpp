#include "cost/cost.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <initializer_list>

namespace hocket::cost {
namespace {

constexpr double kLanesPerSm = 128;
constexpr double kSpecialLanesPerSm = 16;
constexpr int kCopyAlignment = 4;          // that cp.async needs
constexpr double kMostSlots = 8;           // of a ring
constexpr double kStagedBytes = 16 << 10;  // for the stores of a warp group
constexpr double kSumBytes = 4;            // of an element that ranks exchange
constexpr double kKeptBytes = 24 << 20;    // of results, that L2 takes without writing any back
constexpr double kFewWaves = 4;
constexpr double kSmsInGroup = 16;
constexpr double kSmsInWholeGroups = 0.91;  // of all, since groups differ in size
constexpr double kHeldSums = 128 * 256;     // that leave registers to hold a finished tile too
constexpr double kEvenShare = 0.88;         // of the places for blocks

// Their sum where `overlap` is 1, and the greatest as it grows.
double overlapped(std::initializer_list<double> times, double overlap) {
  double sum = 0;
  for (const double time : times) sum += std::pow(time, overlap);
  return std::pow(sum, 1 / overlap);
}

constexpr std::int64_t kSplitBytes = 6 * 2;  // that a float32 counts for, in six products of bfloat16

bool splits(const ProductUnit& unit, const Product& product) {
  return product.dtype == DType::F32 && unit.splits_float32;
}

bool is_long(const Product& product, const Step& step) {
  return step.trips * static_cast<double>(product.k) > kMostTermsOfShortSum &&
         std::min(product.m, product.n) >= kNarrowestSplit;
}

// By how long the casts of each warp's operands outlast its products in float64, as they do in a small tile.
double widening_cycles(const Product& product, int warp_groups) {
  const double warps = kWarpsPerGroup * warp_groups;
  const double across =
      std::max(std::sqrt(warps * static_cast<double>(product.n) / static_cast<double>(product.m)), 1.0);
  const double casts = static_cast<double>(product.k) *
                       ((static_cast<double>(product.m) * across) + (static_cast<double>(product.n) * warps / across));
  return std::max(casts / kSpecialLanesPerSm -
                      static_cast<double>(product_cycles(kWideMmaSync, product.m, product.n, 4 * product.k)),
                  0.0);
}

double bytes_of(const Transfer& transfer) { return transfer.rows * transfer.row_bytes; }

// From 1 where rows start on lines, toward `slowness` as they start anywhere.
double by_alignment(const Transfer& transfer, double slowness) {
  return 1 + ((slowness - 1) * (kLineBytes - std::min(transfer.alignment, kLineBytes)) / kLineBytes);
}

class Model {
 public:
  Model(const Work& work, const Target& target, const Rates& rates, int sms)
      : work_(work),
        target_(target),
        rates_(rates),
        sms_(sms),
        ranks_(target.features.largest_cluster > 1 ? work.ranks : 1),
        is_paired_(work.is_paired && ranks_ == 1 && target.features.largest_cluster > 1),
        waves_(std::max(std::ceil(static_cast<double>(work.blocks) / places()), 1.0)),
        together_(std::min<double>(waves_, work.blocks_per_sm)) {}

  [[nodiscard]] double launch() const {
    double loaded = 0;
    double filled = 0;
    for (const Step& step : work_.steps) {
      for (const Transfer& load : step.loads) {
        const double times = static_cast<double>(work_.blocks) * step.trips;
        const double saving = load.is_shared && is_paired_ ? rates_.paired_loads : 1;
        loaded += times * bytes_of(load) * load.live * slowness(load) * saving;
        if (load.alignment >= kTmaAlignment && target_.features.tma)
          filled += times * own_bytes(load) * (1 - load.live);
      }
    }
    const double busy =
        overlapped({busy_waves() * block(), loaded / rates_.cached_bytes, streaming()}, rates_.overlap_in_launch);
    return rates_.launch + (is_late() ? rates_.late_launch : 0) + (is_paired_ ? rates_.pair : 0) +
           overlapped({busy, filled / rates_.filled_bytes}, rates_.overlap_with_filling);
  }

  // For how long it takes up an SM. While it only waits, the SM's other blocks work.
  [[nodiscard]] double block() const {
    double steps = 0;
    for (const Step& each : work_.steps) {
      const double trips = (ranks_ > 1 ? std::ceil(each.trips / ranks_) : each.trips) * unevenness();
      steps += (trips + (is_chain() ? rates_.chain_ends : 0)) * step(each);
    }
    double waiting = rates_.block + (is_chain() ? rates_.chain_block : 0) + (ranks_ > 1 ? rates_.exchange : 0);
    for (const Transfer& store : work_.stores)
      waiting += bytes_of(store) / ranks_ * store_slowness(store) / rates_.stored_bytes;
    return steps + (waiting / std::sqrt(together_)) + (exchanged_bytes() / rates_.exchanged_bytes);
  }

 private:
  // How many blocks of the grid have SMs of their own at once. A cluster lies within one group of SMs.
  [[nodiscard]] double places() const {
    const double groups = kSmsInWholeGroups * sms_ / kSmsInGroup;
    return std::max(std::floor(ranks_ > 2 ? groups * std::floor(kSmsInGroup / ranks_) : 1.0 * sms_ / ranks_), 1.0);
  }

  // A long launch is short of power, so the SMs that idle in its last wave let the others run faster.
  [[nodiscard]] double busy_waves() const {
    return waves_ > kFewWaves ? (waves_ + (static_cast<double>(work_.blocks) / places())) / 2 : waves_;
  }

  // The steps of the busiest SM, over those of as many blocks of the mean length.
  [[nodiscard]] double unevenness() const {
    if (work_.longest <= 1) return 1;
    const double tail = work_.latest * (work_.is_in_order ? rates_.last_block_in_order : rates_.last_block);
    const double busiest = std::max(work_.longest, (static_cast<double>(work_.blocks) / places()) + tail);
    return std::min(busiest / waves_, work_.longest);
  }

  [[nodiscard]] bool is_chain() const { return work_.waits > 0; }

  [[nodiscard]] double chain_cycles(double instructions) const {
    const std::array crowding{rates_.one_group, 1.0, rates_.three_groups, rates_.four_groups};
    const double of_thread = instructions / (kWarpsPerGroup * kLanes * work_.warp_groups);
    return ((work_.waits * rates_.chain_wait) + (of_thread * rates_.chain_instruction)) *
           crowding.at(std::clamp(work_.warp_groups, 1, 4) - 1);
  }

  [[nodiscard]] double fullness() const { return static_cast<double>(work_.blocks) / places() / work_.blocks_per_sm; }
  [[nodiscard]] bool is_late() const { return fullness() > 0.5; }

  [[nodiscard]] double streaming() const {
    double stored = 0;
    for (const Transfer& store : work_.stores)
      stored += static_cast<double>(work_.blocks) * bytes_of(store) * store.live;
    const double slowness = is_late() && fullness() < kEvenShare ? rates_.uneven_blocks : 1;
    const double moved = (work_.footprint + work_.rewritten) * (work_.rewritten > 0 ? rates_.both_ways : 1);
    return (moved + std::max(stored - kKeptBytes, 0.0)) * slowness / rates_.streamed_bytes;
  }

  [[nodiscard]] double step(const Step& step) const {
    double products = 0;
    double shared = 0;
    double instructions = step.instructions + (step.decoded * rates_.to_decode) + (step.promoted * rates_.to_promote) +
                          (step.scaled * rates_.to_scale);
    for (const Product& product : step.products) {
      const ProductUnit& unit = unit_for(product, step);
      const bool is_split = splits(unit, product);
      const std::int64_t k_bytes = product.k * (is_split ? kSplitBytes : byte_width(product.dtype));
      if (is_split) instructions += static_cast<double>(product.m * product.k) * rates_.to_split;
      const auto narrowest = static_cast<std::int64_t>(is_chain() && unit.is_asynchronous() ? rates_.narrowest : 0);
      products += static_cast<double>(product_cycles(unit, product.m, std::max(product.n, narrowest), k_bytes));
      if (&unit == &kWideMmaSync) products += widening_cycles(product, work_.warp_groups);
      if (unit.right == Storage::Shared) {  // each instruction reads all of the right operand
        const std::int64_t rows = product.m + (product.n * (product.m / unit.m));
        shared += static_cast<double>(rows * k_bytes);
      }
    }
    double loading = 0;
    double slot = 0;
    for (const Transfer& load : step.loads) {
      loading += own_bytes(load) * (load.alignment < kTmaAlignment ? thread_slowness(load) : slowness(load));
      slot += bytes_of(load);
    }
    const double arithmetic =
        std::max((instructions + step.transcendentals) / kLanesPerSm, step.transcendentals / kSpecialLanesPerSm);
    const double own = is_chain() ? chain_cycles(instructions + step.transcendentals) : arithmetic;
    const double computing = overlapped({products, own}, work_.warp_groups * together_) / rates_.cycles;
    const double multiplying = overlapped({computing, (shared + slot) / rates_.shared_bytes}, 8);
    const double time =
        overlapped({multiplying, loading / rates_.loaded_bytes, slot > 0 ? waiting_for_slot(step, slot) : 0},
                   rates_.overlap_in_step);
    return (time * (is_paired_ ? rates_.paired_steps : 1)) + rates_.step;
  }

  // All of a ring's slots but one are being filled at once.
  [[nodiscard]] double waiting_for_slot(const Step& step, double slot_bytes) const {
    const double room = static_cast<double>(target_.shared_bytes_each(work_.blocks_per_sm)) -
                        (kStagedBytes * work_.warp_groups) - exchanged_bytes();
    const bool has_one_ring = !is_chain() && step.scaled + step.decoded == 0 && step.products.size() == 1;
    const double at_most = std::floor((room + (has_one_ring ? kStagedBytes * work_.warp_groups / 2 : 0)) / slot_bytes);
    const double slots = std::clamp(std::floor(room / slot_bytes), std::min<double>(at_most, kAmpleSlots), kMostSlots);
    return rates_.latency / std::max(slots - 1, 0.5) / together_;
  }

  [[nodiscard]] double sums() const {
    double sums = 0;
    for (const Step& step : work_.steps) {
      for (const Product& product : step.products) sums += static_cast<double>(product.m * product.n);
    }
    return sums;
  }

  [[nodiscard]] double exchanged_bytes() const { return sums() * kSumBytes * (ranks_ - 1) / ranks_; }

  // In the mean over the waves, of which the last has no later block to hide its stores.
  [[nodiscard]] double store_slowness(const Transfer& store) const {
    if (store.alignment < kTmaAlignment) return rates_.thread_stores;
    const bool is_deferred = ranks_ == 1 && sums() <= kHeldSums;
    return by_alignment(store, rates_.narrow_stores) *
           (is_deferred ? (1 + ((waves_ - 1) * rates_.deferred_stores)) / waves_ : 1);
  }

  [[nodiscard]] const ProductUnit& unit_for(const Product& product, const Step& step) const {
    const auto takes_it = [&](const ProductUnit* unit) {
      return unit->takes(product.dtype) || (splits(*unit, product) && is_long(product, step));
    };
    return *(product.unit != nullptr ? product.unit : *std::ranges::find_if(target_.units, takes_it));
  }

  [[nodiscard]] double own_bytes(const Transfer& load) const {
    return bytes_of(load) / (load.is_shared && is_paired_ ? 2 : 1);
  }

  [[nodiscard]] double slowness(const Transfer& load) const {
    return by_alignment(load, rates_.two_lines) * (load.alignment < kSectorBytes ? rates_.split_sectors : 1);
  }

  // Threads wait for what they load into registers, so another block's go on meanwhile.
  [[nodiscard]] double thread_slowness(const Transfer& load) const {
    return load.alignment < kCopyAlignment ? rates_.by_registers / together_
                                           : rates_.by_copies * std::sqrt(1.0 * kCopyAlignment / load.alignment);
  }

  const Work& work_;
  const Target& target_;
  const Rates& rates_;
  int sms_;
  int ranks_;  // clusters are hints, which some targets ignore
  bool is_paired_;
  double waves_;
  double together_;  // how many blocks share an SM
};

}  // namespace

std::int64_t product_cycles(const ProductUnit& unit, std::int64_t m, std::int64_t n, std::int64_t k_bytes) {
  return m * n * k_bytes / unit.bytes_per_cycle;
}

double block_nanoseconds(const Work& work, const Target& target, const Rates& rates) {
  return Model(work, target, rates, 1).block();
}

double nanoseconds(const Work& work, const Target& target, const Rates& rates, int sms) {
  return Model(work, target, rates, sms).launch();
}

}  // namespace hocket::cost
