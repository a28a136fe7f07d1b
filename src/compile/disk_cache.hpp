// Keeps binaries between processes, one file for each.
//
// A file holds its whole key and a checksum, so neither a collision of names nor damage gives a wrong binary. It
// appears by rename, so processes share a folder without locks. The cache never fails: what cannot be read is a miss,
// and what cannot be written is forgotten.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "compile/nvrtc.hpp"

namespace hocket {

class DiskCache {
 public:
  // An empty name turns the cache off.
  explicit DiskCache(std::string folder) : folder_(std::move(folder)) {}

  // In HOCKET_CACHE_DIR, or else in the user's cache folder.
  static DiskCache from_environment();

  [[nodiscard]] const std::string& folder() const { return folder_; }
  [[nodiscard]] std::optional<Binary> find(std::string_view key) const;
  void store(std::string_view key, const Binary& binary) const;

 private:
  [[nodiscard]] std::string path_of(std::string_view key) const;

  std::string folder_;
};

}  // namespace hocket
