"""An easy table of standard normal columns, and the disguises that real tables wear."""

import numpy as np


class Table:
    """A solver sees the columns `centres + scales * x`. The optimum depends on neither."""

    def __init__(self, kind, rows, columns, classes=1, seed=0, dtype=np.float32):
        self.kind, self.dtype, self.rng = kind, dtype, np.random.default_rng(seed)
        self.x = self.rng.normal(size=(rows, columns))
        self.truth = self.rng.normal(size=(columns, classes)) / columns**0.5
        self.truth[0] = self.rng.choice([-1, 1], classes)  # the first column matters most
        self.centres, self.scales = np.zeros(columns), np.ones(columns)
        self.l2, self.factor, self.shift = 1e-3, 1.0, 0.0  # the loss is factor · fit + shift
        # These are for the weights of `x`, and the start's last row is the intercept.
        self.start = np.zeros((columns + 1, classes))
        self.bounds = self.l1 = None
        self.label(self.x @ self.truth)

    def label(self, score, noise=1.0):
        rows, rng = len(score), self.rng
        if self.kind == "squares":
            self.y = score[:, 0] + noise * rng.normal(size=rows)
        elif self.kind == "logistic":
            self.y = 1.0 * (score[:, 0] > noise * rng.logistic(size=rows))
        elif self.kind == "poisson":
            self.y = 1.0 * rng.poisson(np.exp(np.minimum(score[:, 0] / 2, 12)) / noise)
        else:
            self.y = np.argmax(score + noise * rng.gumbel(size=score.shape), 1)

    def by_dtype(self, float32, float64):
        return float32 if self.dtype == np.float32 else float64

    def first_column(self, centre, scale):
        self.centres[0], self.scales[0] = centre, scale


def plain(t):
    """No disguise."""


def spread_of_units(t):
    t.scales = t.rng.permutation(np.logspace(-8, 8, len(t.scales)))


def tiny_column_that_matters(t):
    t.first_column(0, 1e-8)


def huge_column_of_noise(t):
    t.x[:, -1], t.scales[-1] = t.rng.normal(size=len(t.x)), 1e8


def all_columns_tiny(t):
    t.scales[:] = 1e-7


def price(t):
    t.first_column(5e5, 2e5)


def calendar_year(t):
    t.first_column(2020, 3)


def unix_time(t):
    t.first_column(1.7e9, 10 ** t.rng.uniform(*t.by_dtype((4, 7), (2, 5))))


def all_columns_offset(t):
    t.centres = t.by_dtype(100, 1e5) * t.rng.uniform(0.5, 1, len(t.centres))


def missing_value_code(t):
    t.x[t.rng.integers(len(t.x)), 0] = 99999999


def rows_in_the_wrong_unit(t):
    t.x[-3:] *= 1e4


def heavy_tails(t):
    t.x = np.exp(2.5 * t.x)


def wild_label(t):
    """One huge target, or a far point in the wrong class."""
    row = t.rng.integers(len(t.x))
    if t.kind in ("squares", "poisson"):
        t.y[row] = 1e6
    else:
        t.x[row] *= -1e3


def near_duplicate_columns(t):
    """What matters most is the small difference between two columns."""
    t.x[:, 0], t.l2 = t.x[:, 1] + t.by_dtype(1e-3, 1e-7) * t.x[:, 0], 0.0


def faint_signal_in_a_difference(t):
    """The same, but it is worth only about a hundredth of the decrease."""
    t.truth[1], t.truth[0] = t.truth[0], t.truth[0] / 10
    t.label(t.x @ t.truth)
    near_duplicate_columns(t)


def mixed_columns(t):
    """A rotation hides a spectrum of several decades, with as much signal at either end."""
    columns = len(t.scales)
    rotation = np.linalg.qr(t.rng.normal(size=(columns, columns)))[0]
    t.x, t.l2 = t.x * np.logspace(t.by_dtype(-3, -6), 0, columns) @ rotation, 0.0


def one_common_factor(t):
    t.x = t.x / 30 + t.rng.normal(size=(len(t.x), 1))
    t.l2 /= 30**2


def correlated_columns(t):
    t.x = t.x / 4 + t.rng.normal(size=(len(t.x), 1))


def powers_of_one_variable(t):
    u = t.rng.uniform(1, t.by_dtype(3, 1.1), (len(t.x), 1))
    powers = u ** np.arange(1, 5)
    t.x[:, :4] = np.linalg.qr(powers - powers.mean(0))[0] * len(u) ** 0.5
    t.label(t.x @ t.truth)
    t.x[:, :4], t.l2 = powers, 0.0


def redundant_columns(t):
    """A copy, a constant and a column of zeros."""
    t.x[:, 1], t.x[:, 2], t.x[:, 3] = t.x[:, 0], 1, 0
    t.scales[1:3] = 1e3, 1e-3


def rare_features(t):
    """Half of the columns are zero in all but about eight rows."""
    rare = t.x[:, ::2]
    rare[:] = t.rng.random(rare.shape) < 8 / len(t.x)
    t.truth[::2] = 6 * t.rng.normal(size=t.truth[::2].shape).clip(-1, 1)
    t.label(t.x @ t.truth)
    t.l2 = 1e-6


