"""The default method: preconditioned L-BFGS on a growing sample.

`method.py` makes one move, and the other files hold the parts that it composes.
"""
