"""How a formula meets memory.

`trace` records a formula as a program. `lower` and `native` turn that into a loop of machine code,
and `ufuncs` into calls of NumPy; `backend` chooses between them. `sweep` runs one loop over many
arrays, and `chain` many loops over the same vectors, on the threads of `team`. The routines around
the loops run as Python until `compiler` has put them in the `cache`; `tiers` makes that change.
"""
