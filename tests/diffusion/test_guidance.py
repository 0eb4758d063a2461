import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from icfg.diffusion import Guidance
from icfg.diffusion.guidance import guide
from icfg.diffusion.policy import advice_against
from icfg.runtime.errors import UserError
from icfg.runtime.sections import stored_form, updated

strengths = st.floats(0, 8)
middles = st.floats(0.1, 0.95) | st.floats(1.05, 2)
further_scales = st.lists(st.sampled_from([0.25, 0.5, 0.75, 1.25, 1.5, 2.0]), min_size=1, max_size=5, unique=True)


def apply(guidance, epsilon):
    return sum(weight * epsilon(scale) for scale, weight in guidance.stencil().items())


def test_cfg_and_inner_guidance_have_their_textbook_stencils():
    assert Guidance(w=2).stencil() == {0: -2, 1: 3}
    assert Guidance(w=0).stencil() == {1: 1}
    assert Guidance(w=0, beta=1.4).stencil() == {1.4: 1}
    assert Guidance(w=3, v=1, beta=0).stencil() == pytest.approx({0: 1})


@given(strengths, strengths, middles)
def test_the_stencil_is_algorithm_3_as_printed(w, v, m):
    def e(beta):
        return 0.3 + beta**3 - 2**beta

    printed = e(1) + w * (e(1) - e(0)) + v / (m * (1 - m)) * ((1 - m) * e(0) + m * e(1) - e(m))
    assert apply(Guidance(w=w, v=v, m=m), e) == pytest.approx(printed, abs=1e-9)
    assert apply(Guidance(w=w, v=v, m=m), lambda _: 1) == pytest.approx(1)
    assert Guidance(w=w, m=m, strict=True).stencil() == Guidance(w=w, v=w**2, m=m).stencil()


@given(strengths, strengths, middles)
def test_on_a_parabola_the_second_order_term_is_v_times_its_leading_coefficient(w, v, m):
    def e(beta):
        return 1 - 2 * beta + 5 * beta**2

    assert apply(Guidance(w=w, v=v, m=m), e) - apply(Guidance(w=w), e) == pytest.approx(5 * v, abs=1e-8)


@given(st.floats(0, 3), further_scales, st.integers(0, 1000))
def test_newtons_strengths_are_exact_on_polynomials_up_to_their_order(w, scales, seed):
    guidance, order = Guidance(w=w, m=scales[0], higher_m=tuple(scales[1:]), newton=True), len(scales) + 1
    e = np.polynomial.Polynomial(np.random.default_rng(seed).standard_normal(order + 1))
    assert apply(guidance, e) == pytest.approx(e(1 + w), abs=1e-7)
    assert len(guidance.stencil()) <= order + 1


def test_newtons_strengths_are_not_exact_one_degree_further():
    assert apply(Guidance(w=1, m=0.5, newton=True), lambda beta: beta**3) == pytest.approx(5)  # not 8


@given(st.floats(0.1, 8), middles)
def test_algorithm_2_misses_a_parabola_by_w_times_its_leading_coefficient(w, m):
    e = np.polynomial.Polynomial([1, -2, 5])
    assert e(1 + w) - apply(Guidance(w=w, m=m, strict=True), e) == pytest.approx(5 * w)


@given(st.floats(0, 3), further_scales)
def test_order_k_is_its_strength_times_the_leading_coefficient_of_the_fit_through_k_plus_1_scales(w, scales):
    points = np.array([0, 1, *scales])
    leading = [np.polyfit(points[: k + 1], np.exp(points[: k + 1]), k)[0] for k in range(1, len(points))]
    free, where = np.arange(2.0, len(points)), {"w": w, "m": scales[0], "higher_m": tuple(scales[1:])}
    guidance = Guidance(**where, v=free[0], higher_v=tuple(free[1:]))
    assert apply(guidance, np.exp) == pytest.approx(np.e + np.dot([w, *free], leading))
    powers = w ** np.arange(1, len(points))
    assert apply(Guidance(**where, strict=True), np.exp) == pytest.approx(np.e + np.dot(powers, leading))


def test_higher_orders_follow_the_inner_scale_and_the_second_order_interval():
    guidance = Guidance(m=0.5, higher_m=(1.5,), newton=True, beta=2, second_order_interval=(0.5, 1))
    assert list(guidance.stencil(0.5)) == [0, 1, 2, 3]
    assert guidance.stencil(0.4) == {0: -1, 2: 2}


def test_guidance_survives_json():
    guidance = Guidance(higher_m=(0.5,), higher_v=(0.1,), space="nouns", words=("café", "stop sign"))
    assert updated(Guidance(), json.loads(json.dumps(stored_form(guidance)))) == guidance


def test_table_5s_interval_costs_130_percent_of_cfg():
    guidance = Guidance(w=2, v=0.25, second_order_interval=(0.2, 0.8))
    assert [len(guidance.stencil(step / 50)) for step in range(50)] == [2] * 10 + [3] * 30 + [2] * 10


def test_outside_the_interval_the_prediction_is_the_plain_conditional():
    guidance = Guidance(w=2, v=1, beta=1.2, interval=(0.5, 1))
    assert guidance.stencil(0.49) == {1: 1}
    assert guidance.stencil(0.5) == guidance.stencil()


def test_guide_makes_one_pass():
    calls = []

    def predict(z, t, scales):
        calls.append(len(z))
        return z * torch.tensor(scales).repeat_interleave(2)[:, None] + t[:, None]

    z, t = torch.tensor([[1.0], [2.0]]), torch.tensor([10.0, 20.0])
    assert guide(predict, Guidance(w=2).stencil(), z, t).tolist() == [[13.0], [26.0]]
    assert calls == [4]


@pytest.mark.parametrize(
    "bad",
    [
        *({"m": 1}, {"m": 0}, {"w": float("nan")}, {"w": 1e200}, {"interval": (0.8, 0.2)}, {"beta": -1}),
        *({"strict": True, "v": 1}, {"newton": True, "higher_v": (1,)}, {"strict": True, "newton": True}),
        *({"higher_m": scales, "newton": True} for scales in [(0,), (1,), (1.1,), (-1,), (2, 2), tuple(range(2, 9))]),
        *({"higher_m": (2,)}, {"higher_v": (1,)}, {"higher_v": (float("inf"),), "higher_m": (2,)}),
        *({"space": "verbs"}, {"words": ("bus",)}),
        *({"words": words, "space": "nouns"} for words in ["bus", (" ",), (3,)]),
    ],
)
def test_senseless_guidance_is_refused(bad):
    with pytest.raises(UserError, match=f"guidance.{next(iter(bad))}"):
        Guidance(**bad)


@pytest.mark.parametrize(
    ("policy", "guidance", "remedy"),
    [
        ("icfg", Guidance(v=0.25), "guidance.v below 0"),
        ("icfg", Guidance(strict=True), "guidance.v below 0"),
        ("icfg", Guidance(beta=1.1), "guidance.beta below 1"),
        ("icfg", Guidance(away_from=0.8), "guidance.beta below guidance.away_from"),
        ("proportional", Guidance(v=-0.25), "guidance.v above 0"),
        ("icfg", Guidance(v=-0.25, beta=0.9, away_from=1.1), None),
        ("proportional", Guidance(v=0.25, beta=1.1, away_from=0.9), None),
        ("cfg", Guidance(v=0.25), None),
        ("unregistered", Guidance(v=0.25), None),
    ],
)
def test_only_the_harmful_direction_gets_advice(policy, guidance, remedy):
    advice = advice_against(guidance, policy)
    assert advice is None if remedy is None else remedy in advice
