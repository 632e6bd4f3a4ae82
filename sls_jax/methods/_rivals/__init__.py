"""The six methods that the paper sets its own against, one to a file.

`shared.py` holds what they have in common.
"""
