"""Attention over a cache, for batches whose lengths only the device knows.

planning                   chooses tiles, and how blocks share the keys
launches                   makes the workspace, and launches
queues                     lists the pieces of a batch's work, on the device
kernels                    the kernels, made of `tiles` and of the parts of `_attention`
"""
