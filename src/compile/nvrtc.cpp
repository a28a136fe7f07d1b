#include "compile/nvrtc.hpp"

#include <fmt/format.h>
#include <sys/stat.h>

#include <algorithm>
#include <cctype>
#include <charconv>
#include <mutex>
#include <shared_mutex>

#include "compile/record.hpp"
#include "compile/shared_library.hpp"
#include "ir/diagnostic.hpp"

namespace hocket {
namespace {

// The part of nvrtc.h that is used. Each function returns 0 on success.
struct Nvrtc {
  using Program = void*;
  struct Output {
    int (*size)(Program, std::size_t*);
    int (*get)(Program, char*);
  };

  [[nodiscard]] Output output(const std::string& name) const {
    return {library.find<int(Program, std::size_t*)>((name + "Size").c_str()),
            library.find<int(Program, char*)>(name.c_str())};
  }

  using Create = int(Program*, const char*, const char*, int, const char* const*, const char* const*);
  using Compile = int(Program, int, const char* const*);

  SharedLibrary library{
      "libnvrtc.so.13", "NVRTC 13",
      "run `pip install 'nvidia-cuda-nvrtc>=13,<14'`, or put a CUDA 13 toolkit's lib64 on LD_LIBRARY_PATH"};
  int (*version)(int*, int*) = library.find<int(int*, int*)>("nvrtcVersion");
  const char* (*describe)(int) = library.find<const char*(int)>("nvrtcGetErrorString");
  Create* create = library.find<Create>("nvrtcCreateProgram");
  Compile* compile = library.find<Compile>("nvrtcCompileProgram");
  int (*destroy)(Program*) = library.find<int(Program*)>("nvrtcDestroyProgram");
  Output ptx = output("nvrtcGetPTX");
  Output cubin = output("nvrtcGetCUBIN");
  Output log = output("nvrtcGetProgramLog");
};

const Nvrtc& nvrtc() {
  static const Nvrtc instance;
  return instance;
}

std::string bytes_of(Nvrtc::Program program, const Nvrtc::Output& output) {
  std::size_t size = 0;
  if (output.size(program, &size) != 0 || size == 0) return {};
  std::string bytes(size, '\0');
  return output.get(program, bytes.data()) == 0 ? bytes : std::string();
}

std::string text_of(Nvrtc::Program program, const Nvrtc::Output& output) {
  std::string text = bytes_of(program, output);
  text.erase(text.find_last_not_of('\0') + 1);
  return text;
}

// A failure gives a log and no cubin.
Binary compile_here(const Nvrtc& api, const std::string& source, const std::vector<std::string>& flags) {
  std::vector<const char*> arguments;
  arguments.reserve(flags.size());
  for (const std::string& flag : flags) arguments.push_back(flag.c_str());
  Nvrtc::Program program = nullptr;
  int status = api.create(&program, source.c_str(), "kernel.cu", 0, nullptr, nullptr);
  if (status != 0) return {.log = api.describe(status)};
  status = api.compile(program, static_cast<int>(arguments.size()), arguments.data());
  Binary binary{.log = text_of(program, api.log)};
  if (status == 0) {
    binary.ptx = text_of(program, api.ptx);
    binary.cubin = bytes_of(program, api.cubin);
  } else {
    binary.log += api.describe(status);
  }
  api.destroy(&program);
  return binary;
}

// A child that was forked while another thread was inside NVRTC would inherit that thread's locks. So compiles in this
// process share the mutex, and a compile in a child has it alone.
std::shared_timed_mutex& inside_nvrtc() {
  static std::shared_timed_mutex mutex;
  return mutex;
}

// NVRTC can be asked to stop, but only looks between its phases, and the slow ones are not brief.
Binary compile_in_child(const Nvrtc& api, const std::string& source, const std::vector<std::string>& flags,
                        Deadline deadline) {
  const auto work = [&] {
    const Binary binary = compile_here(api, source, flags);
    return pack_record({binary.ptx, binary.cubin, binary.log});
  };
  const std::unique_lock alone(inside_nvrtc(), deadline);
  const std::optional<std::string> record = alone ? run_in_child(work, deadline) : std::nullopt;
  if (!record) {
    throw Error(ErrorKind::CompilerTimeout, {}, "compiling took longer than its timeout",
                "allow more time in compiler_timeout(), or use smaller tiles");
  }
  std::vector<std::string> fields = unpack_record(*record);
  if (fields.size() != 3) return {.log = "its process ended without a result"};
  return {std::move(fields[0]), std::move(fields[1]), std::move(fields[2])};
}

// The number that ends where `unit` starts, or 0.
int number_before(std::string_view line, std::string_view unit) {
  const std::size_t end = line.find(unit);
  if (end == std::string_view::npos) return 0;
  std::size_t start = end;
  while (start > 0 && std::isdigit(static_cast<unsigned char>(line[start - 1])) != 0) --start;
  int number = 0;
  std::from_chars(line.data() + start, line.data() + end, number);
  return number;
}

}  // namespace

std::string nvrtc_identity() {
  int major = 0;
  int minor = 0;
  nvrtc().version(&major, &minor);
  // NVRTC does not tell its patch level, but the size of its file does.
  struct stat file{};
  stat(nvrtc().library.path().c_str(), &file);
  return fmt::format("NVRTC {}.{} of {} bytes", major, minor, file.st_size);
}

std::vector<std::string> nvrtc_flags(std::string_view architecture) {
  return {fmt::format("--gpu-architecture={}", architecture),
          "--std=c++17",
          "--fmad=false",
          "--minimal",  // leaves out declarations that kernels never use, which is quicker
          "-lineinfo",
          "--ptxas-options=-v",
          "--no-cache"};  // NVRTC's own cache starts the driver, and a hit has no log
}

Binary run_nvrtc(const std::string& source, const std::vector<std::string>& flags, std::optional<Deadline> deadline) {
  const Nvrtc& api = nvrtc();
  Binary binary;
  if (deadline) {
    binary = compile_in_child(api, source, flags, *deadline);
  } else {
    const std::shared_lock shared(inside_nvrtc());
    binary = compile_here(api, source, flags);
  }
  if (binary.cubin.empty()) throw Error(ErrorKind::CompilerExecution, {}, "NVRTC failed:\n" + binary.log);
  return binary;
}

Resources parse_resources(std::string_view log) {
  Resources resources;
  while (!log.empty()) {
    const std::string_view line = log.substr(0, log.find('\n'));
    log.remove_prefix(std::min(line.size() + 1, log.size()));
    if (const std::size_t code = line.find("(C75"); code != std::string_view::npos) {
      resources.notes.emplace_back(line.substr(code));
    } else if (line.find(": Used ") != std::string_view::npos) {
      resources.registers = std::max(resources.registers, number_before(line, " registers"));
    } else {
      resources.spill_bytes += number_before(line, " bytes spill stores");
    }
  }
  return resources;
}

}  // namespace hocket
