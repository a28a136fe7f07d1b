// Keeps binaries between processes, one file for each.
//
// A file holds its whole key and a checksum, so neither a collision of names nor damage gives a wrong binary. It
// appears by rename, so processes share a folder without locks. The cache never fails: what cannot be read is a miss,
// and what cannot be written is forgotten.
//
// There is no index to keep in step with the files. A hit sets its file's time, and each store lists the folder and
// removes the oldest files until the rest fit the limit. Listing is cheap beside the compile that comes before it.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "compile/nvrtc.hpp"

namespace hocket {

class DiskCache {
 public:
  struct Usage {
    std::size_t files = 0;
    std::uint64_t bytes = 0;
  };

  // An empty name turns the cache off. The limit is in bytes.
  DiskCache(std::string folder, std::uint64_t limit) : folder_(std::move(folder)), limit_(limit) {}

  // In HOCKET_CACHE_DIR, or else in the user's cache folder, with the limit of HOCKET_CACHE_MIB.
  static DiskCache from_environment();

  [[nodiscard]] const std::string& folder() const { return folder_; }
  [[nodiscard]] std::uint64_t limit() const { return limit_; }
  [[nodiscard]] std::optional<Binary> find(std::string_view key) const;
  void store(std::string_view key, const Binary& binary) const;

  // These see only the files that the cache made, so it may share a folder with anything.
  [[nodiscard]] Usage usage() const;
  void shrink_to(std::uint64_t bytes) const;

 private:
  [[nodiscard]] std::string path_of(std::string_view key) const;

  std::string folder_;
  std::uint64_t limit_;
};

}  // namespace hocket
