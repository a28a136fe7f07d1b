// Reads the Python arguments of a launch.
//
// Every launch pays for this, so the usual cases make no Python call: numbers, strings, tuples, lists, dataclasses,
// torch tensors, and the enums, dtypes and functions that the kernel has met before. Any other value is handed to
// hocket._runtime.arguments, which turns it into one of those or into an Array.
#pragma once

#include <string_view>
#include <unordered_set>
#include <vector>

#include "bindings.hpp"
#include "runtime/arguments.hpp"
#include "signature.hpp"

namespace hocket {

// What a kernel keeps for the reading of its arguments. The GIL guards it.
struct KernelSignature {
  std::vector<Parameter> parameters;

  // The objects that the kernel's ConstantTable keeps alive, each of which stands for all that equal it.
  std::unordered_set<const PyObject*> representatives;
};

class ArgumentReader {
 public:
  // `kernel` is a ct.kernel. `stream` is that of the launch, which producers of DLPack arrays are told.
  ArgumentReader(nb::handle kernel, KernelSignature& signature, nb::handle values, Stream stream);

  Arguments& arguments() { return arguments_; }

  // A tuple of signature.Argument, for the front end.
  [[nodiscard]] nb::tuple describe() const;

 private:
  // The arguments as a tree, in prefix order.
  struct Node {
    enum class Kind : std::uint8_t { Constant, Scalar, Array, Tuple, Dataclass };

    Kind kind;
    nb::object value;         // a constant, or a dataclass
    std::int64_t number = 0;  // a scalar's divisor, an array's index, or the number of children
    DType dtype = DType::Bool;
  };

  void read(nb::handle value, const Annotation& annotation, int depth);
  void read_integer(nb::handle value, DType dtype);
  void read_tuple(nb::handle tuple, const Annotation& annotation, int depth);
  void read_list(nb::handle list, const ArrayOptions& options);
  void read_other(nb::handle value, const Annotation& annotation, int depth);
  void read_dataclass(nb::handle value, Dataclass& dataclass, int depth);
  void add_array(Array array, const ArrayOptions& options);
  void add_constant_to_key(nb::handle value, int depth);
  void add_object_to_key(nb::handle value);
  nb::handle convert(nb::handle value);

  nb::tuple describe(std::size_t& next, std::int64_t count) const;
  nb::object describe(std::size_t& next) const;

  nb::handle kernel_;
  KernelSignature& signature_;
  Stream stream_;
  std::string_view name_;  // of the parameter that is being read
  Arguments arguments_;
  std::vector<Node> nodes_;
  std::vector<nb::object> held_;  // what the arrays were read from must outlive the launch
};

}  // namespace hocket
