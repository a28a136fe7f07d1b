#include "runtime/device.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <bit>

#include "bindings.hpp"
#include "runtime/device_memory.hpp"
#include "runtime/executor.hpp"
#include "runtime/partitions.hpp"
#include "runtime/stopwatch.hpp"
#include "runtime/trials.hpp"
#include "target/target.hpp"
#include "threads.hpp"

namespace hocket {

void bind_device(nb::module_& module) {
  using namespace nb::literals;

  module.def(
      "set_emulated_stream",
      [](bool is_open) {
        const bool was_open = emulated_stream().has_value();
        if (is_open != was_open) emulated_stream() = is_open ? std::optional(emulate::InFlight{}) : std::nullopt;
        return was_open;
      },
      "is_open"_a, "Opens or closes this thread's, and says whether it was open.");
  module.def("gpu_count", gpu_count);
  module.def("current_gpu", current_gpu);
  module.def("gpu_of", gpu_of, "address"_a);
  module.def("gpu_name", [](int gpu) { return nb::str(Device::get(gpu).name().c_str()); }, "gpu"_a);
  module.def(
      "untried_target",
      [](int gpu) {
        const Trials* trials = trials_of(Device::get(gpu));
        return trials != nullptr ? std::optional(trials->native) : std::nullopt;
      },
      "gpu"_a, "The GPU's own target, if that needs a self-test.");
  module.def(
      "store_passed_forms", [](int gpu, Forms forms) { store_passed_forms(Device::get(gpu), std::move(forms)); },
      "gpu"_a, "forms"_a);
  module.def(
      "is_capturing",
      [](int gpu, Stream stream) {
        const ContextGuard guard(Device::get(gpu).context(), stream);
        return capturing_graph(stream) != nullptr;
      },
      "gpu"_a, "stream"_a);
  module.def(
      "sm_count",
      [](int gpu, Stream stream) {
        const Device& device = Device::get(gpu);
        const ContextGuard guard(device.context(), stream);
        return sm_count(device, stream);
      },
      "gpu"_a, "stream"_a);
  module.def(
      "largest_cluster",
      [](int gpu, Stream stream) {
        const Device& device = Device::get(gpu);
        if (target_named(compile_options_for(gpu, {}).target).features.largest_cluster == 1) return 1U;
        const ContextGuard guard(device.context(), stream);
        return std::bit_floor(static_cast<unsigned>(largest_cluster(device, stream)));
      },
      "gpu"_a, "stream"_a);
  module.def(
      "partition", [](int gpu, const std::vector<int>& counts) { return partition(Device::get(gpu), counts); }, "gpu"_a,
      "counts"_a);

  nb::class_<DeviceBuffer>(module, "DeviceBuffer", "Memory on a GPU. Copies take the address of as much host memory.")
      .def(
          "__init__",
          [](DeviceBuffer* self, int gpu, std::size_t size, std::uintptr_t contents) {
            new (self) DeviceBuffer(Device::get(gpu), size, reinterpret_cast<const void*>(contents));
          },
          "gpu"_a, "size"_a, "contents"_a = 0, nb::call_guard<WithoutGil>())
      .def_prop_ro("address", &DeviceBuffer::address)
      .def(
          "copy_from",
          [](const DeviceBuffer& self, std::uintptr_t host) { self.copy_from(reinterpret_cast<const void*>(host)); },
          "host"_a, nb::call_guard<WithoutGil>())
      .def(
          "copy_to", [](const DeviceBuffer& self, std::uintptr_t host) { self.copy_to(reinterpret_cast<void*>(host)); },
          "host"_a, nb::call_guard<WithoutGil>());

  nb::class_<Milestone>(module, "Milestone", "The end of the work that a stream has been given so far.")
      .def(
          "__init__", [](Milestone* self, int gpu, Stream stream) { new (self) Milestone(Device::get(gpu), stream); },
          "gpu"_a, "stream"_a)
      .def("wait", &Milestone::wait, nb::call_guard<WithoutGil>());

  nb::class_<Stopwatch>(module, "Stopwatch")
      .def(
          "__init__", [](Stopwatch* self, int gpu, Stream stream) { new (self) Stopwatch(Device::get(gpu), stream); },
          "gpu"_a, "stream"_a)
      .def(
          "time",
          [](const Stopwatch& self, const nb::typed<nb::callable, void()>& launch) {
            return self.time([&] { call_python(launch); });
          },
          "launch"_a);
}

}  // namespace hocket
