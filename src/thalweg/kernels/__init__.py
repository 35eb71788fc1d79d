"""How a formula meets memory.

`trace` records a formula as a program, and `lower` turns that into a vector loop. `sweep` runs one
loop over many arrays, and `chain` many loops over the same vectors, on the threads of `team`.
`native` compiles, caches and loads code, and `tiers` puts that off while a problem is small.
"""
