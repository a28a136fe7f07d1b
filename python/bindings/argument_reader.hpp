// Reads the Python arguments of a launch.
//
// Every launch pays for this, so the usual cases (numbers, tuples, lists and torch tensors) make no Python call. Any
// other value is handed to hocket._runtime.arguments, which turns it into one of those or into a class of this file.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "bindings.hpp"
#include "runtime/arguments.hpp"

namespace hocket {

// The C++ form of signature.Annotation.
struct Annotation {
  static Annotation from_python(nb::handle annotation);

  bool constant = false;
  DType integer_dtype = DType::I32;
  ArrayOptions array;
  ArrayOptions list_element;
  std::optional<std::vector<Annotation>> items;
  std::vector<Annotation> each;  // at most one
};

struct Parameter {
  static std::vector<Parameter> from_python(nb::handle parameters);

  std::string name;
  Annotation annotation;
};

// The fields of a dataclass whose instances are passed to kernels.
struct Fields {
  std::vector<Parameter> fields;
};

class ArgumentReader {
 public:
  // `kernel` is a ct.kernel. `stream` is that of the launch, which producers of DLPack arrays are told.
  ArgumentReader(nb::handle kernel, const std::vector<Parameter>& parameters, nb::handle values, Stream stream);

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
  void read_dataclass(nb::handle value, const Fields& fields, int depth);
  void add_array(Array array, const ArrayOptions& options);
  void add_constant_to_key(nb::handle value, int depth);
  nb::handle convert(nb::handle value);

  nb::tuple describe(std::size_t& next, std::int64_t count) const;
  nb::object describe(std::size_t& next) const;

  nb::handle kernel_;
  Stream stream_;
  std::size_t count_;
  std::string_view name_;  // of the parameter that is being read
  Arguments arguments_;
  std::vector<Node> nodes_;
  std::vector<nb::object> converted_;  // DLPack capsules must outlive the launch
};

}  // namespace hocket
