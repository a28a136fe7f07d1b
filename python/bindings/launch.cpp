// The way of a launch from Python to an Executable.

#include "launch.hpp"

#include <fmt/format.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <limits>
#include <stdexcept>

#include "argument_reader.hpp"
#include "dlpack.hpp"
#include "readings.hpp"
#include "recording.hpp"
#include "runtime/executable.hpp"
#include "threads.hpp"

namespace hocket {
namespace {

using namespace nb::literals;

// Nothing if it names no stream of a GPU.
std::optional<Stream> read_stream(nb::handle stream) {
  // Looking up PyTorch's attribute here saves the usual launch a Python call.
  static const nb::handle torch_attribute = PyUnicode_InternFromString("cuda_stream");
  if (stream.is_none()) return std::nullopt;
  nb::object handle =
      PyLong_CheckExact(stream.ptr()) ? nb::borrow(stream) : nb::getattr(stream, torch_attribute, nb::none());
  Stream result = 0;
  if (nb::try_cast(handle, result, /*convert=*/false)) return result;
  return nb::cast<std::optional<Stream>>(call_python("hocket._runtime.arguments", "stream_handle", stream));
}

Grid read_grid(nb::handle extents) {
  const auto problem = [&](const char* rule) {
    return fmt::format("the grid is {}, but {}", nb::repr(extents).c_str(), rule);
  };
  constexpr const char* kForm = "must be a tuple of up to 3 integers";
  if (!PyTuple_Check(extents.ptr()) && !PyList_Check(extents.ptr())) throw nb::type_error(problem(kForm).c_str());
  const nb::tuple tuple(extents);
  Grid grid = {1, 1, 1};
  if (tuple.size() > grid.size()) throw std::invalid_argument(problem(kForm));
  for (std::size_t axis = 0; axis < tuple.size(); ++axis) {
    PyObject* item = PyTuple_GetItem(tuple.ptr(), static_cast<Py_ssize_t>(axis));
    if (PyIndex_Check(item) == 0) throw nb::type_error(problem(kForm).c_str());
    const Py_ssize_t extent = PyNumber_AsSsize_t(item, nullptr);
    if (extent == -1 && PyErr_Occurred() != nullptr) throw nb::python_error();
    if (extent < 0 || extent > std::numeric_limits<std::int32_t>::max())
      throw std::invalid_argument(problem("its extents must be from 0 to 2^31 - 1"));
    grid[axis] = static_cast<std::int32_t>(extent);
  }
  return grid;
}

// This is called without the GIL.
void print_to_stdout(std::string_view text) {
  const WithGil gil;
  call_python("hocket._runtime.kernel", "show_output", nb::bytes(text.data(), text.size()));
}

// Gives the seconds that a compile may take.
std::optional<double> prepare_compiler() {
  return nb::cast<std::optional<double>>(call_python("hocket._runtime.compiler", "prepare"));
}

// One bytes object for each key. Python keeps the hash in it, which is slow to compute. The GIL guards this.
class Keys {
 public:
  nb::handle of(std::string_view key) {
    if (const auto found = objects_.find(key); found != objects_.end()) return found->second;
    return objects_.emplace(key, nb::bytes(key.data(), key.size())).first->second;
  }

 private:
  KeyMap<nb::object> objects_;
};

// A kernel's hocket._runtime.specializations.Specializations. What it knows already is found with no Python call.
class Specializations {
 public:
  Specializations(nb::handle kernel, Keys& keys, ArgumentReader& reader, const Executor& executor)
      : kernel_(kernel), reader_(reader), executor_(executor) {
    static const nb::handle attribute = PyUnicode_InternFromString("_specializations");
    self_ = nb::getattr(kernel, attribute);
    executor.add_to_key(reader.arguments());
    key_ = keys.of(reader.arguments().key());
  }

