"""`covariance`: its sums over the data, the conditions of its formulas, and its table."""