def rare_feature_in_small_units(t):
    t.x[:, 0] = np.arange(len(t.x)) >= len(t.x) - 5
    t.truth[0] *= 8
    t.label(t.x @ t.truth)
    t.l2, t.scales[0] = 1e-6, 1e-6


def sorted_and_unbalanced(t):
    score = t.x @ t.truth
    score[:, 0] -= 7
    t.label(score)
    order = np.argsort(t.y)
    t.x, t.y, t.l2 = t.x[order], t.y[order], 1e-5


def little_noise(t):
    """A fit that is nearly exact, classes that are nearly separable, or large counts."""
    t.label(t.x @ t.truth, noise=1e-3 if t.kind in ("squares", "poisson") else 1e-2)
    t.l2 = 1e-8


def no_signal(t):
    t.y = t.rng.permutation(t.y)


def large_targets(t):
    if t.kind in ("squares", "poisson"):
        t.y = t.y + 1e4
    t.first_column(0, 1e-4)


def tiny_loss(t):
    t.factor = 1e-12


def huge_loss(t):
    t.factor = 1e12


def loss_plus_a_constant(t):
    t.shift = t.by_dtype(1e2, 1e9)


def far_start(t):
    t.start = (3 if t.kind == "poisson" else 100) * t.rng.normal(size=t.start.shape)
    t.start /= len(t.start) ** 0.5


def start_on_a_plateau(t):
    t.start[-1, 0] = -30


def start_that_lacks_one_tiny_column(t):
    t.truth[0] /= 5
    t.label(t.x @ t.truth)
    t.start[1:-1] = t.truth[1:] / (2 if t.kind == "poisson" else 1)
    t.first_column(0, 1e-7)


def several_at_once(t):
    rare_features(t)
    t.scales = 10 ** t.rng.uniform(-5, 5, len(t.scales))
    t.centres[1::2] = 30 * t.scales[1::2]
    t.x[0] *= 100


FAMILIES = {
    "units": (plain, spread_of_units, tiny_column_that_matters, huge_column_of_noise)
    + (all_columns_tiny, tiny_loss, huge_loss, large_targets),
    "offsets": (price, calendar_year, unix_time, all_columns_offset, loss_plus_a_constant),
    "outliers": (missing_value_code, rows_in_the_wrong_unit, heavy_tails, wild_label),
    "collinear": (near_duplicate_columns, faint_signal_in_a_difference, mixed_columns)
    + (one_common_factor, powers_of_one_variable, redundant_columns),
    "rare": (rare_features, rare_feature_in_small_units, sorted_and_unbalanced, several_at_once),
    "starts": (far_start, start_on_a_plateau, start_that_lacks_one_tiny_column)
    + (little_noise, no_signal),
}


def non_negative(t):
    t.bounds = 0.0, np.inf


def narrow_box(t):
    """The first weight is free, and most others end on a bound."""
    width = np.full_like(t.truth, 0.3 / len(t.truth) ** 0.5)
    width[0] = np.inf
    t.bounds = -width, width


def light_l1(t):
    t.l1 = 2e-3


def heavy_l1(t):
    t.l1 = 0.05 / t.truth.shape[1]


def l1_and_non_negative(t):
    t.l1, t.bounds = 5e-3, (0.0, np.inf)


def _one_row_of_nines(t):
    t.x[0] = 99999999


def _three_huge_rows(t):
    t.x[:3] *= 1e6


def _twelve_decades(t):
    t.scales = np.logspace(-6, 6, len(t.scales))


def _cubic_in_the_year(t):
    rng = np.random.default_rng(0)
    year = rng.integers(1990, 2021, len(t.x)) * 1.0
    powers, z = np.stack([year, year**2, year**3], 1), (year - 2005) / 10
    t.centres, t.scales, t.l2 = powers.mean(0), powers.std(0), 0.0
    t.x, t.y = (powers - t.centres) / t.scales, z + z**2 + z**3 + rng.normal(size=len(z))


def _column(centre, scale):
    return lambda t: t.first_column(centre, scale)


# A disguise, then the arguments of its table. float32 may be unable to solve the last three.
HOSTILE = {
    "price, 1,000 columns": (price, "squares", 4000, 1000),
    "price, 1,100 columns": (price, "squares", 4000, 1100),
    "price, 60 classes": (price, "softmax", 4000, 20, 60),
    "a year of Unix times, 1,100 columns": (_column(1.7e9, 1e7), "squares", 4000, 1100),
    "milliseconds, logistic": (_column(1.7e12, 1e10), "logistic", 6000, 1100),
    "calendar year, 1,100 columns": (_column(2020, 2), "squares", 4000, 1100),
    "scales 1e-6 to 1e6, 20 columns": (_twelve_decades, "logistic", 6000, 20),
    "scales 1e-6 to 1e6, 1,100 columns": (_twelve_decades, "logistic", 6000, 1100),
    "one row of 99999999": (_one_row_of_nines, "squares", 20000, 5),
    "three rows times 1e6": (_three_huge_rows, "squares", 4000, 1000),
    "an hour of Unix times": (_column(1.7e9, 1e3), "squares", 20000, 4),
    "cubic in the year": (_cubic_in_the_year, "squares", 6000, 3),
}
