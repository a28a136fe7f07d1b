"""The operations that kernels call.

They are ordinary functions, which run while a kernel is traced. Each turns Python's arguments into the builder's, and
the builder checks dtypes and shapes.
"""
