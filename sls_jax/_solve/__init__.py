"""The solver's door: `minimize`, `solver` and `compare`, with budgets and checkpoints.

It runs a method from `methods`, and decides no step itself.
"""
