"""How a program meets memory: as machine code, as calls of NumPy, or as a Triton kernel.

`choice` picks between the first two. `sweep` runs one program over many arrays, and `chain` many
programs over the same vectors.
"""
