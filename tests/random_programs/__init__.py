"""Seeded random kernels, on which every backend must agree with the interpreter exactly.

    python -m tests.random_programs --help

Exactness comes from the data. Every float is a whole number, and the generator knows a bound on each value, so it can
keep every sum and product within the digits of its dtype: then neither the order of a sum nor a fused multiply-add can
change a bit. Blocks write apart, or through atomics that commute.
"""
