"""Programs as machine code.

`lower` and `jit` make a program's loop, which runs on the threads of `team`. The routines around
the loops run as Python until `compiler` has put them in the `cache`; `tiers` makes that change.
"""
