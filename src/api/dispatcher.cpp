#include "api/dispatcher.hpp"

#include <fmt/format.h>

#include <cstdio>
#include <stdexcept>
#include <type_traits>

#include "api/parameters.hpp"
#include "compile/parameter_space.hpp"

namespace hocket::v1::detail {
namespace {

// The attributes that plan/hints.cpp reads.
Attributes attributes_of(const Hints& hints) {
  Attributes attributes;
  const auto set = [&](std::string_view prefix, std::string_view name, std::optional<int> value, int least, int most) {
    if (!value) return;
    if (*value < least || *value > most) {
      throw std::invalid_argument(fmt::format("{} must be from {} to {}, not {}", name, least, most, *value));
    }
    attributes.set(fmt::format("{}{}", prefix, name), std::int64_t{*value});
  };
#define HOCKET_SCHEDULE_FIELD(type, name, most, ...) \
  set("schedule_", #name, hints.schedule.name, std::is_same_v<type, bool> ? 0 : 1, most);
#include "hocket/schedule.def"
#undef HOCKET_SCHEDULE_FIELD
  set("", "occupancy", hints.occupancy, 1, 32);
  if (const int warps = hints.num_worker_warps.value_or(4); warps != 4 && warps != 8) {
    throw std::invalid_argument(fmt::format("num_worker_warps must be 4 or 8, not {}", warps));
  }
  set("", "num_worker_warps", hints.num_worker_warps, 4, 8);
  set("", "num_ctas", hints.num_ctas, 1, 16);
  if (const int blocks = hints.num_ctas.value_or(1); (blocks & (blocks - 1)) != 0) {
    throw std::invalid_argument(fmt::format("num_ctas must be a power of two, not {}", blocks));
  }
  return attributes;
}

}  // namespace

std::shared_ptr<Dispatcher> make_dispatcher(Function function) {
  return std::make_shared<Dispatcher>(std::move(function));
}

std::shared_ptr<Dispatcher> with_hints(const Dispatcher& dispatcher, const Hints& hints) {
  Function function = dispatcher.function();
  function.hints = hints;
  return make_dispatcher(std::move(function));
}

Dispatcher::Dispatcher(Function function) : function_(std::move(function)), hints_(attributes_of(function_.hints)) {
  std::vector<std::string>& names = function_.parameter_names;
  if (names.size() > function_.parameter_count) {
    throw std::invalid_argument(fmt::format("the kernel {} has {} parameters, but is given {} names", function_.name,
                                            function_.parameter_count, names.size()));
  }
  while (names.size() < function_.parameter_count) names.push_back(fmt::format("arg{}", names.size()));
}

hocket::Arguments Dispatcher::read(const Arguments& passed) const {
  return api::read_arguments(function_.parameter_names, passed);
}

hocket::Kernel Dispatcher::trace(const Arguments& passed, const hocket::Arguments& arguments) const {
  api::Trace trace(function_.name, function_.here);
  function_.body(api::declare_parameters(trace, function_.parameter_names, passed, arguments));
  hocket::Kernel kernel = trace.finish();
  check_parameter_space(kernel);
  for (const auto& [name, value] : hints_) kernel.attributes.set(name, value);
  return kernel;
}

void Dispatcher::run(const Arguments& passed, hocket::Arguments& arguments, const Executor& executor,
                     const Launch& launch) {
  executor.add_to_key(arguments);
  const auto make = [&] {
    std::shared_ptr<Executable> made = Executable::make(trace(passed, arguments), executor);
    warn_unproved(made->warnings);
    if (!made->advice.empty()) warn_unproved({made->advice});
    return made;
  };
  cache_.get(arguments.key(), std::cref(make)).launch(arguments, launch);
}

void warn_unproved(const std::vector<std::string>& warnings) {
  for (const std::string& warning : warnings) std::fprintf(stderr, "hocket: warning: %s\n", warning.c_str());
}

}  // namespace hocket::v1::detail
