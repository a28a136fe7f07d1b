#include "ir/diagnostic.hpp"

namespace hocket {

std::string Location::brief() const { return file.substr(file.find_last_of('/') + 1) + ":" + std::to_string(line); }

Error::Error(ErrorKind kind, Location location, std::string message, std::string help)
    : kind(kind), location(std::move(location)), message(std::move(message)), help(std::move(help)) {
  if (this->location.known()) text_ = this->location.file + ":" + std::to_string(this->location.line) + ": ";
  text_ += this->message;
  if (!this->help.empty()) text_ += "\nhelp: " + this->help;
}

void internal_error(const std::string& message, const Location& location) {
  throw Error(ErrorKind::Internal, location, message, "this is a fault in Hocket; please report it with the kernel");
}

}  // namespace hocket
