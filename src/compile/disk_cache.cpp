#include "compile/disk_cache.hpp"

#include <fmt/format.h>
#include <fnmatch.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <random>
#include <sstream>
#include <vector>

#include "compile/environment.hpp"
#include "compile/record.hpp"

namespace hocket {
namespace {

namespace fs = std::filesystem;

constexpr std::uint64_t kDefaultMebibytes = 1024;
constexpr std::uint64_t kMostMebibytes = 1 << 30;

struct CachedFile {
  fs::path path;
  fs::file_time_type used;
  std::uint64_t bytes = 0;
};

// Drafts count too, so that one whose writer was killed goes in its turn.
bool is_cached_name(const fs::path& name) {
  return fnmatch("????????????????.kernel?(.????????.draft)", name.c_str(), FNM_EXTMATCH) == 0;
}

// Other processes add and remove files meanwhile.
std::vector<CachedFile> cached_files(const std::string& folder) {
  std::vector<CachedFile> files;
  std::error_code unlisted;
  for (fs::directory_iterator at(folder, unlisted); !unlisted && at != fs::end(at); at.increment(unlisted)) {
    if (!is_cached_name(at->path().filename())) continue;
    std::error_code gone;
    CachedFile file{.path = at->path(), .used = at->last_write_time(gone), .bytes = at->file_size(gone)};
    if (!gone) files.push_back(std::move(file));
  }
  return files;
}

std::string folder_from_environment() {
  if (const std::string_view folder = variable("HOCKET_CACHE_DIR"); !folder.empty()) return std::string(folder);
  if (const std::string caches(variable("XDG_CACHE_HOME")); !caches.empty()) return caches + "/hocket";
  const std::string home(variable("HOME"));
  return home.empty() ? "" : home + "/.cache/hocket";
}

}  // namespace

DiskCache DiskCache::from_environment() {
  return {folder_from_environment(), integer_variable("HOCKET_CACHE_MIB", kDefaultMebibytes, 0, kMostMebibytes) << 20};
}

std::optional<Binary> DiskCache::find(std::string_view key) const {
  if (folder_.empty()) return std::nullopt;
  const std::string path = path_of(key);
  std::ostringstream record;
  record << std::ifstream(path, std::ios::binary).rdbuf();
  std::vector<std::string> fields = unpack_record(record.view());
  if (fields.size() != 4 || fields[0] != key) return std::nullopt;
  std::error_code read_only;
  fs::last_write_time(path, fs::file_time_type::clock::now(), read_only);
  return Binary{std::move(fields[1]), std::move(fields[2]), std::move(fields[3])};
}

void DiskCache::store(std::string_view key, const Binary& binary) const {
  const std::string record = pack_record({key, binary.ptx, binary.cubin, binary.log});
  if (folder_.empty() || record.size() > limit_) return;
  std::error_code failed;
  fs::create_directories(folder_, failed);
  // Process ids would not do for the draft's name: containers and machines may share the folder.
  const std::string path = path_of(key);
  const std::string draft = fmt::format("{}.{:08x}.draft", path, std::random_device{}());
  std::ofstream file(draft, std::ios::binary);
  file << record;
  file.close();
  if (file) fs::rename(draft, path, failed);
  if (!file || failed) fs::remove(draft, failed);
  shrink_to(limit_);
}

DiskCache::Usage DiskCache::usage() const {
  Usage usage;
  for (const CachedFile& file : cached_files(folder_)) {
    ++usage.files;
    usage.bytes += file.bytes;
  }
  return usage;
}

void DiskCache::shrink_to(std::uint64_t bytes) const {
  std::vector<CachedFile> files = cached_files(folder_);
  std::ranges::sort(files, std::greater(), &CachedFile::used);
  std::uint64_t total = 0;
  for (const CachedFile& file : files) {
    total += file.bytes;
    std::error_code kept;
    if (total > bytes || bytes == 0) fs::remove(file.path, kept);
  }
}

std::string DiskCache::path_of(std::string_view key) const {
  return fmt::format("{}/{:016x}.kernel", folder_, std::hash<std::string_view>{}(key));
}

}  // namespace hocket
