"""A product for Triton's own compiler, which gives it roles. Its code is only measured."""

import triton
import triton.language as tl


@triton.jit
def product_with_roles(a, b, c, steps, TM: tl.constexpr, TN: tl.constexpr, TK: tl.constexpr):
    row, column = tl.program_id(0) * TM, tl.program_id(1) * TN
    total = tl.zeros((TM, TN), tl.float32)
    for step in tl.range(steps, warp_specialize=True):
        total = tl.dot(a.load([row, step * TK]), b.load([column, step * TK]).T, total)
    c.store([row, column], total.to(tl.bfloat16))
