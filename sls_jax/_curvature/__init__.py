"""The curvature of a loss: measured by Hessian products, or modelled from gradients.

`hessian.py` has the one product, and `dense.py` and `krylov.py` solve Newton's equations with it.
`damped.py` finds the flat directions that the Krylov solve cannot see.
`quasi_newton.py` is the cheap model: L-BFGS pairs on a preconditioner that a sketch gives.
"""
