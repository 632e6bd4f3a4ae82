"""Linear models for the scikit-learn estimators and the command line.

Features are laid out here, and `minimize` fits them.
"""
