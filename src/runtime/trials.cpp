#include "runtime/trials.hpp"

#include <fmt/format.h>

#include <filesystem>
#include <fstream>
#include <mutex>
#include <sstream>

#include "compile/disk_cache.hpp"
#include "compile/record.hpp"
#include "compile/version.hpp"
#include "runtime/driver.hpp"
#include "target/target.hpp"

namespace hocket {
namespace {

// The driver's functions tell only which CUDA it is for. Its release is in a file, where that can be read.
std::string driver_identity() {
  int version = 0;
  check(driver().cuDriverGetVersion(&version), "read the driver's version");
  std::string release;
  std::getline(std::ifstream("/proc/driver/nvidia/version"), release);
  return fmt::format("{} {}", version, release);
}

// A record of the key, and of a line for each NVRTC and form. What cannot be read is as if nothing had passed.
class TrialFile {
 public:
  explicit TrialFile(const Device& device)
      : folder_(DiskCache::from_environment().folder()),
        key_(fmt::format("Hocket {}\n{}\n{}\n{}", kVersion, device.name(), device.architecture(), driver_identity())),
        path_(folder_.empty() ? "" : fmt::format("{}/{:016x}.self-test", folder_, std::hash<std::string>{}(key_))) {}

  [[nodiscard]] std::map<std::string, Forms> read() const {
    std::ostringstream record;
    record << std::ifstream(path_, std::ios::binary).rdbuf();
    const std::vector<std::string> fields = unpack_record(record.view());
    if (fields.size() != 2 || fields[0] != key_) return {};
    std::map<std::string, Forms> passed;
    std::istringstream lines(fields[1]);
    for (std::string nvrtc, form; std::getline(lines, nvrtc, '\t') && std::getline(lines, form);)
      passed[nvrtc].insert(form);
    return passed;
  }

  void write(const std::map<std::string, Forms>& passed) const {
    std::string lines;
    for (const auto& [nvrtc, forms] : passed) {
      for (const std::string& form : forms) lines += fmt::format("{}\t{}\n", nvrtc, form);
    }
    std::error_code shows_below;
    std::filesystem::create_directories(folder_, shows_below);
    if (std::ofstream(path_, std::ios::binary) << pack_record({key_, lines}) << std::flush) return;
    throw Error(ErrorKind::Runtime, {}, fmt::format("cannot store the results of the self-test in {:?}", folder_),
                "set HOCKET_CACHE_DIR to a folder that can be written");
  }

 private:
  std::string folder_;
  std::string key_;
  std::string path_;
};

std::optional<Trials> read_trials(const Device& device) {
  const std::string native = device.architecture() + 'a';
  if (!is_listed_target(native) || !target_named(native).is_untried) return {};
  return Trials{device.architecture(), native, TrialFile(device).read()};
}

}  // namespace

const Trials* trials_of(const Device& device) {
  if (device.architecture().ends_with('a')) return nullptr;
  static std::mutex mutex;
  static auto& known = *new std::map<int, std::optional<Trials>>;
  const std::scoped_lock lock(mutex);
  auto found = known.find(device.ordinal());
  if (found == known.end()) found = known.emplace(device.ordinal(), read_trials(device)).first;
  const std::optional<Trials>& trials = found->second;
  return trials ? &*trials : nullptr;
}

void store_passed_forms(const Device& device, Forms forms) {
  const TrialFile file(device);
  std::map<std::string, Forms> passed = file.read();
  passed[nvrtc_identity()] = std::move(forms);
  file.write(passed);
}

}  // namespace hocket
