import functools
import pickle
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import optimize, sparse
from sklearn.base import clone
from sklearn.datasets import load_breast_cancer, load_diabetes, load_iris, load_wine
from sklearn.exceptions import ConvergenceWarning, InconsistentVersionWarning
from sklearn.linear_model import ElasticNet, LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from sls_jax._linear.separation import separable_class
from sls_jax._objective import programs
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


def test_sparse_input_with_a_full_row_and_empty_columns():
    X = lopsided(600, 100)
    y = np.digitize(X @ np.linspace(-1, 1, 100), [-0.5, 0.5])
    wide = sparse.hstack([sparse.csr_array((600, 10**6)), X]).tocsc()
    ours, theirs = LineSearchClassifier().fit(wide, y), logistic().fit(X, y)
    np.testing.assert_allclose(ours.predict_proba(wide), theirs.predict_proba(X), atol=1e-6)


def test_wide_sparse_input_takes_few_passes_and_reaches_the_optimum_in_any_units():
    X = lopsided(40, 4200) / 4
    y = X @ np.linspace(-1, 1, 4200) > 0
    assert LineSearchClassifier(tol=1e-6).fit(X, y).result_.passes < 40
    X = (X * np.resize([1, 1e-3, 1, 30], 4200)).tocsr()
    model = LineSearchClassifier(tol=1e-12).fit(X, y)
    theirs = LogisticRegression(solver="newton-cg", tol=1e-12).fit(X, y)
    np.testing.assert_allclose(model.coef_, theirs.coef_, atol=1e-4)


def test_a_grid_search_with_a_custom_loss_shares_its_compiled_code():
    def squared_hinge(score, label, margin):
        return jax.nn.relu(margin - (2 * label - 1) * score) ** 2

    X, y = (part[:500] for part in load_breast_cancer(return_X_y=True))
    model = LineSearchClassifier(loss=functools.partial(squared_hinge, margin=1))
    pipeline = make_pipeline(StandardScaler(), model)
    clone(pipeline).fit(X, y)
    first = programs.compiled.cache_info().misses
    search = GridSearchCV(pipeline, {"linesearchclassifier__C": [0.01, 1, 10]}, cv=3).fit(X, y)
    assert programs.compiled.cache_info().misses == first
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


def test_balanced_weights_follow_logistic_regression():
    X, y = load_wine(return_X_y=True)
    weights = np.array([20.0, 1, 3])[y]
    ours = LineSearchClassifier(0.01, class_weight="balanced").fit(X, y, weights)
    theirs = logistic(C=0.01, class_weight="balanced").fit(X, y, weights)
    np.testing.assert_allclose(ours.predict_proba(X), theirs.predict_proba(X), atol=1e-6)


@pytest.mark.parametrize(("columns", "alpha"), [(1, 2.0), (1, [2.0]), (2, [0, 1e3])])
def test_columns_of_targets_have_ridges_shapes_and_penalties(columns, alpha):
    X, y = load_diabetes(return_X_y=True)
    y = np.column_stack([y, np.sqrt(y)])[:, :columns]
    ours, theirs = (kind(np.array(alpha)).fit(X, y) for kind in (LineSearchRegressor, Ridge))
    for read in (lambda m: m.coef_, lambda m: m.intercept_, lambda m: m.predict(X)):
        np.testing.assert_allclose(read(ours), read(theirs), rtol=1e-5, strict=True)


@pytest.mark.parametrize(("alpha", "ratio"), [(10.0, 1.0), (30.0, 0.7), (0.1, 0.0)])
def test_l1_ratio_finds_the_support_of_lasso_and_elastic_net(alpha, ratio):
    X, y = load_diabetes(return_X_y=True, scaled=False)
    weights = np.random.default_rng(0).uniform(0, 3, len(y))
    ours = LineSearchRegressor(alpha, l1_ratio=ratio).fit(X, y, weights)
    with warnings.catch_warnings(action="ignore"):  # it has no stopping test for a ratio of zero
        theirs = ElasticNet(alpha, l1_ratio=ratio, tol=1e-14, max_iter=20_000).fit(X, y, weights)
    assert list(ours.coef_ == 0) == list(theirs.coef_ == 0) and ours.coef_.all() == (ratio == 0)
    np.testing.assert_allclose(ours.coef_, theirs.coef_, atol=1e-6)
    assert ours.intercept_ == pytest.approx(theirs.intercept_)


@pytest.mark.parametrize(
    ("classes", "ratio", "form"),
    [(2, 1.0, np.array), (2, 1.0, sparse.csr_array), (3, 0.5, np.array)],
)
def test_l1_ratio_finds_the_support_of_logistic_regression(classes, ratio, form):
    X, y = load_wine(return_X_y=True)
    X, y = StandardScaler().fit_transform(X), y % classes
    options = {"C": 0.1, "l1_ratio": ratio}
    budget = None if form is np.array else 10_000  # which sends a small fit to minimize
    ours = LineSearchClassifier(**options, max_passes=budget).fit(form(X), y)
    if LogisticRegression().l1_ratio is None:  # before scikit-learn 1.8
        options["penalty"] = "elasticnet"
    theirs = LogisticRegression(solver="saga", tol=1e-12, max_iter=10**5, **options).fit(X, y)
    assert np.array_equal(ours.coef_ == 0, theirs.coef_ == 0) and not ours.coef_.all()
    np.testing.assert_allclose(ours.predict_proba(X), theirs.predict_proba(X), atol=1e-6)