  [[nodiscard]] nb::object program() const {
    const nb::object known = known_trace();
    return known.is_valid() ? field(known, kProgram)
                            : call_python(nb::getattr(self_, "program"), kernel_, key_, reader_.describe(), executor_);
  }

  [[nodiscard]] nb::object executable() const {
    if (nb::object known = executable_of(known_trace()); known.is_valid()) return known;
    const std::optional<double> timeout = executor_.backend == Backend::Interpreter ? std::nullopt : prepare_compiler();
    return call_python(nb::getattr(self_, "executable"), kernel_, key_, reader_.describe(), executor_, timeout);
  }

  // Nothing unless the kernel has been compiled for this launch.
  [[nodiscard]] std::optional<PreparedLaunch> prepare(const Launch& launch) const {
    const nb::object trace = known_trace();
    const nb::object known = executable_of(trace);
    if (!known.is_valid()) return std::nullopt;
    return PreparedLaunch{{nb::inst_ptr<Executable>(known), reader_.arguments(), launch},
                          field(trace, kReadings),
                          nb::make_tuple(known, kernel_)};
  }

 private:
  enum TraceField : std::uint8_t { kReadings, kProgram };

  static nb::object field(nb::handle trace, TraceField which) {
    return nb::borrow(PyTuple_GetItem(trace.ptr(), which));
  }

  [[nodiscard]] nb::object executable_of(nb::handle trace) const {
    static const nb::handle executables = PyUnicode_InternFromString("executables");
    return trace.is_valid() ? look_up(executables, field(trace, kProgram)) : nb::object();
  }

  [[nodiscard]] nb::object look_up(nb::handle table, nb::handle key) const {
    return nb::borrow(PyDict_GetItem(nb::getattr(self_, table).ptr(), key.ptr()));
  }

  [[nodiscard]] nb::object known_trace() const {
    static const nb::handle traces = PyUnicode_InternFromString("traces");
    const nb::object candidates = look_up(traces, key_);
    if (!candidates.is_valid()) return {};
    for (Py_ssize_t i = 0; i < Py_SIZE(candidates.ptr()); ++i) {
      PyObject* trace = PyTuple_GetItem(candidates.ptr(), i);
      if (readings_hold(PyTuple_GetItem(trace, kReadings))) return nb::borrow(trace);
    }
    return {};
  }

  nb::handle kernel_;
  ArgumentReader& reader_;
  const Executor& executor_;
  nb::object self_;
  nb::handle key_;
};

// The stream is not yet part of it.
Launch launch_of(nb::handle grid) {
  return {.grid = read_grid(grid), .print = print_to_stdout, .poll = handle_signals};
}

// What `ct.launch` is asked to do.
struct Request {
  Request(nb::handle kernel, KernelSignature& signature, nb::handle stream, nb::handle grid, nb::handle values,
          bool dependent)
      : launch(launch_of(grid)),
        named(read_stream(stream)),
        reader(kernel, signature, values, named),
        executor(executor_for(reader.arguments().device()).for_grid(launch.grid)) {
    launch.stream = reader.stream();
    launch.joins_producers = !named;
    launch.dependent = dependent;
  }

  Launch launch;
  std::optional<Stream> named;
  ArgumentReader reader;
  Executor executor;
};

// For each hardware launch, the total with no name and then each role.
using CountersByRole = std::vector<std::pair<std::optional<std::string>, emulate::Counters>>;

// The part of a ct.kernel that every launch goes through. It holds nothing that could lead back to the kernel, and is
// given the kernel each time.
class Dispatcher {
 public:
  explicit Dispatcher(nb::handle parameters) : signature_{Parameter::from_python(parameters)} {}

  void launch(nb::handle kernel, nb::handle stream, nb::handle grid, nb::handle values, bool dependent) {
    Request request(kernel, signature_, stream, grid, values, dependent);
    run(kernel, request.reader, request.executor, request.launch);
  }

