"""`hocket explain` and `hocket profile`, which run a script and look at the kernels that it launches."""
