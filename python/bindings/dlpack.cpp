#include "dlpack.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstdint>
#include <utility>

namespace hocket {

// The layouts and numbers of DLPack's ABI, major version 1.
namespace dl {

constexpr std::uint32_t kMajorVersion = 1;
constexpr std::uint64_t kReadOnly = 1;
constexpr std::uint64_t kIsCopied = 2;  // the only other flag is about single 4-bit elements, which are refused

enum DeviceType : std::uint8_t { kCpu = 1, kCuda = 2, kCudaHost = 3, kCudaManaged = 13 };
enum TypeCode : std::uint8_t {
  kInt = 0,
  kUInt = 1,
  kFloat = 2,
  kBfloat = 4,
  kBool = 6,
  kE4M3fn = 10,
  kE5M2 = 12,
  kE8M0fnu = 14,
  kE2M1fn = 17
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
  // On failure, these two set a Python error.
  int (*borrow)(void* object, Tensor* tensor);  // may be null
  int (*current_stream)(std::int32_t device_type, std::int32_t device_id, void** stream);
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

namespace {

DType dtype_of(const dl::Tensor& tensor) {
  if (tensor.code == dl::kE2M1fn && tensor.bits == 4 && tensor.lanes == 2) return DType::E2M1;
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
    case dl::kCudaManaged: return kAnyGpu;
    case dl::kCuda:
      if (tensor.device_id >= 0) return tensor.device_id;
      throw nb::type_error(fmt::format("it claims to be on GPU {}", tensor.device_id).c_str());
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
  if (tensor.rank < 0 || (tensor.rank > 0 && tensor.extents == nullptr))
    throw nb::type_error("its DLPack description has no shape");
  Array array{.address = tensor.data == nullptr ? 0 : reinterpret_cast<std::uint64_t>(tensor.data) + tensor.byte_offset,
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

}  // namespace

std::optional<Exchange> Exchange::of(nb::handle type) {
  constexpr const char* kName = "dlpack_exchange_api";
  const nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
  if (PyCapsule_IsValid(capsule.ptr(), kName) == 0) return std::nullopt;
  const auto* api = static_cast<const dl::ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), kName));
  while (api != nullptr && api->version.major != dl::kMajorVersion) api = api->older;
  return api != nullptr ? std::optional(Exchange(api)) : std::nullopt;
}

Array Exchange::borrow(nb::handle object) const { return array_of(describe(object)); }

RawArray Exchange::borrow_raw(nb::handle object) const {
  dl::Tensor tensor = describe(object);
  const int element = tensor.code | tensor.bits << 8;
  tensor.code = dl::kUInt;
  tensor.bits *= std::exchange(tensor.lanes, 1);
  return {array_of(tensor), element | tensor.bits << 16};
}

std::uint64_t Exchange::address_on_gpu(nb::handle object) const {
  dl::Tensor tensor{};
  if (api_->borrow == nullptr) return 0;
  if (api_->borrow(object.ptr(), &tensor) != 0) PyErr_Clear();
  const bool has_address = tensor.device_type == dl::kCuda && tensor.data != nullptr;
  return has_address ? reinterpret_cast<std::uint64_t>(tensor.data) + tensor.byte_offset : 0;
}

dl::Tensor Exchange::describe(nb::handle object) const {
  if (api_->borrow == nullptr) throw nb::type_error("its library cannot lend it through DLPack's exchange API");
  dl::Tensor tensor{};
  if (api_->borrow(object.ptr(), &tensor) != 0) {
    const nb::python_error refusal;
    const std::string reason = nb::str(refusal.value()).c_str();
    throw nb::type_error(reason.substr(0, reason.find('\n')).c_str());
  }
  return tensor;
}

Stream Exchange::current_stream(int gpu) const {
  void* stream = nullptr;
  if (api_->current_stream(dl::kCuda, gpu, &stream) != 0) throw nb::python_error();
  return reinterpret_cast<Stream>(stream);
}

Array array_in_capsule(nb::handle capsule) {
  const auto contents = [&](const char* name) {
    return PyCapsule_IsValid(capsule.ptr(), name) != 0 ? PyCapsule_GetPointer(capsule.ptr(), name) : nullptr;
  };
  if (const void* tensor = contents("dltensor")) return array_of(*static_cast<const dl::Tensor*>(tensor));
  const auto* versioned = static_cast<const dl::VersionedTensor*>(contents("dltensor_versioned"));
  if (versioned == nullptr) throw nb::type_error("its __dlpack__ gave no DLPack capsule, or one that is used up");
  if (versioned->version.major != dl::kMajorVersion) {
    throw nb::type_error(
        fmt::format("it has DLPack version {}, and Hocket reads version 1", versioned->version.major).c_str());
  }
  Array array = array_of(versioned->tensor);
  array.writable = (versioned->flags & (dl::kReadOnly | dl::kIsCopied)) == 0;  // writes to a copy would be lost
  return array;
}

}  // namespace hocket