def test_separable_classes_are_named_and_overlapping_ones_are_not():
    X, y = load_iris(return_X_y=True)
    names = np.array(["setosa", "versicolor", "virginica"])[y]
    model = LineSearchClassifier(C=np.inf, max_passes=300)
    with pytest.warns(ConvergenceWarning, match="separable.*'setosa'.*finite C"):
        model.fit(X, names)
    with pytest.warns(ConvergenceWarning, match="separable"):
        model.fit(X[50:], X[50:] @ [1, -1, 1, -1] > 6.5)
    model.fit(X[50:], names[50:])


@pytest.mark.parametrize("form", [np.array, sparse.csr_array])
def test_a_column_that_marks_part_of_one_class_separates_it(form):
    labels, scores = np.array([0, 0, 1, 1]), np.zeros((4, 2))
    for column, intercept, separable in [
        ([0, 0, 0, 1], False, True),
        ([5, 5, 5, 6], True, True),
        ([5, 5, 5, 6], False, False),
        ([0, 1, 0, 1], True, False),
        ([3, 3, 3, 3], True, False),
    ]:
        found = separable_class(form(np.c_[column]), labels, scores, intercept)
        assert (found is not None) == separable, column


def test_a_platform_without_float64_fits_in_float32(monkeypatch):
    monkeypatch.setattr("sls_jax._objective.precision.has_float64", lambda: False)
    X, y = load_diabetes(return_X_y=True, scaled=False)
    X[:, 0] += 1.7e9

    def squares(prediction, target):
        assert prediction.dtype == np.float32
        return (prediction - target) ** 2

    ours, theirs = LineSearchRegressor(loss=squares).fit(X, y), Ridge(solver="svd").fit(X, y)
    np.testing.assert_allclose(ours.predict(X), theirs.predict(X), atol=0.1)


def test_stored_estimators_predict_clone_print_and_refit():
    path = Path(__file__).parents[1] / "stored" / "pickles-0.1" / "estimators.pickle"
    with warnings.catch_warnings(action="ignore", category=InconsistentVersionWarning):
        stored = pickle.loads(path.read_bytes())
    classifier, regressor = stored["classifier"], stored["regressor"]
    assert repr(regressor) == "LineSearchRegressor(alpha=0.5)" and "C=2.0" in repr(classifier)
    assert regressor.predict([[1, 1, 1]]) == pytest.approx(7.48018368)
    assert classifier.predict_proba([[1, 0, 0]])[0, 1] == pytest.approx(0.253979, abs=1e-6)
    X, y = load_iris(return_X_y=True)
    for model, peer in (classifier, logistic(C=2.0)), (regressor, Ridge(0.5)):
        assert model.result_.success and "converged" in repr(model.result_)
        assert clone(model).get_params() == model.get_params()
        model.fit(X, y > 1)
        np.testing.assert_allclose(model.coef_, peer.fit(X, y > 1).coef_, atol=1e-6)


@pytest.mark.parametrize(
    ("model", "weights", "message"),
    [
        (LineSearchClassifier(C=0), None, "C must be a positive"),
        (LineSearchClassifier(), [1, 0, 1], "only one class"),
        (LineSearchRegressor(alpha=np.nan), None, "alpha must be"),
        (LineSearchRegressor(alpha=[1, 2]), None, "one for each column"),
        (LineSearchClassifier(l1_ratio=2), None, "l1_ratio must be"),
        (LineSearchRegressor(l1_ratio=1, method="backtracking"), None, "cannot take"),
        (LineSearchRegressor(), [1, -1, 1], "not negative"),
        (LineSearchRegressor(loss="huber"), None, "must be None or a function"),
        (LineSearchRegressor(loss=lambda z, y: jnp.stack([z, y])), None, "must return a scalar"),
        (LineSearchRegressor(method="sgd"), None, "Unknown method"),
    ],
)
def test_bad_options_are_named(model, weights, message):
    with pytest.raises((ValueError, TypeError), match=message):
        model.fit([[0.0], [1.0], [2.0]], [0, 1, 0], weights)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("absent", [0, 2])
def test_a_class_with_no_weight_gets_no_probability(absent):
    x, labels = np.random.default_rng(0).normal(size=(64, 3)), np.arange(64) % 4
    kept = labels != absent
    model = LineSearchClassifier().fit(x, labels, 1.0 * kept)
    without = LineSearchClassifier().fit(x[kept], labels[kept]).predict_proba(x)
    np.testing.assert_allclose(model.predict_proba(x), np.insert(without, absent, 0, 1), atol=1e-8)


@pytest.mark.parametrize(("classes", "budget"), [(2, None), (3, None), (None, None), (2, 10_000)])
def test_a_warm_start_reaches_the_same_fit_sooner(classes, budget):
    rng = np.random.default_rng(0)
    x = rng.normal(3, 1, (60, 4))
    y = x @ [1.0, -1.0, 0.5, 0.0] + rng.normal(size=60)
    y = y if classes is None else np.argsort(np.argsort(y)) * classes // 60
    model = (LineSearchClassifier if classes else LineSearchRegressor)(warm_start=True)
    model.set_params(max_passes=budget).fit(x, y)
    cold, trials = model.coef_, model.n_iter_
    np.testing.assert_allclose(model.fit(x, y).coef_, cold, atol=1e-7)
    assert model.n_iter_ < trials and model.result_.success
    assert model.fit(x[:, :3], y).coef_.shape[-1] == 3
