#include "storages.hpp"

#include <nanobind/stl/tuple.h>

#include <algorithm>
#include <bit>
#include <string_view>
#include <tuple>

#include "tensors.hpp"
#include "threads.hpp"

namespace hocket {
namespace {

using Place = std::tuple<std::uint64_t, std::uint64_t, std::uint64_t, int>;  // address, begin, bytes and device

// A method of one of PyTorch's C types that takes no arguments. A launch calls three for each pointer, and Python's way
// of calling would double their cost.
class Method {
 public:
  Method(const char* type, const char* name)
      : type_(reinterpret_cast<PyTypeObject*>(nb::getattr(nb::module_::import_("torch._C"), type).release().ptr())) {
    for (auto* each = static_cast<PyMethodDef*>(PyType_GetSlot(type_, Py_tp_methods));
         each != nullptr && each->ml_name != nullptr; ++each) {
      if (std::string_view(each->ml_name) == name && each->ml_flags == METH_NOARGS) function_ = each->ml_meth;
    }
  }

  // Null if the object is of another type, or if this PyTorch's method has another form.
  nb::object operator()(nb::handle self) const {
    if (function_ == nullptr || !self.is_valid() || PyObject_TypeCheck(self.ptr(), type_) == 0) return {};
    PyObject* result = function_(self.ptr(), nullptr);
    if (result == nullptr) throw nb::python_error();
    return nb::steal(result);
  }

 private:
  PyTypeObject* type_;
  PyCFunction function_ = nullptr;
};

Place place_of(nb::handle value) {
  if (const std::uint64_t address = address_on_gpu(value)) {
    static const Method storage_of_tensor("TensorBase", "untyped_storage");
    static const Method begin_of("StorageBase", "data_ptr");
    static const Method bytes_of("StorageBase", "nbytes");
    const auto number = [](const nb::object& x) { return x.is_valid() ? PyLong_AsUnsignedLongLongMask(x.ptr()) : 0; };
    const nb::object storage = storage_of_tensor(value);
    const std::uint64_t begin = number(begin_of(storage));
    if (const std::uint64_t bytes = number(bytes_of(storage)); begin != 0 && bytes != 0)
      return {address, begin, bytes, kAnyGpu};
  }
  return nb::cast<Place>(call_python("hocket.triton._pointers", "place_of", value));
}

}  // namespace

Array storage_of(nb::handle value, DType dtype) {
  const auto [address, begin, bytes, device] = place_of(value);
  const int shift = std::countr_zero(static_cast<unsigned>(byte_width(dtype)));
  const auto elements = [&](std::uint64_t from, std::uint64_t to) {
    return static_cast<std::int64_t>(from < to ? (to - from) >> shift : 0);
  };
  const std::int64_t before = elements(begin, address);
  const std::int64_t after = std::max<std::int64_t>(elements(address, begin + bytes), before > 0 ? 1 : 0);
  return {.address = address, .dtype = dtype, .axes = {{before + 1, -1}, {after, 1}}, .device = device};
}

}  // namespace hocket
