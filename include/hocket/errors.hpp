// What Hocket throws for a fault in a kernel. A bad argument of a launch is a std::invalid_argument, or a
// std::overflow_error.
#pragma once

#include <stdexcept>
#include <string>

namespace hocket::v1 {

// `what()` is "file:line: message", and then the help on a line of its own.
class TileError : public std::runtime_error {
 public:
  explicit TileError(std::string message, std::string help = {}, std::string file = {}, int line = 0);

  std::string message;  // the cause
  std::string help;     // a way out, or empty
  std::string file;
  int line;  // 0 if no line is to blame
};

// clang-format off
struct TileSyntaxError : TileError { using TileError::TileError; };              // a construct is out of place
struct TileTypeError : TileError { using TileError::TileError; };                // dtypes or shapes do not suit
struct TileValueError : TileError { using TileError::TileError; };               // a bad number, or a stray access
struct TileAssertionError : TileError { using TileError::TileError; };           // the kernel's own assert_ failed
struct TileUnsupportedFeatureError : TileError { using TileError::TileError; };  // past a limit
struct TileProtocolError : TileError { using TileError::TileError; };            // a deadlock or a race
struct TileRuntimeError : TileError { using TileError::TileError; };             // the driver or NVRTC refuses
struct TileInternalError : TileError { using TileError::TileError; };            // a fault in Hocket
// clang-format on

}  // namespace hocket::v1
