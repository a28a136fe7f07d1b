// A kernel that is loaded on a GPU. A launch shares nothing with any other: its tensor maps go by value, and its lists
// of arrays get memory of their own.

#include <fmt/format.h>

#include <algorithm>
#include <atomic>
#include <limits>
#include <map>

#include "compile/compile.hpp"
#include "ir/rewrite.hpp"
#include "plan/division.hpp"
#include "runtime/backends.hpp"
#include "runtime/device_memory.hpp"
#include "runtime/driver.hpp"
#include "runtime/geometry.hpp"
#include "runtime/partitions.hpp"
#include "target/target.hpp"

namespace hocket {
namespace {

// A module is never unloaded, since a captured graph may outlive the kernel object that launched it. Equal cubins share
// a module, so that making kernel objects over and over does not fill the GPU.
CUmodule load_module(const Device& device, const std::string& cubin) {
  static std::mutex mutex;
  static auto& modules = *new std::map<std::pair<int, std::string>, CUmodule>;
  const std::scoped_lock lock(mutex);
  auto& [key, module] = *modules.try_emplace({device.ordinal(), cubin}).first;
  if (module == nullptr) check(driver().cuModuleLoadData(&module, key.second.data()), "load the kernel");
  return module;
}

CUtensorMapDataType element_of(DType dtype) {
  switch (dtype) {
    case DType::U8: return CU_TENSOR_MAP_DATA_TYPE_UINT8;
    case DType::U16: return CU_TENSOR_MAP_DATA_TYPE_UINT16;
    case DType::U32: return CU_TENSOR_MAP_DATA_TYPE_UINT32;
    case DType::F16: return CU_TENSOR_MAP_DATA_TYPE_FLOAT16;
    case DType::BF16: return CU_TENSOR_MAP_DATA_TYPE_BFLOAT16;
    case DType::F32: return CU_TENSOR_MAP_DATA_TYPE_FLOAT32;
    case DType::TF32: return CU_TENSOR_MAP_DATA_TYPE_TFLOAT32;
    case DType::E2M1: return CU_TENSOR_MAP_DATA_TYPE_16U4_ALIGN16B;
    default: return CU_TENSOR_MAP_DATA_TYPE_UINT64;
  }
}

CUtensorMapSwizzle swizzle_of(int bytes) {
  switch (bytes) {
    case 32: return CU_TENSOR_MAP_SWIZZLE_32B;
    case 64: return CU_TENSOR_MAP_SWIZZLE_64B;
    case 128: return CU_TENSOR_MAP_SWIZZLE_128B;
    default: return CU_TENSOR_MAP_SWIZZLE_NONE;
  }
}

void encode_for_gpu(EncodedMap& encoded, const TensorMapPlan& map, const TensorMapShape& shape) {
  static constexpr std::array<cuuint32_t, TensorMapShape::kMaxRank> kEveryElement = {1, 1, 1, 1, 1};
  check(driver().cuTensorMapEncodeTiled(reinterpret_cast<CUtensorMap*>(&encoded), element_of(map.element), shape.rank,
                                        reinterpret_cast<void*>(shape.base), shape.extents.data(), shape.strides.data(),
                                        shape.box.data(), kEveryElement.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
                                        swizzle_of(map.swizzle_bytes), CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                                        CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        "encode a tensor map");
}

// Makes the later work of `follower` wait for what `leader` has been given.
void order_streams(Stream leader, Stream follower) {
  const Event reached(CU_EVENT_DISABLE_TIMING);
  reached.record(leader);
  reached.hold_back(follower);
}

// The streams of the arrays' producers that a launch on this one has to be ordered with. A graph cannot be ordered with
// a stream outside it: whoever replays the graph orders the two.
std::vector<Stream> other_producers(const Arguments& arguments, Stream stream) {
  const auto graph_of = [](Stream each) { return is_default_stream(each) ? nullptr : capturing_graph(each); };
  std::vector<Stream> others;
  for (const Stream producer : arguments.producers()) {
    if (producer == stream || (is_default_stream(producer) && is_default_stream(stream))) continue;
    CUgraph graph = graph_of(stream);
    if (graph == nullptr || graph == graph_of(producer)) others.push_back(producer);
  }
  return others;
}

class Loaded final : public Executable {
 public:
  using Maker = std::function<std::shared_ptr<Executable>()>;

  // `make_whole` gives what runs in its place, on a stream that has no room for its clusters.
  Loaded(const Kernel& kernel, const Compiled& compiled, const Device& device, Maker make_whole)
      : Executable(kernel, compiled.generated.report.warnings, compiled.generated.plan.guards),
        device_(device),
        context_(device.context()),
        plan_(compiled.generated.plan),
        action_(fmt::format("launch {}", kernel.name)),
        can_overlap_launches_(device.can_run("sm_90")),
        make_whole_(std::move(make_whole)) {
    const int most = device.attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
    if (plan_.shared_bytes > most) {
      throw Error(ErrorKind::Runtime, kernel.location,
                  fmt::format("the code for {} needs {} bytes of shared memory, but {} has {}", compiled.target,
                              plan_.shared_bytes, device.name(), most),
                  "unset HOCKET_TARGET, or use smaller tiles");
    }
    const ContextGuard guard(context_);
    const OutsideCapture outside;
    check(driver().cuModuleGetFunction(&function_, load_module(device, compiled.binary.cubin), plan_.entry.c_str()),
          "find the kernel in its cubin");
    check(driver().cuFuncSetAttribute(function_, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, plan_.shared_bytes),
          "reserve the kernel's shared memory");
    check(driver().cuOccupancyMaxActiveBlocksPerMultiprocessor(&blocks_per_sm_, function_, plan_.threads,
                                                               plan_.shared_bytes),
          "find the kernel's occupancy");
    if (blocks_per_sm_ < 1)
      internal_error(fmt::format("not one block of the kernel fits an SM of {}", device.name()), kernel.location);
    if (has_large_clusters(plan_)) {
      check(driver().cuFuncSetAttribute(function_, CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1),
            "allow the kernel's clusters");
    }
    if (plan_.cluster > 1) {
      const CUlaunchConfig config = config_for({static_cast<std::uint32_t>(plan_.cluster), 1, 1});
      check(driver().cuOccupancyMaxActiveClusters(&most_clusters_, function_, &config), "find the kernel's occupancy");
    }
  }

 private:
  void run(Arguments& arguments, const Launch& launch, TensorMaps& maps) const override {
    const ContextGuard guard(context_, launch.stream);
    if (make_whole_ && plan_.cluster > largest_cluster(device_, launch.stream))
      return whole_.get("", make_whole_).launch(arguments, launch);
    const std::vector<Stream> producers = other_producers(arguments, launch.stream);
    for (const Stream producer : producers) order_streams(producer, launch.stream);
    maps.update(plan_.tensor_maps, arguments, encode_for_gpu);
    std::optional<LaunchMemory> tables;
    if (!maps.tables().empty())
      maps.place_tables(plan_.tensor_maps, arguments, tables.emplace(device_, launch.stream, maps.tables()).address());

    // The driver copies each parameter from where its pointer points, and takes a narrow one from a word's low end.
    const std::span<const std::uint64_t> words = arguments.words();
    std::vector<const void*> parameters(words.size() + 1 + plan_.tensor_maps.size());
    for (std::size_t i = 0; i < words.size(); ++i) parameters[i] = &words[i];
    for (std::size_t i = 0; i < plan_.tensor_maps.size(); ++i) parameters[words.size() + 1 + i] = &maps.parameter(i);
    const auto enqueue = [&](const HardwareGrid& grid, const BlockGrid& blocks) {
      parameters[words.size()] = &blocks;
      launch_grid(grid, launch, parameters);
    };
    for_each_launch(plan_, launch.grid, plan_.persistent ? resident_blocks(launch.stream) : 0, std::cref(enqueue));
    if (!launch.joins_producers) return;
    for (const Stream producer : producers) order_streams(launch.stream, producer);
  }

  // The blocks of a cluster must lie in one group of SMs, so some SMs may be left over.
  [[nodiscard]] std::int64_t resident_blocks(Stream stream) const {
    const std::int64_t sms = sm_count(device_, stream);
    return std::min(sms * blocks_per_sm_, std::int64_t{most_clusters_} * plan_.cluster);
  }

  [[nodiscard]] CUlaunchConfig config_for(const HardwareGrid& grid) const {
    return {.gridDimX = grid[0],
            .gridDimY = grid[1],
            .gridDimZ = grid[2],
            .blockDimX = static_cast<unsigned>(plan_.threads),
            .blockDimY = 1,
            .blockDimZ = 1,
            .sharedMemBytes = static_cast<unsigned>(plan_.shared_bytes)};
  }

  void launch_grid(const HardwareGrid& grid, const Launch& launch, std::vector<const void*>& parameters) const {
    CUlaunchAttribute overlap{};
    overlap.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    overlap.value.programmaticStreamSerializationAllowed = 1;
    const bool dependent = (launch.dependent || plan_.starts_early) && can_overlap_launches_;
    CUlaunchConfig config = config_for(grid);
    config.hStream = handle_of(launch.stream);
    config.attrs = dependent ? &overlap : nullptr;
    config.numAttrs = dependent ? 1U : 0U;
    check(driver().cuLaunchKernelEx(&config, function_, const_cast<void**>(parameters.data()), nullptr), action_);
  }

  const Device& device_;
  CUcontext context_;
  LaunchPlan plan_;
  std::string action_;
  bool can_overlap_launches_;
  Maker make_whole_;
  mutable ExecutableCache whole_;
  CUfunction function_ = nullptr;
  int blocks_per_sm_ = 0;
  int most_clusters_ = std::numeric_limits<int>::max();
};

}  // namespace

std::shared_ptr<Executable> make_for_gpu(const Kernel& kernel, const Executor& executor,
                                         std::optional<double> timeout) {
  const Device& device = Device::get(executor.device);
  if (!device.can_run(executor.options.target)) {
    throw Error(ErrorKind::Runtime, {},
                fmt::format("GPU {} ({}) is {}, and cannot run the code for {}", device.ordinal(), device.name(),
                            device.architecture(), executor.options.target),
                "unset HOCKET_TARGET, or run NumPy arrays with HOCKET_BACKEND=emulator");
  }
  // A target with a suffix is for this very GPU, whose default may still be the portable path.
  const std::string& target = executor.options.target;
  const Compiled compiled =
      compile(kernel, executor.options,
              {.architecture = capability_of(target) ? device.architecture() : target, .timeout = timeout});
  Loaded::Maker make_whole;
  if (compiled.generated.plan.cluster > 2) {  // any stream has a pair of SMs
    make_whole = [=, whole = std::make_shared<Kernel>(kept_whole(clone(kernel)))] {
      return Executable::make(clone(*whole), executor, timeout);
    };
  }
  auto loaded = std::make_shared<Loaded>(kernel, compiled, device, std::move(make_whole));
  static std::atomic_flag has_advised;
  if (!compiled.advice.empty() && !has_advised.test_and_set()) loaded->advice = compiled.advice;
  return loaded;
}

}  // namespace hocket
