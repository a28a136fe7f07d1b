#include "dlpack.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstdint>
#include <unordered_map>

namespace hocket {
namespace {

// The layouts and numbers of DLPack's ABI, major version 1.
namespace dl {

constexpr std::uint32_t kMajorVersion = 1;
constexpr std::uint64_t kReadOnly = 1;

enum DeviceType : std::uint8_t { kCpu = 1, kCuda = 2, kCudaHost = 3, kCudaManaged = 13 };
enum TypeCode : std::uint8_t {
  kInt = 0,
  kUInt = 1,
  kFloat = 2,
  kBfloat = 4,
  kBool = 6,
  kE4M3fn = 10,
  kE5M2 = 12,
  kE8M0fnu = 14
};

struct Version {
  std::uint32_t major;
  std::uint32_t minor;
};

struct Tensor {
  void* data;
  std::int32_t device_type;
  std::int32_t device_id;
  std::int32_t rank;
  std::uint8_t code;
  std::uint8_t bits;
  std::uint16_t lanes;
  const std::int64_t* extents;
  const std::int64_t* strides;  // null if row-major
  std::uint64_t byte_offset;
};

struct VersionedTensor {
  Version version;
  void* manager;
  void* deleter;
  std::uint64_t flags;
  Tensor tensor;
};

struct ExchangeApi {
  Version version;
  const ExchangeApi* older;
  void* allocate;
  void* export_owned;
  void* import_owned;
  int (*borrow)(void* object, Tensor* tensor);  // may be null; on failure it sets a Python error
};

struct Element {
  TypeCode code;
  DType dtype;
};

constexpr Element kElements[] = {
    {kBfloat, DType::BF16}, {kFloat, DType::F16},   {kFloat, DType::F32}, {kFloat, DType::F64},
    {kInt, DType::I32},     {kInt, DType::I64},     {kInt, DType::I16},   {kInt, DType::I8},
    {kUInt, DType::U8},     {kUInt, DType::U16},    {kUInt, DType::U32},  {kUInt, DType::U64},
    {kBool, DType::Bool},   {kE4M3fn, DType::E4M3}, {kE5M2, DType::E5M2}, {kE8M0fnu, DType::E8M0},
};

}  // namespace dl

DType dtype_of(const dl::Tensor& tensor) {
  for (const auto [code, dtype] : dl::kElements) {
    if (code == tensor.code && bit_width(dtype) == tensor.bits && tensor.lanes == 1) return dtype;
  }
  throw nb::type_error(fmt::format("Hocket has no dtype for its elements (DLPack type {}, {} x {} bits)", tensor.code,
                                   tensor.lanes, tensor.bits)
                           .c_str());
}

int device_of(const dl::Tensor& tensor) {
  switch (tensor.device_type) {
    case dl::kCpu:
    case dl::kCudaHost: return kHost;
    case dl::kCuda:
    case dl::kCudaManaged: return tensor.device_id;
    default:
      throw nb::type_error(
          fmt::format("it is neither on the host nor on a CUDA GPU (DLPack device {})", tensor.device_type).c_str());
  }
}

// Addresses wrap, and so does this. CuPy divides a negative stride in bytes as if it were unsigned.
std::int64_t stride_of(const dl::Tensor& tensor, int axis) {
  const std::int64_t bytes = std::max(tensor.bits / 8, 1);
  return static_cast<std::int64_t>(static_cast<std::uint64_t>(tensor.strides[axis]) * bytes) / bytes;
}

Array array_of(const dl::Tensor& tensor) {
  Array array{.address = reinterpret_cast<std::uint64_t>(tensor.data) + tensor.byte_offset,
              .dtype = dtype_of(tensor),
              .axes = std::vector<Array::Axis>(tensor.rank),
              .device = device_of(tensor)};
  std::int64_t dense = 1;
  for (int axis = tensor.rank - 1; axis >= 0; --axis) {
    array.axes[axis] = {tensor.extents[axis], tensor.strides != nullptr ? stride_of(tensor, axis) : dense};
    dense *= tensor.extents[axis];
  }
  return array;
}

const dl::ExchangeApi* look_up_exchange_api(nb::handle type) {
  constexpr const char* kName = "dlpack_exchange_api";
  const nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
  if (PyCapsule_IsValid(capsule.ptr(), kName) == 0) return nullptr;
  const auto* api = static_cast<const dl::ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), kName));
  while (api != nullptr && api->version.major != dl::kMajorVersion) api = api->older;
  return api != nullptr && api->borrow != nullptr ? api : nullptr;
}

// Keeps each type alive, so that its address stays its own. The GIL guards this.
const dl::ExchangeApi* exchange_api_of(nb::handle type) {
  static auto& known = *new std::unordered_map<PyObject*, const dl::ExchangeApi*>;
  if (const auto found = known.find(type.ptr()); found != known.end()) return found->second;
  const dl::ExchangeApi* api = look_up_exchange_api(type);
  known.emplace(type.inc_ref().ptr(), api);
  return api;
}

// PyTorch's `z.conj().imag` holds the negatives of its values, and DLPack does not say so. It skips every other float,
// so the usual array, which is dense along some axis, is spared the call.
bool is_negated_view(nb::handle object, const Array& array) {
  const auto is_dense = [](const Array::Axis& axis) { return axis.stride == 1 && axis.extent > 1; };
  if (std::ranges::any_of(array.axes, is_dense)) return false;
  const nb::object is_negated = nb::getattr(object, "is_neg", nb::none());
  return !is_negated.is_none() && nb::cast<bool>(is_negated());
}

}  // namespace

std::optional<Array> array_by_exchange(nb::handle object) {
  const dl::ExchangeApi* api = exchange_api_of(object.type());
  if (api == nullptr) return std::nullopt;
  dl::Tensor tensor{};
  if (api->borrow(object.ptr(), &tensor) != 0) {
    const nb::python_error refusal;
    const std::string reason = nb::str(refusal.value()).c_str();
    throw nb::type_error(reason.substr(0, reason.find('\n')).c_str());
  }
  Array array = array_of(tensor);
  if (is_negated_view(object, array)) throw nb::type_error("its negation is still pending; pass its resolve_neg()");
  return array;
}

Array array_in_capsule(const nb::capsule& capsule) {
  if (PyCapsule_IsValid(capsule.ptr(), "dltensor") != 0)
    return array_of(*static_cast<const dl::Tensor*>(capsule.data()));
  const auto* versioned = static_cast<const dl::VersionedTensor*>(capsule.data("dltensor_versioned"));
  if (versioned->version.major != dl::kMajorVersion) {
    throw nb::type_error(
        fmt::format("it has DLPack version {}, and Hocket reads version 1", versioned->version.major).c_str());
  }
  Array array = array_of(versioned->tensor);
  array.writable = (versioned->flags & dl::kReadOnly) == 0;
  return array;
}

}  // namespace hocket
