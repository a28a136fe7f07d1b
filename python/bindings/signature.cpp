#include "signature.hpp"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <unordered_map>

#include "threads.hpp"

namespace hocket {
namespace {

ArrayOptions array_options(nb::handle annotation) {
  if (annotation.is_none()) return {};
  return {nb::cast<DType>(annotation.attr("index_dtype").attr("_core")),
          nb::cast<Ints>(annotation.attr("static_shape_dims")), nb::cast<Ints>(annotation.attr("static_stride_dims")),
          nb::cast<Ints>(annotation.attr("varying_shape_dims")),
          nb::cast<Ints>(annotation.attr("varying_stride_dims"))};
}

}  // namespace

Annotation Annotation::from_python(nb::handle annotation) {
  Annotation result{.constant = nb::cast<bool>(annotation.attr("constant")),
                    .array = array_options(annotation.attr("array")),
                    .list_element = array_options(annotation.attr("list_element"))};
  if (const nb::object dtype = annotation.attr("scalar_dtype"); !dtype.is_none())
    result.integer_dtype = nb::cast<DType>(dtype.attr("_core"));
  if (const nb::object word = annotation.attr("word"); !word.is_none()) {
    result.word = {nb::cast<DType>(word.attr("dtype")), nb::cast<bool>(word.attr("is_pointer")),
                   nb::cast<std::int64_t>(word.attr("divisors"))};
  }
  if (const nb::object each = annotation.attr("each"); !each.is_none()) result.each.push_back(from_python(each));
  if (const nb::object items = annotation.attr("items"); !items.is_none()) {
    result.items.emplace();
    for (const nb::handle item : items) result.items->push_back(from_python(item));
  }
  return result;
}

std::vector<Parameter> Parameter::from_python(nb::handle parameters) {
  std::vector<Parameter> result;
  for (const nb::handle parameter : parameters) {
    result.push_back(
        {nb::cast<std::string>(parameter.attr("name")), Annotation::from_python(parameter.attr("annotation"))});
  }
  return result;
}

// Python may switch threads in any call, so both of these store a result only if no other thread has by then.

Dataclass* Dataclass::of(nb::handle value) {
  static auto& known = *new std::unordered_map<PyObject*, std::optional<Dataclass>>;
  const nb::handle type = value.type();
  auto found = known.find(type.ptr());
  if (found == known.end()) {
    const nb::object names = call_python("hocket._runtime.arguments", "field_names", type);
    found = known.emplace(type.inc_ref().ptr(), names.is_none() ? std::nullopt : std::optional(Dataclass(type, names)))
                .first;
  }
  return found->second ? &*found->second : nullptr;
}

const std::vector<Parameter>& Dataclass::fields() {
  if (fields_) return *fields_;
  auto read = Parameter::from_python(call_python("hocket._frontend.signature", "fields_of", type_));
  return fields_ ? *fields_ : fields_.emplace(std::move(read));
}

Dataclass::Dataclass(nb::handle type, nb::handle names) : type_(type) {
  for (const nb::handle name : names) names_.push_back(nb::borrow(name));
}

}  // namespace hocket
