#include "compile/generate.hpp"

namespace hocket {

Generated generate(const Kernel& kernel, const CompileOptions& options) {
  throw Error(ErrorKind::UnsupportedFeature, kernel.location, "there is no code generator for " + options.target);
}

void run_pass(Kernel& /*kernel*/, std::string_view name, const CompileOptions& /*options*/) {
  throw Error(ErrorKind::Value, {}, "there is no pass named " + std::string(name));
}

}  // namespace hocket
