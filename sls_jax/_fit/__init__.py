"""The default fit: the approach, Newton's method, and the stream.

Throughout, `budget` is what remains of it: in evaluations of one example, or where Newton's method
has it, in passes. `docs/architecture.md` follows one call through the files.
"""
