#include "tensors.hpp"

#include <algorithm>
#include <cstdint>
#include <unordered_map>

#include "threads.hpp"

namespace hocket {
namespace {

constexpr std::uint64_t kLargestStorage = std::uint64_t{1} << 40;

// Only PyTorch's exchange is used, since a borrowed description has no flags, and other libraries' arrays may be
// read-only. This keeps each type alive, so that its address stays its own. The GIL guards it.
const std::optional<Exchange>& exchange_of(nb::handle type) {
  static auto& known = *new std::unordered_map<PyObject*, std::optional<Exchange>>;
  if (const auto found = known.find(type.ptr()); found != known.end()) return found->second;
  const bool of_tensors = nb::cast<bool>(call_python("hocket._runtime.arrays", "is_tensor_type", type));
  return known.emplace(type.inc_ref().ptr(), of_tensors ? Exchange::of(type) : std::nullopt).first->second;
}

struct Methods {
  nb::handle storage_offset = PyUnicode_InternFromString("storage_offset");
  nb::handle untyped_storage = PyUnicode_InternFromString("untyped_storage");
  nb::handle nbytes = PyUnicode_InternFromString("nbytes");
  nb::handle is_neg = PyUnicode_InternFromString("is_neg");
};

nb::object ask(nb::handle object, nb::handle Methods::* method) {
  static const Methods names;
  return call_python(nb::getattr(object, names.*method));
}

// A view of a tensor that has no memory gets its offset for an address.
void check_storage(nb::handle tensor, const Array& array) {
  const std::uint64_t offset = nb::cast<std::uint64_t>(ask(tensor, &Methods::storage_offset)) * byte_width(array.dtype);
  const std::uint64_t start = array.address - offset;
  if (start == 0) {
    throw nb::type_error(
        "it has no memory behind it: its storage is freed, or it wraps other tensors, which can be passed in its "
        "place");
  }
  if (array.bounds().end - start >
      nb::cast<std::uint64_t>(ask(ask(tensor, &Methods::untyped_storage), &Methods::nbytes)))
    throw nb::type_error("it reaches past the end of its storage, which has been resized");
}

// `z.conj().imag` holds the negatives of its values. It skips every other float.
bool could_be_negated(const Array& array) {
  return std::ranges::none_of(array.axes, [](const Array::Axis& axis) { return axis.stride == 1 && axis.extent > 1; });
}

// Each question would add a few percent to a launch on a GPU, so there it is put only where the array gives cause.
void check_values(nb::handle tensor, const Array& array) {
  if (array.empty()) return;
  const bool on_host = array.device == kHost;
  if (on_host || array.address < kLargestStorage) check_storage(tensor, array);
  if ((on_host || could_be_negated(array)) && nb::cast<bool>(ask(tensor, &Methods::is_neg)))
    throw nb::type_error("its negation is still pending; pass its resolve_neg()");
}

}  // namespace

bool is_tensor(nb::handle object) { return exchange_of(object.type()).has_value(); }

std::uint64_t address_on_gpu(nb::handle object) {
  const std::optional<Exchange>& exchange = exchange_of(object.type());
  return exchange ? exchange->address_on_gpu(object) : 0;
}

std::optional<Array> array_of_tensor(nb::handle object) {
  const std::optional<Exchange>& exchange = exchange_of(object.type());
  if (!exchange) return std::nullopt;
  Array array = exchange->borrow(object);
  check_values(object, array);
  return array;
}

std::optional<RawArray> memory_of_tensor(nb::handle tensor) {
  const std::optional<Exchange>& exchange = exchange_of(tensor.type());
  if (!exchange) return std::nullopt;
  try {
    RawArray raw = exchange->borrow_raw(tensor);
    check_values(tensor, raw.array);
    return raw;
  } catch (const nb::builtin_exception&) {
    return std::nullopt;
  }
}

Array memory_of_new_tensor(nb::handle tensor) { return exchange_of(tensor.type()).value().borrow_raw(tensor).array; }

Stream current_stream_of(nb::handle tensor, int gpu) { return exchange_of(tensor.type()).value().current_stream(gpu); }

// This is all that torch.autograd.graph.increment_version does. It passes over inference tensors.
void mark_overwritten(nb::handle tensors) {
  static nb::handle increment;
  if (!increment.is_valid()) increment = nb::getattr(nb::module_::import_("torch._C"), "_increment_version").release();
  call_python(increment, tensors);
}

}  // namespace hocket