  std::optional<PreparedLaunch> prepare(nb::handle kernel, nb::handle stream, nb::handle grid, nb::handle values,
                                        bool dependent) {
    Request request(kernel, signature_, stream, grid, values, dependent);
    return Specializations(kernel, keys_, request.reader, request.executor).prepare(request.launch);
  }

  void warm(nb::handle kernel, nb::handle stream, nb::handle grid, nb::handle values) {
    Request request(kernel, signature_, stream, grid, values, false);
    std::ignore = Specializations(kernel, keys_, request.reader, request.executor).executable();
  }

  // With the fields of descriptors that it has met.
  std::pair<CountersByRole, std::set<std::string>> emulate(nb::handle kernel, nb::handle grid, nb::handle values,
                                                           const std::optional<std::string>& target,
                                                           std::optional<std::uint32_t> sms,
                                                           std::optional<std::uint64_t> seed) {
    ArgumentReader reader(kernel, signature_, values, std::nullopt);
    if (reader.arguments().device() >= 0)
      throw std::invalid_argument("the emulator takes host arrays, but these are on a GPU");
    CountersByRole counted;
    std::set<std::string> fields;
    Launch launch = launch_of(grid);
    launch.sms = sms;
    launch.seed = seed;
    launch.observe = [&](const emulate::Launch& emulated, const emulate::Statistics& statistics) {
      fields.insert(statistics.fields.begin(), statistics.fields.end());
      counted.emplace_back(std::nullopt, statistics.total);
      for (std::size_t i = 0; i < emulated.roles.size(); ++i)
        counted.emplace_back(emulated.roles[i].name, statistics.roles[i]);
    };
    run(kernel, reader, emulator_executor(target).for_grid(launch.grid), launch);
    return {counted, fields};
  }

  // Host arrays run on the emulator. Under graph capture, nothing is launched and the result is None.
  nb::object record(nb::handle kernel, nb::handle stream, nb::handle grid, nb::handle values, int events) const {
    Launch launch = launch_of(grid);
    ArgumentReader reader(kernel, signature_, values, read_stream(stream));
    launch.stream = reader.stream();
    Executor executor = executor_for(reader.arguments().device()).for_grid(launch.grid);
    if (executor.backend == Backend::Interpreter) executor.backend = Backend::Emulator;
    if (!can_record(executor, launch.stream)) return nb::none();
    const nb::object traced = call_python(nb::getattr(kernel, "_trace"), reader.describe(), executor.options.target);
    Kernel& ir = nb::cast<Kernel&>(traced);
    const std::optional<double> timeout = prepare_compiler();
    reader.note_writes(Accessed(ir, kWrites));
    return plain_data([&] {
      const WithoutGil released;
      return hocket::record(std::move(ir), reader.arguments(), executor, launch, events, timeout);
    }());
  }

  [[nodiscard]] nb::bytes key_of(nb::handle kernel, nb::handle stream, nb::handle values) const {
    ArgumentReader reader(kernel, signature_, values, read_stream(stream));
    const std::string_view key = reader.arguments().key();
    return nb::bytes(key.data(), key.size());
  }

  [[nodiscard]] nb::bytes program_of(nb::handle kernel, nb::handle stream, nb::handle values) const {
    ArgumentReader reader(kernel, signature_, values, read_stream(stream));
    return nb::cast<nb::bytes>(
        Specializations(kernel, keys_, reader, executor_for(reader.arguments().device())).program());
  }

  [[nodiscard]] Stream stream_of(nb::handle kernel, nb::handle stream, nb::handle values) const {
    const std::optional<Stream> named = read_stream(stream);
    return named ? *named : ArgumentReader(kernel, signature_, values, named).stream();
  }

  [[nodiscard]] std::pair<nb::typed<nb::tuple, nb::any, nb::ellipsis>, int> describe(nb::handle kernel,
                                                                                     nb::handle values,
                                                                                     nb::handle stream) const {
    ArgumentReader reader(kernel, signature_, values, read_stream(stream));
    return {reader.describe(), reader.arguments().device()};
  }

