"""Kernel objects, and the ways to compile and run them. The work is done in `hocket._core`."""
