"""The optax door: the transformation, the ready-made optimizers, and help with a training step.

It imports only `_core`, and nothing on the solver's side imports it.
"""
