#include "compile/disk_cache.hpp"

#include <fmt/format.h>

#include <filesystem>
#include <fstream>
#include <random>
#include <sstream>

#include "compile/environment.hpp"
#include "compile/record.hpp"

namespace hocket {

DiskCache DiskCache::from_environment() {
  if (const std::string folder(variable("HOCKET_CACHE_DIR")); !folder.empty()) return DiskCache(folder);
  if (const std::string caches(variable("XDG_CACHE_HOME")); !caches.empty()) return DiskCache(caches + "/hocket");
  const std::string home(variable("HOME"));
  return DiskCache(home.empty() ? "" : home + "/.cache/hocket");
}

std::optional<Binary> DiskCache::find(std::string_view key) const {
  if (folder_.empty()) return std::nullopt;
  std::ostringstream record;
  record << std::ifstream(path_of(key), std::ios::binary).rdbuf();
  std::vector<std::string> fields = unpack_record(record.view());
  if (fields.size() != 4 || fields[0] != key) return std::nullopt;
  return Binary{std::move(fields[1]), std::move(fields[2]), std::move(fields[3])};
}

void DiskCache::store(std::string_view key, const Binary& binary) const {
  if (folder_.empty()) return;
  std::error_code failed;
  std::filesystem::create_directories(folder_, failed);
  // Process ids would not do for the draft's name: containers and machines may share the folder.
  const std::string path = path_of(key);
  const std::string draft = fmt::format("{}.{:08x}.draft", path, std::random_device{}());
  std::ofstream file(draft, std::ios::binary);
  file << pack_record({key, binary.ptx, binary.cubin, binary.log});
  file.close();
  if (file) std::filesystem::rename(draft, path, failed);
  if (!file || failed) std::filesystem::remove(draft, failed);
}

std::string DiskCache::path_of(std::string_view key) const {
  return fmt::format("{}/{:016x}.kernel", folder_, std::hash<std::string_view>{}(key));
}

}  // namespace hocket
