"""What earlier releases pickled opens. The files stand for users', and are never written again."""

import pickle
import pickletools
from pathlib import Path

import chex
import jax
import numpy as np
import pytest
from fits import least_squares, regression_stream, squared_error, stored_problem

import sls_jax as sls
from sls_jax import methods

_, START, DATA = stored_problem()


class Shape(jax.ShapeDtypeStruct):
    def __setstate__(self, state):
        self.__init__(state[1]["shape"], state[1]["dtype"])


class Unpickler(pickle.Unpickler):
    """A solver's state holds jax's ShapeDtypeStruct, whose pickle only the same jax can read."""

    def find_class(self, module, name):
        return Shape if name == "ShapeDtypeStruct" else super().find_class(module, name)


def stored(name):
    path = name if "/" in name else f"0.1/{name}"
    with (Path(__file__).parent / f"stored/pickles-{path}.pickle").open("rb") as file:
        return Unpickler(file).load()


@pytest.mark.parametrize("file", ["result", "f92751b/result"])
def test_a_result(file):
    result = stored(file)
    assert result.success and result.advice in repr(result) and result.notes == ()
    assert len(result.history.value) == len(result.seconds) > 3
    np.testing.assert_allclose(result.params, least_squares(*DATA), atol=1e-3)


def test_methods():
    found = stored("methods")
    assert found.pop("configured") == [
        methods.Auto(memory_bytes=2**20),
        methods.PaquetteScheinberg(p_g=0.95, theta=0.25),
        methods.Bollapragada("norm"),
    ]
    assert {type(method).__name__ for method in found.values()} == set(methods.__all__)
    assert all(method == type(method)() for method in found.values())
    assert sls.minimize(squared_error, START, DATA, method=found["auto"]).success


def test_the_reports_of_the_theory():
    found = stored("theory")
    assert found["constants"] == sls.theory.Constants.sufficient(smoothness=1.0)
    assert found["interval"].mean == 2 and "accurate in" in repr(found["audit"])


@pytest.mark.parametrize(
    ("file", "name"),
    [
        ("solver_states", "auto"),
        ("solver_states_2", "auto"),
        ("solver_states_2", "paquette-scheinberg-whitened"),
        ("f92751b/solver_states", "auto"),
        ("f92751b/solver_states", "paquette-scheinberg-whitened"),
        ("solver_states", "paquette-scheinberg"),
        ("solver_states_2", "bollapragada"),
        ("f92751b/solver_states", "bollapragada"),
    ],
)
def test_a_state_of_the_solver_goes_on(file, name):
    before = stored(file)[name]
    assert before.linesearch.num_trials == 3 and before.status == "running"
    state, step = before, sls.solver(squared_error, name, max_passes=300).step
    while not state.done:
        state = step(state, DATA)
    assert state.success and state.linesearch.num_trials > 3 and state.passes > before.passes
    np.testing.assert_allclose(state.params, least_squares(*DATA), atol=0.02)


def test_a_state_on_a_stream_goes_on():
    state = stored("f92751b/solver_states")["stream"]
    assert state.linesearch.num_trials == 3 and state.status == "running"
    step = sls.solver(squared_error, tol=1e-2).step
    while not state.done:
        state = step(state, regression_stream)
    assert state.success
    np.testing.assert_allclose(state.params, [1, 2, 3], atol=0.15)


def test_a_new_state_keeps_its_memory_until_its_classes_are_gone():
    init, step = sls.solver(squared_error)
    state = step(step(init(START, DATA), DATA), DATA)
    saved = pickle.dumps(state)
    chex.assert_trees_all_equal(step(pickle.loads(saved), DATA), step(state, DATA))
    assert b"sls_jax._fit." in saved
    state = pickle.loads(saved.replace(b"sls_jax._fit.", b"sls_jax._fix."))
    while not state.done:
        state = step(state, DATA)
    np.testing.assert_allclose(state.params, least_squares(*DATA), atol=1e-3)


def test_a_named_tuple_of_an_old_memory_may_have_other_fields_now():
    kind = type(sls.solver(squared_error).init(START, DATA)._progress.iterate)
    assert kind.__new__(kind, 1, 2) == (1, 2)  # as pickle calls it
    with pytest.raises(TypeError):
        kind(1, 2)


def test_new_pickles_name_public_paths():
    saved = pickle.dumps([stored("result"), stored("methods"), stored("theory")])
    names = {text for _, text, _ in pickletools.genops(saved) if str(text).startswith("sls_jax")}
    assert names == {"sls_jax", "sls_jax.methods", "sls_jax.theory"}


def test_a_covariance_opens_and_prints():
    found = stored("f92751b/covariance")
    assert found.standard_errors["mean"] == pytest.approx(0.4**0.5)
    assert repr(found).splitlines()[1:] == [
        "mean         2      0.6325  3.16  0.0016  [0.76041, 3.23959]"
    ]
    assert "<td>mean</td>" in found._repr_html_()
