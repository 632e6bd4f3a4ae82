"""The default method: preconditioned L-BFGS on a growing sample, with Newton's steps to end it.

`move.py` makes one move from three parts: `sampling.py`, `direction.py` and `trial.py`.
"""
