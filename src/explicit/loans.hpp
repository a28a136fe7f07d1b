// Keeps each read of a borrowed tile before the `consumed` that returns its slot.
//
// In SSA a tile is a value, and passes move its reads freely: `(x + 0)` folds to x, and a multiply sinks into the add
// that it fuses with. But a borrowed tile is a place, which is refilled once it is returned. The automatic scheduler
// places its releases after those passes have run; users place theirs before. So each read is first routed through a
// copy, which no pass looks through, and afterwards the copies that nothing has carried past a `consumed` are removed.
//
// A permute, or a reshape by axes of extent 1, moves no data and so is still in the slot. It is copied if it is needed
// after a `consumed`, except by a product, for which the slot may well be an older one.
#pragma once

#include <string>

#include "ir/kernel.hpp"

namespace hocket {

// Adds the guards. Throws for a tile that is surely read after its slot is returned, and for a `consumed` that surely
// has nothing to return, or comes before a product's wait.
void guard_loans(Kernel& kernel);

void remove_idle_guards(Kernel& kernel);

// "channel `ring`", or "the channel at matmul.py:12" if it has no name.
std::string channel_name(const Value* channel);

}  // namespace hocket