  [[nodiscard]] int device_of(nb::handle kernel, nb::handle stream, nb::handle values) const {
    return executor_for(ArgumentReader(kernel, signature_, values, read_stream(stream)).arguments().device()).device;
  }

  [[nodiscard]] std::vector<Array> arrays_of(nb::handle kernel, nb::handle stream, nb::handle values) const {
    ArgumentReader reader(kernel, signature_, values, read_stream(stream));
    std::vector<Array> all;
    for (const ArrayArgument& argument : reader.arguments().arrays())
      all.insert(all.end(), argument.arrays.begin(), argument.arrays.end());
    return all;
  }

  [[nodiscard]] std::vector<std::pair<bool, bool>> accesses_of(nb::handle kernel, nb::handle stream, nb::handle values,
                                                               const Kernel& traced) const {
    ArgumentReader reader(kernel, signature_, values, read_stream(stream));
    const Accessed read(traced, kReads);
    const Accessed written(traced, kWrites);
    std::vector<std::pair<bool, bool>> all;
    for (const ArrayArgument& argument : reader.arguments().arrays())
      all.insert(all.end(), argument.arrays.size(), {read.includes(argument), written.includes(argument)});
    return all;
  }

 private:
  void run(nb::handle kernel, ArgumentReader& reader, const Executor& executor, const Launch& launch) {
    const nb::object found = Specializations(kernel, keys_, reader, executor).executable();
    const Executable& executable = *nb::inst_ptr<Executable>(found);
    reader.note_writes(executable.written);
    {
      const WithoutGil released;
      executable.launch(reader.arguments(), launch);
    }
    reader.extend_loans();
  }

