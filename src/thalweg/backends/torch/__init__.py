"""Steps and vectors on torch's tensors, wherever they live."""
