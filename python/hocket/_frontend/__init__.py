"""Turns the Python source of a kernel into tile IR."""
