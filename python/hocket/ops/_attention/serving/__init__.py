"""Attention over a cache, for batches whose lengths only the device knows.

planning                   chooses tiles, and one of three ways for blocks to share them
launches                   makes the workspace, and launches
grids, runs, queues        the kernels of those ways
pieces                     the parts of a tile that several blocks share, and the kernel that merges them
tiles                      one tile of queries, made of the parts of `_attention`
"""
