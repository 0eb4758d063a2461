import numpy as np
import pytest
import scipy.linalg
import torch
from cleanfid import fid as cleanfid
from hypothesis import given
from hypothesis import strategies as st

from icfg.evaluation import frechet_distance, kernel_distance


def statistics(features):
    return features.mean(axis=0), np.cov(features, rowvar=False)


@given(st.integers(0, 1000))
def test_gaussians_with_the_same_axes_have_a_closed_form(seed):
    rng = np.random.default_rng(seed)
    (mu_a, mu_b), (a, b), axes = rng.normal(size=(2, 6)), rng.random((2, 6)), np.linalg.qr(rng.normal(size=(6, 6)))[0]
    distance = frechet_distance(mu_a, axes * a**2 @ axes.T, torch.tensor(mu_b), torch.tensor(axes * b**2 @ axes.T))
    assert distance == pytest.approx(((mu_a - mu_b) ** 2 + (a - b) ** 2).sum())


def test_it_equals_clean_fids(monkeypatch):
    sqrtm = scipy.linalg.sqrtm  # clean-fid passes an argument that SciPy 1.18 has dropped
    monkeypatch.setattr(scipy.linalg, "sqrtm", lambda matrix, disp: (sqrtm(matrix), None))
    rng = np.random.default_rng(0)
    both = [value for _ in range(2) for value in statistics(rng.normal(size=(200, 30)) @ rng.normal(size=(30, 30)))]
    assert frechet_distance(*both) == pytest.approx(cleanfid.frechet_distance(*both), rel=1e-8)


def test_100_samples_of_2048_features_give_the_exact_finite_distance():
    a, b = np.random.default_rng(0).normal(size=(2, 100, 2048))
    x, y = ((side - side.mean(axis=0)) / 99**0.5 for side in (a, b))
    exact = ((a.mean(0) - b.mean(0)) ** 2).sum() + (x**2).sum() + (y**2).sum() - 2 * np.linalg.norm(x @ y.T, "nuc")
    assert frechet_distance(*statistics(a), *statistics(b)) == pytest.approx(exact, rel=1e-8)


def test_a_collapsed_model_has_a_distance_and_nan_has_none():
    assert frechet_distance(np.ones(2), np.zeros((2, 2)), np.zeros(2), np.eye(2)) == pytest.approx(4)
    with pytest.raises(ValueError, match="not finite"):
        frechet_distance(np.array([np.nan, 0]), np.eye(2), np.zeros(2), np.eye(2))


def test_kid_equals_clean_fids_when_its_subsets_are_the_whole():
    a, b = np.random.default_rng(0).normal(size=(2, 1100, 16))
    assert kernel_distance(a, b + 0.3) == pytest.approx(cleanfid.kernel_distance(a, b + 0.3, 1, 1100), rel=1e-9)
