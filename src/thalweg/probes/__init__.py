"""What can be learned of an objective from points near x: gradients, scales, curvature and noise.

Nothing here calls the objective. Each measurement is a generator, which yields a `Request` for
points, is sent their `Sample`s, and returns what it found.
"""
