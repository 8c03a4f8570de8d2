"""The linear probe that a head starts as."""

import numpy as np
from sklearn import datasets, linear_model, pipeline, preprocessing

from vit_jax.ops import probe


def test_it_is_as_accurate_as_scikit_learn_s_logistic_regression():
    x, y = datasets.load_digits(return_X_y=True)
    fitted = probe.fit_probe(x[:300], np.eye(10)[y[:300]], probe.softmax_loss, np.zeros((300, 10)))
    theirs = pipeline.make_pipeline(
        preprocessing.StandardScaler(), linear_model.LogisticRegression()
    )
    ours = np.mean((x[300:] @ fitted.kernel + fitted.bias).argmax(axis=1) == y[300:])
    assert ours >= theirs.fit(x[:300], y[:300]).score(x[300:], y[300:]) - 0.01


def test_it_builds_on_a_good_start_and_drops_a_bad_one():
    rng = np.random.default_rng(0)
    x, kernel = rng.normal(size=(30, 100)), rng.normal(size=(100, 1))
    good = probe.fit_probe(x, x @ kernel, probe.squared_loss, x @ kernel)
    assert good.adds_to_start
    assert abs(good.kernel).max() < 1e-3
    assert not probe.fit_probe(x, x @ kernel, probe.squared_loss, -x @ kernel).adds_to_start
