"""The NumPy back end: the same programs, run as calls of ufuncs, with no compiler."""
