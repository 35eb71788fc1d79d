"""How a formula meets memory.

`trace` records a formula as a program, `lower` turns that into a vector loop, and `sweep` runs the
loop over a table of arrays, on the threads of `team`. `native` compiles, caches and loads code.
"""
