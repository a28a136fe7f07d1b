// What Triton calls at each launch. The usual launch goes from here to a Dispatcher with no Python in between.

#include "bindings.hpp"
#include "readings.hpp"
#include "threads.hpp"

namespace hocket {
namespace {

// Of the arguments that Triton passes before the kernel's own.
enum Position : std::uint8_t { kGrid = 0, kStream = 3, kAbout = 6, kLeading = 9 };

// It holds nothing that could lead back to the launcher.
struct TritonLauncher {
  nb::object dispatch;
  nb::object program;
  nb::object pick;
  nb::object is_dependent;
  nb::object readings;
  nb::object refusal;

  // False if nothing was launched. It may throw, with Python's error set.
  [[nodiscard]] bool try_launch(nb::handle arguments) const {
    const auto at = [&](Position position) { return PyTuple_GetItem(arguments.ptr(), position); };
    if (!dispatch.is_valid() || Py_SIZE(arguments.ptr()) < kLeading || at(kAbout) != Py_None) return false;
    if (!readings_hold(readings)) return false;
    const nb::object grid = nb::steal(PyTuple_GetSlice(arguments.ptr(), kGrid, kStream));
    const nb::tuple request =
        nb::make_tuple(program, nb::handle(at(kStream)), grid, call_python(pick, arguments), is_dependent);
    if (try_call_python(nb::object(dispatch), request).is_valid()) return true;
    if (PyErr_ExceptionMatches(refusal.ptr()) == 0) throw nb::python_error();
    PyErr_Clear();
    return false;
  }
};

PyObject* call_launcher(PyObject* self, PyObject* arguments, PyObject* /*keywords*/) {
  try {
    if (nb::inst_ptr<TritonLauncher>(self)->try_launch(arguments)) return nb::none().release().ptr();
    return try_call_python(nb::getattr(self, "launch_slowly"), arguments).release().ptr();
  } catch (nb::python_error& error) {
    error.restore();
    return nullptr;
  }
}

}  // namespace

void bind_triton_launcher(nb::module_& module) {
  using namespace nb::literals;
  static PyType_Slot slots[] = {{Py_tp_call, reinterpret_cast<void*>(call_launcher)}, {0, nullptr}};

  nb::class_<TritonLauncher>(module, "TritonLauncher", nb::type_slots(slots),
                             "A call that it cannot make by itself goes to the `launch_slowly` of its subclass.")
      .def(nb::init<>())
      .def(
          "use",
          [](TritonLauncher& self, nb::object dispatch, nb::object program, nb::object pick, nb::bool_ is_dependent,
             nb::object readings, nb::object refusal) {
            self = {std::move(dispatch),     std::move(program),  std::move(pick),
                    std::move(is_dependent), std::move(readings), std::move(refusal)};
          },
          "dispatch"_a, "program"_a, "pick"_a, "is_dependent"_a, "readings"_a, "refusal"_a,
          "From now on, while the readings hold, a call goes to that `Dispatcher.launch`, with what `pick` takes from "
          "its arguments. If that raises the refusal, the call is made again slowly.")
      .def("stop", [](TritonLauncher& self) { self.dispatch.reset(); }, "From now on every call is made slowly.");
}

}  // namespace hocket
