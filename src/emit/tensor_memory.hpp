// The instructions of tensor memory that take more than a call into the prelude.
#pragma once

#include <string>

#include "emit/expressions.hpp"

namespace hocket {

// Its prelude, and a struct for each form of load or store, since those name every register. Empty if it is not used.
std::string tensor_memory_definitions(const Kernel& machine);
std::string tensor_move_name(const Op& load_or_store);

// The statements for a tensor_mma and for a tensor_copy.
std::string tensor_products(const Op& op, const Expressions& expressions);
std::string tensor_copies(const Op& op, const Expressions& expressions);

}  // namespace hocket
