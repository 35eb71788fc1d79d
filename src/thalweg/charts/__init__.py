"""The course of runs as charts, for `Result.plot` and `thalweg.view`."""
