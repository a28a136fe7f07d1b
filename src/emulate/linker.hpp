// Gives every name that a kernel uses a row or an address, and lays out its code with the functions that it calls.
#pragma once

#include <map>
#include <optional>
#include <unordered_map>

#include "emulate/decoder.hpp"
#include "emulate/kernel.hpp"
#include "emulate/syntax.hpp"

namespace hocket::emulate {

// Decodes every kernel of a module.
Module link(const syntax::Module& source);

class Linker {
 public:
  using Addresses = std::unordered_map<std::string_view, uint64_t>;

  Linker(const syntax::Module& source, const Addresses& variables) : source_(source), variables_(variables) {}

  Kernel link(const syntax::Function& entry) &&;

  // What the Decoder asks.
  Kernel& kernel() { return kernel_; }
  const syntax::Symbol* find(const syntax::Function& function, size_t scope, std::string_view name) const;
  std::optional<Row> row_of(const syntax::Function& function, size_t scope, const syntax::Operand& name);
  Row constant(uint64_t value);
  bool is_in_frame(const syntax::Symbol& symbol) const;
  Parameter frame_slot(const syntax::Symbol& symbol);
  uint32_t start_of(const syntax::Function& function) const { return starts_.at(&function); }
  std::optional<Callee> callee(std::string_view name);
  SourceLine source_line(syntax::Location location) const;

 private:
  const syntax::Function* function_named(std::string_view name) const;
  std::vector<const syntax::Function*> callees_first(const syntax::Function& entry) const;
  void read_signature(const syntax::Function& entry);
  Row row_named(const void* owner, std::string_view name);
  Row shared_address(const syntax::Symbol& symbol, uint64_t offset);
  std::optional<Row> special_register(std::string_view name);

  const syntax::Module& source_;
  const Addresses& variables_;
  Kernel kernel_;
  uint32_t dynamic_alignment_ = 16;
  std::map<std::pair<const void*, std::string_view>, Row> rows_;
  std::unordered_map<uint64_t, Row> constants_;
  std::unordered_map<const syntax::Symbol*, uint32_t> parameter_offsets_;
  std::unordered_map<const syntax::Symbol*, uint32_t> offsets_;  // in local or shared memory
  std::unordered_map<const syntax::Function*, uint32_t> starts_;
};

}  // namespace hocket::emulate
