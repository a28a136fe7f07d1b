#include "emulate/tensor_core.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <vector>

namespace hocket::emulate {
namespace {

constexpr uint32_t kStrip = 8;  // columns that one accumulator fragment spans

template <FloatFormat kFormat, int kBits>
const float* value_table() {
  static const std::vector<float> kValues = [] {
    std::vector<float> values(1 << kBits);
    for (size_t bits = 0; bits < values.size(); ++bits) values[bits] = static_cast<float>(decode(kFormat, bits));
    return values;
  }();
  return kValues.data();
}

template <typename Bits, typename Convert>
void unpack_as(std::span<const std::byte> data, float* out, size_t stride, Convert convert) {
  for (size_t offset = 0; offset < data.size(); offset += sizeof(Bits), out += stride) {
    Bits bits = 0;
    std::memcpy(&bits, &data[offset], sizeof bits);
    *out = convert(bits);
  }
}

void unpack(Type type, std::span<const std::byte> data, float* out, size_t stride) {
  using enum FloatFormat;
  if (!type.is_float()) {
    unpack_as<uint8_t>(data, out, stride, [=](uint8_t bits) { return static_cast<int16_t>(type.extend(bits)); });
  } else if (type.format == TF32) {
    unpack_as<uint32_t>(data, out, stride, [](uint32_t bits) { return std::bit_cast<float>(bits & 0xffffe000); });
  } else if (type.format == BF16) {
    unpack_as<uint16_t>(data, out, stride, [](uint32_t bits) { return std::bit_cast<float>(bits << 16); });
  } else if (type.format == F16) {
    unpack_as<uint16_t>(data, out, stride, [table = value_table<F16, 16>()](uint16_t bits) { return table[bits]; });
  } else {
    const float* table = type.format == E4M3 ? value_table<E4M3, 8>() : value_table<E5M2, 8>();
    unpack_as<uint8_t>(data, out, stride, [=](uint8_t bits) { return table[bits]; });
  }
}

std::span<const std::byte> register_bytes(Warp& warp, Row row, int lane) {
  return std::as_bytes(std::span(&warp[row][lane], 1)).first(4);
}

}  // namespace

void Product::set_a(uint32_t row, uint32_t k, bool along_depth, std::span<const std::byte> data) {
  unpack(form_.a, data, &a_[row * kMaxDepth + k], along_depth ? 1 : kMaxDepth);
}

void Product::set_b(uint32_t column, uint32_t k, bool along_depth, std::span<const std::byte> data) {
  unpack(form_.b, data, &b_[(column / kStrip * kMaxDepth + k) * kStrip + column % kStrip], along_depth ? kStrip : 1);
}

void Product::set_a(Warp& warp, std::span<const Row> registers) {
  for (uint32_t r = 0; r < registers.size(); ++r) {
    for (int lane = 0; lane < kLanes; ++lane) {
      set_a(lane / 4 + 8 * (r % 2), (16 * (r / 2) + 4 * (lane % 4)) / form_.a.size(), true,
            register_bytes(warp, registers[r], lane));
    }
  }
}

void Product::set_b(Warp& warp, std::span<const Row> registers) {
  for (uint32_t r = 0; r < registers.size(); ++r) {
    for (int lane = 0; lane < kLanes; ++lane) {
      set_b(lane / 4, (16 * r + 4 * (lane % 4)) / form_.b.size(), true, register_bytes(warp, registers[r], lane));
    }
  }
}

// In each strip of 8 columns, lane l has columns 2 (l % 4) and the next, of row l / 4 and then of the row 8 below.
void Product::accumulate(Warp& warp, std::span<const Row> results, std::span<const Row> addends) const {
  const bool is_packed = form_.accumulator.bits == 16;
  for (uint32_t strip = 0; strip < form_.columns / kStrip; ++strip) {
    const float* b = &b_[strip * kMaxDepth * kStrip];
    for (uint32_t row = 0; row < kRows; ++row) {
      std::array<float, kStrip> sums{};
      for (uint32_t k = 0; k < form_.depth; ++k) {
        const float a = a_[row * kMaxDepth + k];
#pragma GCC unroll 8
        for (uint32_t column = 0; column < kStrip; ++column) sums[column] += a * b[k * kStrip + column];
      }
      const uint32_t pair = 2 * strip + row / 8;
      for (uint32_t half = 0; half < 2; ++half) {
        const uint32_t index = is_packed ? pair : 2 * pair + half;
        const uint32_t shift = is_packed ? 16 * half : 0;
        uint64_t* result = warp[results[index]] + row % 8 * 4;
        const uint64_t* addend = addends.empty() ? nullptr : warp[addends[index]] + row % 8 * 4;
        for (uint32_t i = 0; i < 4; ++i) {
          const uint64_t sum = add(sums[2 * i + half], addend != nullptr ? addend[i] >> shift : 0);
          result[i] = is_packed ? (result[i] & ~(uint64_t{0xffff} << shift)) | sum << shift : sum;
        }
      }
    }
  }
}

inline uint64_t Product::add(float product, uint64_t addend) const {
  const Type type = form_.accumulator;
  if (!type.is_float()) {
    const int64_t sum = static_cast<int32_t>(addend) + static_cast<int64_t>(product);
    return form_.saturates ? std::clamp<int64_t>(sum, INT32_MIN, INT32_MAX) : sum;
  }
  if (type.bits == 16) return encode(type.format, decode(type.format, addend) + form_.scale * product);
  const float sum = std::bit_cast<float>(static_cast<uint32_t>(addend)) + form_.scale * product;
  return std::bit_cast<uint32_t>(sum) & (form_.keeps_13_bits ? 0xfffffc00 : 0xffffffff);
}

}  // namespace hocket::emulate
