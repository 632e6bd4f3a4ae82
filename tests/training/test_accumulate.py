"""`accumulating_linesearch` on noisy least squares, where the optimum is known."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sls_jax as sls

BATCHES = 8000
TRUTH = np.linspace(-2, 2, 10, dtype=np.float32)
SPREAD = np.logspace(-0.5, 0.5, 10, dtype=np.float32)

rng = np.random.default_rng(0)
X = SPREAD * rng.normal(size=(BATCHES, 8, 10)).astype(np.float32)
Y = X @ TRUTH + rng.normal(size=(BATCHES, 8)).astype(np.float32)
ONES = np.ones(BATCHES, np.float32)


def squared(residual):
    return residual**2


def train(opt, x=X, y=Y, scales=1.0, penalty=squared, dtype=jnp.float32):
    """The parameters and the state after every batch."""
    step = sls.make_step(lambda w, x, y, scale: scale * jnp.mean(penalty(x @ w - y)), opt)

    def body(carry, batch):
        carry = step(*carry, *batch)[:2]
        return carry, carry

    start, scales = jnp.zeros(10, dtype), jnp.broadcast_to(scales, len(x))
    return jax.lax.scan(body, (start, opt.init(start)), (x, y, scales))[1]


@jax.jit
def usual(y, scales, init_alpha, max_batches):
    opt = sls.accumulating_linesearch(init_alpha=init_alpha, max_batches=max_batches)
    return train(opt, y=y, scales=scales)


def varied(y=Y, scales=ONES, init_alpha=1e-4, max_batches=1_000_000):
    """One compiled program for every variation that is only in the numbers."""
    return jax.device_get(usual(y, scales, init_alpha, max_batches))


@jax.jit
def at_many_scales(y):
    """The parameters alone, since recording the states takes most of the time."""
    opt, scales = sls.accumulating_linesearch(), np.linspace(1, 1.85, 24, dtype=np.float32)
    return jax.lax.map(lambda scale: train(opt, y=y, scales=scale)[0], scales)


def gap(w):
    return np.sum((SPREAD * (np.asarray(w, np.float32) - TRUTH)) ** 2, axis=-1)


@pytest.fixture(scope="module")
def run():
    return varied()


def test_the_batch_grows_and_the_last_iterate_converges(run):
    w, state = run
    assert state.batches_wanted[-1] > 3 * state.batches_wanted[BATCHES // 8] > 9
    assert gap(w[-1000:]).mean() < gap(w[1000:2000]).mean() / 3
    assert gap(w[-1]) < 0.01


def test_it_is_the_growth_that_makes_it_converge(run):
    w, state = varied(max_batches=2)
    assert state.batches_wanted.max() == 2
    assert gap(w[-1000:]).mean() > 10 * gap(run[0][-1000:]).mean()


def test_only_an_accepted_trial_moves_the_parameters(run):
    w, state = run
    decided = np.diff(state.linesearch.num_trials) == 1
    accepted = state.linesearch.accepted[1:]
    np.testing.assert_array_equal(np.diff(w, axis=0).any(axis=1), decided & accepted)
    assert (decided & ~accepted).any()
    # A rejection throws no gradient away.
    assert (np.diff(state.batches_gathered)[decided & ~accepted] == 1).all()


def test_a_trial_opens_at_the_wanted_size_and_is_decided_by_later_batches(run):
    state = run[1]
    opened = state.evidence.is_open & (state.evidence.num_fresh == 0)
    assert (state.batches_gathered[opened] >= state.batches_wanted[opened]).all()
    decided = np.diff(state.linesearch.num_trials) == 1
    assert (state.evidence.num_fresh[:-1][decided] >= 1).all()
    held = state.evidence.is_open[:-1]
    np.testing.assert_array_equal(state.ascent[1:][held], state.ascent[:-1][held])


def test_a_smaller_delta_demands_more_evidence_and_a_larger_batch(run):
    opt, (w, state) = sls.accumulating_linesearch(), run
    opened = np.flatnonzero(state.evidence.is_open & (state.evidence.num_fresh == 0))[-10:]
    step = sls.make_step(lambda w, x, y: jnp.mean((x @ w - y) ** 2), opt)

    def decide(at, share):
        """The batches that the trial takes and those wanted after it, with δ² such a share of its
        predicted decrease. Under a twenty-fifth, the problem would count as changed."""
        carry, used = jax.tree.map(lambda history: history[at], (w, state)), 0
        search = carry[1].linesearch
        predicted = -search.alpha * carry[1].evidence.slope
        search = search._replace(delta_squared=np.float32(share) * predicted)
        carry = carry[0], carry[1]._replace(linesearch=search)
        while carry[1].linesearch.num_trials == search.num_trials:
            carry, used = step(*carry, X[used], Y[used])[:2], used + 1
        return used, carry[1].batches_wanted

    strict, loose = (np.mean([decide(at, share) for at in opened], axis=0) for share in (0.05, 5))
    assert (strict > 1.5 * loose).all()


def test_larger_batches_from_the_loader_lower_the_number_wanted(run):
    _, state = train(sls.accumulating_linesearch(), X.reshape(-1, 64, 10), Y.reshape(-1, 64))
    assert state.batches_wanted[-1] < run[1].batches_wanted[-1] / 3


def test_the_same_batch_every_time_is_not_accumulated():
    x = np.broadcast_to(X[:8].reshape(64, 10), (1000, 64, 10))
    w, state = train(sls.accumulating_linesearch(), x, x @ TRUTH)
    arrived = np.flatnonzero(gap(w) < 1e-6)[0]
    assert state.batches_wanted[:arrived].max() == 1


def test_scale_first_alpha_and_nan_batches_hardly_matter():
    spoiled = np.where(np.arange(BATCHES) % 100 == 0, np.nan, ONES)
    cases = [(1e12 * ONES, 1e-4), (1e-12 * ONES, 1e-4), (ONES, 1e-9), (ONES, 1e3), (spoiled, 1e-4)]
    assert max(gap(varied(Y, *case)[0][-1]) for case in cases) < 0.01


@pytest.mark.parametrize("before", [Y, X @ TRUTH], ids=["noisy", "exact"])
def test_it_wakes_when_the_target_moves(before):
    # An exact fit ends in round-off, which each scale of the loss turns out differently.
    moved = np.concatenate([-before[:6000], Y[6000:]])
    runs = np.asarray(at_many_scales(moved))
    assert gap(-runs[:, 5999]).max() < 0.02
    assert np.median(gap(runs[:, -1])) < 0.06 and gap(runs[:, -1]).max() < 1  # from 245


def test_the_batch_at_most_doubles_in_a_round_and_is_logged(run):
    wanted = run[1].batches_wanted
    assert (wanted[1:] <= 2 * wanted[:-1]).all()
    assert sls.metrics(jax.tree.map(lambda h: h[-1], run[1]))["batches_wanted"] == wanted[-1]


def test_a_nan_batch_changes_only_the_count_of_skips():
    scales = np.where(np.arange(BATCHES) % 2, np.nan, 1).astype(np.float32)
    w, state = varied(scales=scales)
    rest = w, state._replace(linesearch=state.linesearch[:2])
    chex.assert_trees_all_equal(*(jax.tree.map(lambda h, i=i: h[i::2], rest) for i in (0, 1)))
    assert state.linesearch.num_skipped[-1] == BATCHES // 2


@pytest.mark.parametrize(
    ("opt", "options"),
    [
        (sls.accumulating_linesearch(), {"penalty": abs}),
        (sls.accumulating_linesearch(), {"dtype": jnp.bfloat16}),
        (sls.accumulating_linesearch(optax.identity()), {}),
        (optax.chain(optax.clip_by_global_norm(0.1), sls.accumulating_linesearch()), {}),
    ],
    ids=["linear loss", "bfloat16", "unpreconditioned", "clipped"],
)
def test_variants_converge(opt, options):
    assert gap(train(opt, **options)[0][-1]) < 0.02


def test_a_bad_limit_is_named():
    with pytest.raises(ValueError, match="max_batches"):
        sls.accumulating_linesearch(max_batches=0)
