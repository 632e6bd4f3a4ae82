"""Optimizer states survive orbax, and those that earlier releases saved still open.

Never regenerate a directory under stored/: if one fails to open, so do users' checkpoints.
"""

from pathlib import Path

import chex
import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from loops import START, bare, error, quadratic, run

import sls_jax as sls

OPT = sls.stochastic_linesearch(optax.sgd(1.0, momentum=0.5))


def loss(x, _):
    return quadratic(x)


@pytest.mark.parametrize("opt", [bare(), OPT, sls.adam_linesearch()])
def test_a_restored_run_continues_bit_for_bit(tmp_path, opt):
    advance = jax.jit(lambda x, state: run(opt, loss, x, 7, state))
    halfway = advance(START, opt.init(START))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", halfway)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(
            tmp_path / "saved", (jax.device_put(START), opt.init(START))
        )
    chex.assert_trees_all_equal(advance(*restored), advance(*halfway), strict=True)


def test_opens_the_state_of_release_0_1():
    with ocp.StandardCheckpointer() as checkpointer:
        path = Path(__file__).parents[1] / "stored" / "stochastic_linesearch_0.1"
        x, state = checkpointer.restore(path, (jax.device_put(START), OPT.init(START)))
    search = jax.tree.map(lambda leaf: leaf.item(), sls.linesearch_state(state))._asdict()
    assert search == {
        "alpha": 0.0625,
        "delta_squared": 24.0625,
        "accepted": False,
        "reliable": False,
        "skipped": False,
        "steps_without_move": 1,
        "num_trials": 6,
        "num_skipped": 1,
        "streak": -1,
    }
    assert np.all(optax.tree.get(state, "trace") < 0)
    assert error(run(OPT, loss, x, 150, state)[0]) < 1e-3
