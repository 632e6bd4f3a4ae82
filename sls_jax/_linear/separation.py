"""Evidence that unpenalised logistic or softmax regression has no optimum.

It has none if some linear function separates one class from the rest, for then the loss falls along
that direction for ever. The candidates are the fitted scores and the columns. What is found is
certain, but a separation along some other direction is missed.
"""

from typing import Any

import numpy as np
from scipy import sparse


def separable_class(
    x: Any, labels: np.ndarray, scores: np.ndarray, has_intercept: bool
) -> int | None:
    """A class that can be separated. `scores` has a column for each class."""
    own = np.take_along_axis(scores, labels[:, None], 1)
    if np.all(np.sum(scores >= own, 1) == 1):
        return int(labels.max())
    classes = np.unique(labels)
    ranges = np.array([_ranges(x[labels == label]) for label in classes])
    for index, label in enumerate(classes):
        others = np.delete(ranges, index, 0)
        by_column = ranges[index], (others[:, 0].min(0), others[:, 1].max(0))
        leads = scores[:, [label]] - np.column_stack([scores, scores.mean(1)])
        by_score = _ranges(leads[labels == label]), _ranges(leads[labels != label])
        if _apart(*by_column, has_intercept) or _apart(*by_score, has_intercept):
            return int(label)
    return None


def _ranges(x: Any) -> np.ndarray:
    ends = x.min(0), x.max(0)
    return np.array([end.toarray().ravel() if sparse.issparse(end) else end for end in ends])


def _apart(one: Any, other: Any, anywhere: bool) -> bool:
    """Whether the ranges of some column at most touch, around zero unless `anywhere` will do."""
    for (least, top), (bottom, most) in (one, other), (other, one):
        ordered = top <= bottom if anywhere else (top <= 0) & (bottom >= 0)
        varies = least < most if anywhere else (least < 0) | (most > 0)
        if np.any(ordered & varies):
            return True
    return False
