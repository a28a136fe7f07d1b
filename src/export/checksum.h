/* Ties a launcher to its cubin. This is 64-bit FNV-1a. */

#include <stddef.h>
#include <stdint.h>

static inline uint64_t hk_checksum(const void* data, size_t size) {
  uint64_t hash = UINT64_C(0xcbf29ce484222325);
  for (size_t i = 0; i < size; ++i) hash = (hash ^ ((const unsigned char*)data)[i]) * UINT64_C(0x100000001b3);
  return hash;
}
