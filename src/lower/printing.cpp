#include "lower/printing.hpp"

#include "ir/print_format.hpp"

namespace hocket {
namespace {

// Collects text and scalars into as few calls as it can, since other blocks may print between two of them.
class Printer {
 public:
  explicit Printer(Thread& thread) : thread_(thread) {}

  void text(std::string_view text) {
    for (const char c : text) format_.append(c == '%' ? 2 : 1, c);
  }

  void scalar(std::string_view conversion, Value* value) {
    constexpr std::size_t kMostArguments = 32;
    if (arguments_.size() == kMostArguments) flush();
    const DType dtype = value->dtype();
    format_ += conversion;
    arguments_.push_back(thread_.cast(value, is_float(dtype)         ? DType::F64
                                             : bit_width(dtype) < 32 ? DType::I32
                                                                     : dtype));
  }

  void tile(std::string_view conversion, SharedTile tile, int axis = 0) {
    const SharedLayout& shared = tile.layout;
    if (axis == shared.tile.rank()) {
      scalar(conversion, read_shared(thread_, tile, Layout::of_rank(axis)));
      return;
    }
    text("[");
    flush();
    thread_.for_loop(
        thread_.i32(0), thread_.i32(shared.tile.shape[axis]), thread_.i32(1), {}, [&](const Values& counter) {
          thread_.when(thread_.apply(Opcode::Ne, counter[0], 0), [&] {
            text(", ");
            flush();
          });
          tile.offset = thread_.add(tile.offset, thread_.apply(Opcode::Mul, counter[0], shared.strides[axis]));
          this->tile(conversion, tile, axis + 1);
          flush();
          return Values{};
        });
    text("]");
  }

  void flush() {
    if (!format_.empty())
      thread_.op(Opcode::Print, std::exchange(arguments_, {}), {}, {{"format", std::exchange(format_, {})}});
  }

 private:
  Thread& thread_;
  std::string format_;
  Values arguments_;
};

}  // namespace

void print_values(RoleContext& role, const Op& print) {
  Thread& thread = role.thread;
  Values registers;
  std::vector<SharedTile> tiles;
  std::int64_t bytes = 0;
  for (const Value* value : print.operands) {
    registers.push_back(role.get(value, role.layouts.of(value)));
    tiles.push_back({nullptr, thread.i32(bytes), SharedLayout::dense(value->type, value->type.rank() - 1)});
    if (value->type.rank() > 0) bytes += tiles.back().layout.bytes;
  }
  if (bytes > 0) {
    Value* slot = role.scratch(bytes);
    for (std::size_t i = 0; i < tiles.size(); ++i) {
      tiles[i].slot = slot;
      if (print.operands[i]->type.rank() > 0) role.write(tiles[i], registers[i], role.layouts.of(print.operands[i]));
    }
    thread.sync();
  }

  thread.when(thread.is_first(Layout{}), [&] {
    Printer printer(thread);
    std::size_t i = 0;
    for (const FormatPiece& piece :
         split_format(print.attributes.text("format")).value_or(std::vector<FormatPiece>{})) {
      printer.text(piece.text);
      if (piece.conversion == 0) continue;
      const std::string conversion = "%" + piece.options + piece.conversion;
      print.operands[i]->type.rank() > 0 ? printer.tile(conversion, tiles[i])
                                         : printer.scalar(conversion, registers[i]);
      ++i;
    }
    printer.flush();
  });
}

void check_assertion(RoleContext& role, const Op& assertion) {
  const Layout layout = role.layouts.of(assertion.operands[0]);
  Value* holds = role.get(assertion.operands[0], layout);
  role.thread.when(role.thread.is_first(layout),
                   [&] { role.thread.op(Opcode::Assert, {holds}, {}, assertion.attributes); });
}

}  // namespace hocket
