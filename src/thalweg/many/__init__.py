"""Many small problems in one call.

A `Batch` holds them, and a `Function` evaluates points of any of them at once. The `Pool` drives
tiny fits natively. `Lockstep` runs every other problem as a single call would, side by side.
"""
