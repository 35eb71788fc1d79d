"""Least squares by Levenberg–Marquardt.

`routines/` has the method, as a state machine on one block of memory. It does a tiny problem's
linear algebra itself, and leaves a larger one's to the `models`. A `Machine` drives it.
"""
