#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>

#include "bindings.hpp"
#include "compile/disk_cache.hpp"

namespace hocket {

void bind_cache(nb::module_& module) {
  using namespace nb::literals;

  module.def("nvrtc_identity", nvrtc_identity);
  nb::class_<DiskCache>(module, "DiskCache", "The cache that the environment names now.")
      .def(nb::new_(&DiskCache::from_environment))
      .def_prop_ro("folder", [](const DiskCache& self) { return nb::bytes(self.folder().c_str()); })
      .def_prop_ro("limit", &DiskCache::limit)
      .def(
          "usage",
          [](const DiskCache& self) {
            const auto [files, bytes] = self.usage();
            return std::pair(files, bytes);
          },
          "How many files it has, and their bytes.")
      .def("shrink_to", &DiskCache::shrink_to, "bytes"_a);
}

}  // namespace hocket
