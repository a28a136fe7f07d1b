// A library that is loaded at run time, so that Hocket imports without it. It stays loaded until the process ends.
#pragma once

#include <string>

namespace hocket {

class SharedLibrary {
 public:
  // Here and in `find`, a failure is a Runtime error that offers `help`.
  SharedLibrary(const char* file, std::string title, std::string help);

  template <typename Function>
  Function* find(const char* name) const {
    return reinterpret_cast<Function*>(address_of(name));
  }

  [[nodiscard]] std::string path() const;

 private:
  [[nodiscard]] void* address_of(const char* name) const;

  void* handle_;
  std::string title_;
  std::string help_;
};

// Initializes a pointer to the library's function of this name. CUDA's headers rename some functions by macro, so the
// name is expanded before it is quoted.
#define HOCKET_QUOTE(name) #name
#define HOCKET_FIND(library, name) (library).find<decltype(::name)>(HOCKET_QUOTE(name))

}  // namespace hocket
