#include "export/export.hpp"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cerrno>

#include "bindings.hpp"

namespace hocket {
namespace {

void write_or_raise(const Exported& exported, const std::filesystem::path& cubin) {
  try {
    write_exported(exported, cubin);
  } catch (const std::filesystem::filesystem_error& error) {
    errno = error.code().value();
    PyErr_SetFromErrnoWithFilename(PyExc_OSError, error.path1().c_str());
    throw nb::python_error();
  }
}

}  // namespace

void bind_export(nb::module_& module) {
  using namespace nb::literals;
  using Known = std::vector<std::optional<std::int64_t>>;

  nb::class_<StaticAxes>(module, "StaticAxes").def(nb::init<Known, Known>(), "extents"_a, "strides"_a);
  nb::class_<Specialization>(module, "Specialization")
      .def(nb::init<const Kernel*, std::vector<StaticAxes>, std::optional<std::string>>(), "kernel"_a, "arrays"_a,
           "symbol"_a, nb::keep_alive<1, 2>());
  nb::class_<Exported>(module, "Exported")
      .def_prop_ro("cubin", [](const Exported& self) { return nb::bytes(self.cubin.data(), self.cubin.size()); })
      .def_ro("header", &Exported::header)
      .def_ro("source", &Exported::source)
      .def_ro("warnings", &Exported::warnings)
      .def("write", write_or_raise, "cubin"_a, nb::sig("def write(self, cubin: str) -> None"));
  module.def("fresh_symbol", fresh_symbol, "name"_a, "taken"_a);
  module.def("export_kernels", export_kernels, "specializations"_a, "options"_a, "timeout"_a,
             nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace hocket
