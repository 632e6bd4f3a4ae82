"""When a run may end: the meaning of `tol`, and the one certificate that every method must pass."""
