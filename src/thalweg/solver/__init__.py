"""Each method as a state machine: what it asks for next, when it probes, and how it ends.

Nothing here calls the objective; see `thalweg.asking`.
"""
