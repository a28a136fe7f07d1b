// The passes that tidy a kernel without deciding how it runs.
#pragma once

#include "analysis/guards.hpp"
#include "ir/kernel.hpp"
#include "ir/remarks.hpp"

namespace hocket {

// Folds constants and identities, shares equal pure ops, hoists scalars out of loops and removes dead code.
// Works at every level, and changes no result.
void simplify(Kernel& kernel);

// Makes a loop of a long run of steps that access memory, and differ only in integers that grow evenly, as
// `static_iter` leaves them. NVRTC's time grows faster than a kernel's length.
//
// Needs: tile IR, simplified.
void roll_loops(Kernel& kernel, Remarks& remarks);

// Gives loops around products one spelling, so that no later pass has to know of others. A `while` that counts toward a
// bound becomes a `for`, a `for` with a constant step counts by 1, and an integer that each step only adds a scalar to
// is computed from the counter instead of carried. Where that scalar varies, the loop carries their sum and no tile.
//
// Needs: tile IR, simplified.
void normalize_loops(Kernel& kernel);

// Where a block's products lie under several tests, joined by `and`, by `or` or by nesting, makes those one test of
// scalars, if the grid is then ragged (analysis/ragged.hpp). A test that is harmless only under another stays there.
//
// Needs: tile IR, simplified.
void merge_tests(Kernel& kernel);

// Turns `sum + mma(x, y, 0)` into `mma(x, y, sum)`, where a loop carries the sum. That changes only its order.
void accumulate_products(Kernel& kernel);

// Where a loop carries a product's sum with further axes of extent 1, makes it carry the matrix. Once the reshapes
// are simplified, one step's product then feeds the next directly.
void unwrap_sums(Kernel& kernel);

// In kernels with products, turns what describes a view into one, so that TMA can move the tile: a mask `index < n`
// into an extent, and flat offsets into strides. Each element stays live or dead, and keeps its address. Where that
// cannot be shown, a remark says why. A load that would read each row several times reads it once.
//
// As far as the policy allows, it assumes what a launch can test: that integer parameters are not negative, and that
// indices do not wrap. It gives those guards. In any kernel, they also settle the signs of offsets that are divided.
//
// Needs: tile IR, with loops normalized.
Guards recover_views(Kernel& kernel, const GuardPolicy& policy, Remarks& remarks);

// Brings accesses into their plainest form: an index that is a scalar plus an arange becomes a tile axis, and permutes
// and reshapes that only move or drop axes of extent 1 fold into the load before them or the store after them.
//
// Needs: tile IR, simplified.
void fold_accesses(Kernel& kernel);

// Turns a multiply whose only use is an add with the same options into one fma, where that changes only a rounding.
void fuse_multiplies(Kernel& kernel);

// Where a scaled tile is only reduced to its maximum or minimum, and shifted into an exponent, scales the reduction
// instead. That changes no result, and lets the scaling of the tile fuse with the shift. Includes fuse_multiplies.
void fold_scales(Kernel& kernel);

// In kernels with products, computes an exponential that is rounded to 16 bits or fewer, and at most also reduced, as
// the square of the hardware's own. That moves its exponent by at most 2^-16, and keeps subnormal results.
void square_exponentials(Kernel& kernel);

// In the innermost loops around products, puts each mask behind a branch, which the steps where it hides nothing skip.
void guard_masks(Kernel& kernel);

// Where all the work of a `for` is under an `if`, loops over the steps that pass its test. The products are then in the
// loop's own body, where steps can overlap. The test may read memory that the kernel does not write, but nothing that
// the loop carries.
void skip_steps(Kernel& kernel, Remarks& remarks);

// Splits those loops where branches change sides, so that the steps in the middle have none.
void split_loops(Kernel& kernel, Remarks& remarks);

// Rewrites cat, extract and insert as broadcasts, selects and reductions. Those work in any layout, and cost nothing
// where the pieces already lie in the right threads. An unpack becomes arithmetic.
void expand_pieces(Kernel& kernel);

}  // namespace hocket