  mutable KernelSignature signature_;
  mutable Keys keys_;
};

Array make_array(std::uint64_t address, DType dtype, const Ints& extents, const Ints& strides, int device,
                 bool writable, std::optional<Stream> producer) {
  if (extents.size() != strides.size()) throw std::invalid_argument("an array needs one stride for each extent");
  Array array{.address = address, .dtype = dtype, .device = device, .writable = writable, .producer = producer};
  for (std::size_t axis = 0; axis < extents.size(); ++axis) array.axes.push_back({extents[axis], strides[axis]});
  return array;
}

Array view_capsule(nb::handle capsule, bool writable, std::optional<Stream> producer) {
  Array array = array_in_capsule(capsule);
  array.writable = array.writable && writable;
  array.producer = producer;
  return array;
}

template <std::int64_t Array::Axis::* kField>
Ints along_axes(const Array& array) {
  Ints all;
  for (const Array::Axis& axis : array.axes) all.push_back(axis.*kField);
  return all;
}

}  // namespace

void bind_launch(nb::module_& module) {
  module.attr("HOST") = kHost;
  module.attr("ANY_DEVICE") = kAnyDevice;
  module.attr("ANY_GPU") = kAnyGpu;
  module.def("read_stream", [](nb::handle stream) { return read_stream(stream).value_or(0); }, "stream"_a.none());

  module.def(
      "current_stream_of",
      [](nb::handle type, int gpu) {
        const std::optional<Exchange> exchange = Exchange::of(type);
        return exchange ? std::optional(exchange->current_stream(gpu)) : std::nullopt;
      },
      "array_type"_a, "gpu"_a, "That of a library whose arrays offer DLPack's exchange API.");

  nb::class_<Array>(module, "Array", "Memory that a kernel takes as an array. Strides are in elements.")
      .def(nb::new_(&make_array), "address"_a, "dtype"_a, "extents"_a, "strides"_a, "device"_a, "writable"_a = true,
           "producer"_a = nb::none())
      .def_static("in_capsule", view_capsule, "capsule"_a.none(), "writable"_a, "producer"_a.none(),
                  nb::keep_alive<0, 1>())
      .def_ro("address", &Array::address)
      .def_ro("dtype", &Array::dtype)
      .def_prop_ro("extents", along_axes<&Array::Axis::extent>)
      .def_prop_ro("strides", along_axes<&Array::Axis::stride>)
      .def_prop_ro(
          "bounds", [](const Array& self) { return std::pair(self.bounds().begin, self.bounds().end); },
          "From the address of its lowest element to the end of its highest.");

  nb::class_<Executor>(module, "Executor").def_prop_ro("target", [](const Executor& self) {
    return self.options.target;
  });
  nb::class_<Executable>(module, "Executable")
      .def_static(
          "make",
          [](Kernel& traced, const Executor& executor, std::optional<double> timeout) {
            return Executable::make(std::move(traced), executor, timeout);
          },
          "traced"_a, "executor"_a, "timeout"_a, nb::call_guard<WithoutGil>(), "It uses up the IR.")
      .def("retries", &Executable::retries, nb::call_guard<WithoutGil>())
      .def_ro("advice", &Executable::advice)
      .def_ro("warnings", &Executable::warnings);

  const nb::class_<PreparedLaunch> prepared(module, "PreparedLaunch");

  nb::class_<Dispatcher>(module, "Dispatcher",
                         "Reads the arguments of one kernel, from a tuple of signature.Parameter.")
      .def(nb::init<nb::handle>(), "parameters"_a)
      .def("launch", &Dispatcher::launch, "kernel"_a, "stream"_a.none(), "grid"_a.none(), "arguments"_a.none(),
           "dependent"_a)
      .def("prepare", &Dispatcher::prepare, "kernel"_a, "stream"_a.none(), "grid"_a.none(), "arguments"_a.none(),
           "dependent"_a, "That launch, for `Scripts`. None unless one like it has been made.")
      .def("warm", &Dispatcher::warm, "kernel"_a, "stream"_a.none(), "grid"_a.none(), "arguments"_a.none(),
           "Compiles what that launch needs.")
      .def("emulate", &Dispatcher::emulate, "kernel"_a, "grid"_a.none(), "arguments"_a.none(), "target"_a, "sms"_a,
           "seed"_a)
      .def("record", &Dispatcher::record, "kernel"_a, "stream"_a.none(), "grid"_a.none(), "arguments"_a.none(),
           "events"_a,
           nb::sig("def record(self, kernel: object, stream: object, grid: object, arguments: object, events: int) -> "
                   "typing.Any"))
      .def("key_of", &Dispatcher::key_of, "kernel"_a, "stream"_a.none(), "arguments"_a.none(),
           "Equal for the launches of this kernel whose arguments have the same facts.")
      .def("program_of", &Dispatcher::program_of, "kernel"_a, "stream"_a.none(), "arguments"_a.none(),
           "Equal for the launches of this kernel that run the same code. It traces the kernel if need be.")
      .def("stream_of", &Dispatcher::stream_of, "kernel"_a, "stream"_a.none(), "arguments"_a.none(),
           "The handle of the stream that such a launch would go to.")
      .def("describe", &Dispatcher::describe, "kernel"_a, "arguments"_a.none(), "stream"_a = nb::none(),
           "What is known of the arguments, and their device.")
      .def("device_of", &Dispatcher::device_of, "kernel"_a, "stream"_a.none(), "arguments"_a.none(),
           "Where such a launch would run.")
      .def("arrays_of", &Dispatcher::arrays_of, "kernel"_a, "stream"_a.none(), "arguments"_a.none(),
           "Every array among the arguments, in order.")
      .def("accesses_of", &Dispatcher::accesses_of, "kernel"_a, "stream"_a.none(), "arguments"_a.none(), "traced"_a,
           "For each of those, whether the kernel may read it, and whether it may write it.");
}

}  // namespace hocket
