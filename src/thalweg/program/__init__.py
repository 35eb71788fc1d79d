"""A formula as a straight-line program: how it is traced, and what each of its operations means."""
