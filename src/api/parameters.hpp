// The two sides of a kernel's parameters: what a launch passes to the runtime, and what the lambda receives.
#pragma once

#include <span>

#include "api/trace.hpp"
#include "hocket/kernel.hpp"

namespace hocket::api {

// Checks the arguments, and finds the facts that the kernel is specialized on. The names must outlive the result.
Arguments read_arguments(std::span<const std::string> names, std::span<const v1::detail::Passed> passed);

// Makes the parameters of the IR, in the order of the words of `arguments`.
std::vector<v1::detail::Received> declare_parameters(Trace& trace, std::span<const std::string> names,
                                                     std::span<const v1::detail::Passed> passed,
                                                     const Arguments& arguments);

// Throws std::invalid_argument, with this name, unless the array has a stride for each extent or none.
Array inner_array(std::string_view name, const v1::ArrayRef& array);

}  // namespace hocket::api
