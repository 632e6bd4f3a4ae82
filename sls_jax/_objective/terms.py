"""What is minimised: the weighted mean of the examples' losses, plus a penalty."""

import dataclasses
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from sls_jax._core.types import PyTree
from sls_jax._objective import loss_checks, overflow, sparse_rows, tracing, user_data
from sls_jax._objective.loss_checks import Loss
from sls_jax._objective.tracing import Program
from sls_jax._objective.weights import Weighted


class Held(NamedTuple):
    """What the terms read besides the user's `args`, which it follows."""

    loss: PyTree  # what each function closes over
    penalty: PyTree
    stand_in: PyTree  # see `Weighted`


@dataclasses.dataclass(frozen=True)
class Terms:
    loss: Program
    penalty: Program | None

    @classmethod
    def of(
        cls,
        loss: Loss,
        penalty: Loss | None,
        params: PyTree,
        data: PyTree,
        args: tuple[Any, ...],
    ) -> tuple["Terms", tuple[Any, ...], loss_checks.Cost]:
        """As they are now, with the `args` to call them with. A stream's `data` is only shapes."""
        rows, stand_in = (
            (data.rows, data.stand_in()) if isinstance(data, Weighted) else (data, None)
        )
        example = user_data.example_of(rows)
        program, values, jaxpr = loss_checks.traced(loss, params, example, args)
        terms, held = cls(program, None), Held(values, None, stand_in)
        if penalty is not None:
            penalty = sparse_rows.without_entries(loss, loss_checks.checked_penalty(penalty))
            found = tracing.hoisted(penalty, params, *args)
            terms, held = cls(program, found.program), held._replace(penalty=found.values)
        return terms, (*args, held), loss_checks.cost(jaxpr, params, example)

    def checked_start(
        self, params: PyTree, data: Any, args: tuple[Any, ...], axis_name: Hashable | None = None
    ) -> PyTree:
        """`params`, unless the loss's integers wrap on some row of the arrays or the `Stream`."""
        rows = data.rows if isinstance(data, Weighted) else data
        given = *args[:-1], args[-1].loss
        return overflow.checked_start(self.loss, params, rows, given, axis_name)

    def of_example(self, params: PyTree, example: PyTree, args: tuple[Any, ...]) -> jax.Array:
        *own, held = args
        if not isinstance(example, Weighted):
            return self.loss(params, example, *own, held.loss)
        row, share = example.rows, example.shares
        if held.stand_in is not None:
            row = jax.tree.map(lambda a, b: jnp.where(share > 0, a, b), row, held.stand_in)
        return share * self.loss(params, row, *own, held.loss)

    def of_params(self, params: PyTree, args: tuple[Any, ...]) -> jax.Array | float:
        return 0.0 if self.penalty is None else self.penalty(params, *args[:-1], args[-1].penalty)
