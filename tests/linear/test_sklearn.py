import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import optimize, sparse
from sklearn.base import clone
from sklearn.datasets import load_breast_cancer, load_diabetes, load_wine
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from sls_jax._linear import features
from sls_jax.sklearn import LineSearchClassifier, LineSearchRegressor

pytestmark = [
    pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning"),
    pytest.mark.filterwarnings("ignore:'C' was deprecated"),
]


def logistic(**options):
    return LogisticRegression(solver="newton-cholesky", tol=1e-12, max_iter=1000, **options)


def table(folder, name):
    frame = pd.read_csv(folder / "tables" / f"{name}.tsv.gz", sep="\t")
    return frame.drop(columns="target"), frame["target"]


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize("kind", [LineSearchClassifier, LineSearchRegressor])
def test_check_estimator(kind):
    results = check_estimator(kind(), on_fail=None)
    assert len(results) > 50
    assert not [(r["check_name"], r["exception"]) for r in results if r["status"] == "failed"]


def test_unscaled_frame_with_string_labels_and_weights_matches_logistic_regression():
    X, y = load_wine(return_X_y=True, as_frame=True)
    y = y.map({0: "red", 1: "amber", 2: "white"})
    weights = np.random.default_rng(0).uniform(0, 3, len(y))
    options = {"C": 0.3, "class_weight": {"red": 2.0}}
    ours = LineSearchClassifier(**options).fit(X, y, weights)
    theirs = logistic(**options).fit(X, y, weights)
    ours = pickle.loads(pickle.dumps(ours))
    assert list(ours.feature_names_in_) == list(X)
    assert list(ours.predict(X)) == list(theirs.predict(X))
    np.testing.assert_allclose(ours.predict_proba(X), theirs.predict_proba(X), atol=1e-6)
    np.testing.assert_allclose(ours.coef_, theirs.coef_, atol=1e-6)
    assert ours.result_.success and ours.n_iter_ > 0
    assert jnp.zeros(1).dtype == jnp.float32


@pytest.mark.parametrize("options", [{"C": 50.0}, {"fit_intercept": False}])
def test_two_classes_match_logistic_regression(options):
    X, y = (part[:500] for part in load_breast_cancer(return_X_y=True))
    ours, theirs = LineSearchClassifier(**options).fit(X, y), logistic(**options).fit(X, y)
    np.testing.assert_allclose(ours.predict_proba(X), theirs.predict_proba(X), atol=1e-6)
    np.testing.assert_allclose(ours.intercept_, theirs.intercept_, rtol=1e-5)


@pytest.mark.parametrize("options", [{"alpha": 0}, {"alpha": 7.0}, {"fit_intercept": False}])
def test_regressor_matches_ridge(options):
    X, y = load_diabetes(return_X_y=True, scaled=False)
    ours, theirs = (
        LineSearchRegressor(**options).fit(X, y),
        Ridge(solver="svd", **options).fit(X, y),
    )
    np.testing.assert_allclose(ours.predict(X), theirs.predict(X), rtol=1e-6)


def test_dates_and_far_apart_scales():
    rng = np.random.default_rng(0)
    clean = rng.normal(size=(400, 4))
    X, y = clean * [1e7, 1, 1e-3, 1e3] + [1.7e9, 0, 0, 0], clean.sum(1) + rng.normal(size=400)
    ours, theirs = LineSearchRegressor().fit(X, y), Ridge(solver="svd").fit(X, y)
    np.testing.assert_allclose(ours.predict(X), theirs.predict(X), atol=1e-5)


def test_spambase(shared_data):
    X, y = table(shared_data, "spambase")
    ours, theirs = LineSearchClassifier().fit(X, y), logistic().fit(X, y)
    np.testing.assert_allclose(ours.predict_proba(X), theirs.predict_proba(X), atol=1e-6)


