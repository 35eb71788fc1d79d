"""A first-order step: a plan sorts the parameters into lanes, and each runs the same program."""
