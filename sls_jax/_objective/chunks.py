"""How a data set is cut into shuffled chunks of one static shape."""

import dataclasses
import math
from typing import TypeVar

import jax
import numpy as np

Words = TypeVar("Words", jax.Array, np.ndarray)  # uint32, on the device or on the host

MAX_SAMPLE = 2**28  # so that the evaluations of one step can be counted in int32
_TURNS = 6  # with four, the rows of a group are measurably alike
_LEAST_GRADIENTS = 8  # in a pass, to show their spread
_CHEAP_ENTRIES = 2**20  # of all the gradients in a pass: about ten milliseconds
_WORK_PER_ENTRY = 24  # a gradient's entry is also sketched and factorised, and costs this much


@dataclasses.dataclass(frozen=True)
class Chunking:
    """`count` chunks of `groups` × `group_size` slots, which cover the `size` rows of one shard.

    Gradients are taken group by group, which shows their spread at little more than the cost of
    their mean. The few slots that are left over hold no row, and have weight zero.
    """

    size: int
    count: int
    groups: int
    group_size: int
    spare: int = 0  # chunks that a shuffled copy has room for, but that are never read

    @classmethod
    def standard(cls, size: int, rows: int, groups: int) -> "Chunking":
        """Every length is a power of two, so that similar sizes share their compiled code."""
        rows = rounded_down(min(rows, size))
        groups, count = rounded_down(min(groups, rows)), math.ceil(size / rows)
        # A CPU never touches the spare chunks, so they cost nothing. On an accelerator they do.
        step = rounded_up(count) // (1 if jax.default_backend() == "cpu" else 16)
        return cls(size, count, groups, rows // groups, -count % max(step, 1))

    @classmethod
    def fit(cls, size: int, rows: int, groups: int) -> "Chunking":
        """Chunks of at most `rows` rows in about `groups` groups, with the fewest empty slots."""
        rows = min(rows, size)
        groups = min(groups, rows)
        ideal = math.ceil(rows / groups)
        options = []
        for group_size in range(ideal, ideal + ideal // 2 + 1):
            most = max(1, rows // group_size)
            for used in range(most, most // 2, -1):
                options.append(cls(size, math.ceil(size / (used * group_size)), used, group_size))
        return min(options, key=lambda option: max(option.count * option.rows, 1.001 * size))

    @property
    def rows(self) -> int:
        return self.groups * self.group_size

    @property
    def capacity(self) -> int:
        return self.count + self.spare

    def row_at(self, slots: Words, seed: Words) -> Words:
        """The row in each slot, or a number past the last row for an empty slot.

        A Feistel network over (chunk, place) is a permutation that needs no table and no sort.
        """
        chunk, place = _divide(slots, self.rows)
        for turn in range(0, _TURNS, 2):
            place = _shifted(place, self.rows, chunk, turn, seed)
            chunk = _shifted(chunk, self.count, place, turn + 1, seed)
        return place * np.uint32(self.count) + chunk

    def slots_of_rows(self, seed: np.ndarray) -> np.ndarray:
        """The inverse of `row_at`, as a table. A turn rotates whole lines of it, which is fast."""
        grid = np.arange(self.count * self.rows, dtype=np.int32).reshape(self.count, self.rows)
        for turn in range(_TURNS):
            lines, base = np.arange(len(grid), dtype=np.uint32), grid.shape[1]
            rotations = np.lib.stride_tricks.sliding_window_view(np.hstack([grid, grid]), base, 1)
            grid = rotations[lines, _shifted(0 * lines, base, lines, turn, seed, back=True)].T
        return grid.T.ravel()


def least_group(size: int, parameters: int, work: float) -> int:
    """How many of `size` rows must share one gradient, which is dense even if they are not.

    `work` is what a row costs: little, if it is sparse or looks up its own group's parameter.
    """
    if 3 * work >= parameters:
        return 1
    entries = max(_LEAST_GRADIENTS * parameters, _CHEAP_ENTRIES, size * work / _WORK_PER_ENTRY)
    return 1 << int(size * parameters / entries).bit_length()


def rounded_up(count: int) -> int:
    """To a power of two."""
    return 1 << (count - 1).bit_length()


def rounded_down(count: int) -> int:
    return 1 << (count.bit_length() - 1)


def _shifted(
    digit: Words, base: int, other: Words, turn: int, seed: Words, back: bool = False
) -> Words:
    shift = _divide(scramble(other + np.uint32(turn << 29), seed), base)[1]
    return _divide(digit + (np.uint32(base) - shift if back else shift), base)[1]


def _divide(words: Words, base: int) -> tuple[Words, Words]:
    quotient = words // np.uint32(base)  # NumPy vectorises this, but not the remainder
    return quotient, words - quotient * np.uint32(base)


def scramble(words: Words, seed: Words) -> Words:
    """A keyed hash. It need only look random, and is far cheaper than `jax.random`."""
    for part in (seed[0], seed[1]):
        words = (words ^ part) * np.uint32(0x9E3779B1)
        words = (words ^ (words >> np.uint32(15))) * np.uint32(0x85EBCA6B)
    return words ^ (words >> np.uint32(13))