def test_houses(shared_data):
    X, y = table(shared_data, "537_houses")
    ours, theirs = LineSearchRegressor().fit(X, y), Ridge(solver="svd").fit(X, y)
    np.testing.assert_allclose(ours.predict(X), theirs.predict(X), rtol=1e-5)


def lopsided(rows, columns):
    """Five entries a row, but one row is full and one is empty."""
    rng = np.random.default_rng(0)
    down = np.concatenate([np.repeat(np.arange(2, rows), 5), np.zeros(columns, int)])
    across = np.concatenate([rng.integers(columns, size=5 * (rows - 2)), np.arange(columns)])
    return sparse.coo_array((rng.normal(size=len(down)), (down, across))).tocsr()


def test_one_full_row_does_not_make_a_matrix_dense():
    X = lopsided(50_000, 50_000)
    assert features.design_of(X).features.values.size < 8 * X.nnz


def test_sparse_input_with_a_full_row_and_empty_columns():
    X = lopsided(600, 100)
    y = np.digitize(X @ np.linspace(-1, 1, 100), [-0.5, 0.5])
    wide = sparse.hstack([sparse.csr_array((600, 10**6)), X]).tocsc()
    ours, theirs = LineSearchClassifier().fit(wide, y), logistic().fit(X, y)
    np.testing.assert_allclose(ours.predict_proba(wide), theirs.predict_proba(X), atol=1e-6)


def test_a_grid_search_with_a_custom_loss_traces_for_the_first_fit_only():
    traces = []

    def squared_hinge(score, label, margin):
        traces.append(1)
        return jax.nn.relu(margin - (2 * label - 1) * score) ** 2

    X, y = (part[:500] for part in load_breast_cancer(return_X_y=True))
    model = LineSearchClassifier(loss=functools.partial(squared_hinge, margin=1))
    pipeline = make_pipeline(StandardScaler(), model)
    clone(pipeline).fit(X, y)
    first = len(traces)
    search = GridSearchCV(pipeline, {"linesearchclassifier__C": [0.01, 1, 10]}, cv=3).fit(X, y)
    assert len(traces) == first > 0
    assert search.best_score_ > 0.95
    assert not hasattr(model, "predict_proba")


def test_a_custom_loss_with_a_domain_reaches_its_own_minimum():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, 3))
    y = np.exp(X @ [0.5, -0.2, 0] + 1 + 0.1 * rng.standard_t(2, 300))
    model = LineSearchRegressor(2.0, loss=lambda z, y: jnp.hypot(1, z - jnp.log(y))).fit(X, y)

    def objective(p):
        return np.hypot(1, X @ p[:3] + p[3] - np.log(y)).sum() + 2 * p[:3] @ p[:3]

    expected = optimize.minimize(objective, np.zeros(4)).x
    np.testing.assert_allclose([*model.coef_, model.intercept_], expected, atol=1e-5)


def test_a_fit_that_does_not_converge_warns_with_advice():
    with pytest.warns(ConvergenceWarning, match="Raise max_passes"):
        LineSearchClassifier(max_passes=3).fit(*load_wine(return_X_y=True))


@pytest.mark.parametrize(
    ("model", "weights", "message"),
    [
        (LineSearchClassifier(C=0), None, "C must be a positive"),
        (LineSearchClassifier(), [1, 0, 1], "only one class"),
        (LineSearchRegressor(alpha=np.nan), None, "alpha must be"),
        (LineSearchRegressor(), [1, -1, 1], "no negative entry"),
        (LineSearchRegressor(loss="huber"), None, "must be None or a function"),
        (LineSearchRegressor(loss=lambda z, y: jnp.stack([z, y])), None, "must return a scalar"),
        (LineSearchRegressor(method="sgd"), None, "Unknown method"),
    ],
)
def test_bad_options_are_named(model, weights, message):
    with pytest.raises((ValueError, TypeError), match=message):
        model.fit([[0.0], [1.0], [2.0]], [0, 1, 0], weights)
