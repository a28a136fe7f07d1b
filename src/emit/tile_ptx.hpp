// Inline PTX that computes, copies and reads named tiles.
#pragma once

#include <map>
#include <string>

#include "emit/named_tiles.hpp"

namespace hocket {

std::int64_t cells_in(const Type& type);

// Whether it is a tile that fills registers of 32 bits, of a dtype that wgmma makes or that is rounded from one.
bool has_whole_cells(const Type& type);

// Whether an instruction takes it from C++ even if it is written out: scalars, integers and masks, in which NVVM finds
// much to fold.
bool is_left_to_cpp(const Value* value);

// Whether an instruction makes each of its result's registers, or none is needed.
bool has_ptx(const Op& op);

class TilePtx {
 public:
  TilePtx(const NamedTiles& named, const Expressions& expressions) : named_(named), expressions_(expressions) {}

  // These give statements. The first is for an op whose result is named.
  [[nodiscard]] std::string computing(const Op& op) const;
  [[nodiscard]] std::string storing(const Op& store_matrices) const;
  [[nodiscard]] std::string moving_in(const std::string& stem, const Value* value) const;
  [[nodiscard]] std::string moving_out(const std::string& variable, const Value* value) const;

  // The register that holds this cell of a value that is in PTX and needs no instruction.
  [[nodiscard]] std::string register_of(const Value* value, std::int64_t cell) const;

 private:
  class Statement;

  const NamedTiles& named_;
  const Expressions& expressions_;
};

}  // namespace hocket
