"""What both doors stand on: the α/δ rule, sample sizes, results, trees and checks.

Start at `transition.py`, where every trial in the package is decided.
"""
