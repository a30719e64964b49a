import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from reference import QUICK_OPTIONS, assert_same_effect, iterate_stored_leaves

import bayescate as bc

pytestmark = pytest.mark.allow_unconverged


def draw_design(seed):
    rng = np.random.default_rng(seed)
    x = rng.uniform(-1, 1, 380) if seed % 2 else rng.integers(-70, 71, 380) / 70
    data = pd.DataFrame({"x": x, "w": rng.normal(size=380), "g": rng.choice(list("abcde"), 380)})
    data.loc[::9, "w"] = np.nan
    data["y"] = (
        3 * data["w"].fillna(1)
        + (data["g"] < "c")
        + x * rng.normal()
        + (x > 0)
        + rng.normal(0, 0.3, 380)
    )
    prior = bc.ForestPrior(min_leaf=int(rng.choice([1, 5, 12])), max_depth=[50, 50, 3][seed % 3])
    settings = {
        "bandwidth": rng.uniform(0.15, 0.5),
        "min_side": int(rng.integers(1, 8)),
        "strip_share": rng.choice([0.6, 0.9, 1.0]),
        "ties": rng.choice(["treated", "untreated"]),
    }
    return data, prior, settings


@pytest.mark.filterwarnings("ignore::bayescate.BayescateWarning")
@pytest.mark.parametrize("seed", range(12))
@pytest.mark.slow
def test_every_stored_leaf_is_valid_or_reported(seed):
    data, prior, settings = draw_design(seed)
    fit = bc.bart_rdd(
        data,
        "y",
        "x",
        covariates=["w", "g"],
        preset="paper",
        prognostic=prior,
        effect=prior,
        seed=seed,
        **settings,
        **{**QUICK_OPTIONS, "draws": 4},
    )
    x, h = data["x"].to_numpy(), settings["bandwidth"]
    strip = np.abs(x) <= h
    treated = x >= 0 if settings["ties"] == "treated" else x > 0
    edges = np.concatenate([[np.nan], fit.design.edges])
    violations = 0
    for forest in fit.forests.values():
        for _, rows, _, path in iterate_stored_leaves(forest, fit.inputs.features):
            low = max(
                (edges[cut] for feature, cut, side in path if feature == 0 and side),
                default=-np.inf,
            )
            high = min(
                (edges[cut] for feature, cut, side in path if feature == 0 and not side),
                default=np.inf,
            )
            assert rows.sum() >= prior.min_leaf
            if high < -h or low >= h:
                assert not (rows & strip).any()
                continue
            assert low < -h < h <= high
            assert (
                min((rows & strip & treated).sum(), (rows & strip & ~treated).sum())
                >= settings["min_side"]
            )
            violations += (rows & strip).sum() / rows.sum() < settings["strip_share"]
    assert fit.invalid_leaves == violations
    assert f"{violations:,} of" in fit.summary().facts["Constraint"]
    if prior.max_depth == 50:
        assert violations == 0


@pytest.mark.slow
def test_rows_that_cannot_be_trimmed_are_reported_and_the_rest_still_are():
    rng = np.random.default_rng(0)
    x = np.concatenate([[-0.9] * 4, np.linspace(-0.1, 0.1, 24), rng.uniform(0.2, 1, 200)])
    y = 10.0 * (x > 0.15) + rng.normal(0, 0.1, len(x))
    with pytest.warns(bc.BayescateWarning, match="leaves touch the strip"):
        fit = bc.bart_rdd(
            pd.DataFrame({"x": x, "y": y}), "y", "x", preset="paper", bandwidth=0.1, **QUICK_OPTIONS
        )
    assert fit.invalid_leaves == 2 * 10 * 40
    assert abs(fit.ate().estimate) < 0.5


@pytest.mark.parametrize("dtype", ["float64", "float32", "Float32"])
def test_the_strip_has_its_edges_exactly_at_the_bandwidth(estimators, frame, dtype):
    score = np.resize([0.1999999, 0.2, 0.2999999, 0.3, 0.4, 0.4000001, 0, 1], len(frame))
    data = frame.assign(score=pd.array(score, dtype))
    inside = np.isin(score, [0.2, 0.2999999, 0.3, 0.4])
    for ties, treated in {"treated": score >= 0.3, "untreated": score > 0.3}.items():
        with pytest.warns(bc.BayescateWarning) as caught:
            fit = estimators["paper"](data, cutoff=0.3, bandwidth=0.1, ties=ties, warmup=1, draws=4)
        assert "distinct values" in str(caught[0].message)
        assert f"75 rows lie exactly on the cutoff and count as {ties}" in str(caught[1].message)
        assert fit.cate().estimate.index.equals(frame.index[inside])
        np.testing.assert_array_equal(fit.treated, treated)


def test_the_running_variables_units_and_direction_do_not_matter(estimators, fits, frame):
    flipped = frame.assign(days=1e9 - 1e3 * frame["score"], side=frame["score"] >= 0)
    fit = estimators["paper"](
        flipped, running="days", cutoff=1e9, bandwidth=300, side="below", treatment="side"
    )
    assert_same_effect(fit.cate(), fits["paper"].cate())
    assert fit.summary().facts["Treated"] == "days <= 1000000000"


def test_effects_are_at_the_cutoff_regardless_of_the_rows_own_score(fits, frame):
    fit = fits["paper"]
    jump = fit.predict(frame.assign(score=0.0)).draws - fit.predict(frame.assign(score=-1e-9)).draws
    np.testing.assert_allclose(fit.cate(frame.drop(columns="score")).draws, jump, atol=1e-4)
    assert fit.ate().lower < 2 < fit.ate().upper


@pytest.mark.slow
def test_heterogeneity_at_the_cutoff_is_found():
    sample = bc.simulate.nonlinear_rd(6000)
    fit = bc.bart_rdd(sample.data, **sample.roles, preset="paper", bandwidth=0.04, **QUICK_OPTIONS)
    cate = fit.cate().estimate
    assert np.corrcoef(cate, sample.cate[cate.index])[0, 1] > 0.5
    assert fit.ate().lower < sample.cate.mean() < fit.ate().upper


@pytest.mark.slow
def test_elicitation_weighs_a_trend_against_noise(frame):
    def elicit_for_slope(slope):
        return bc.elicit_bandwidth(
            frame,
            "score",
            mean=lambda distance, treated, covariates: slope * distance + 2 * treated,
            grid=[0.1, 0.8],
            replications=8,
            progress=False,
        )

    steep, flat = elicit_for_slope(3), elicit_for_slope(0)
    assert (steep.bandwidth, flat.bandwidth) == (0.1, 0.8)
    # The strip's two halves have mean distances of -h / 2 and h / 2.
    assert steep.table.loc[0.8, "bias"] == pytest.approx(3 * 0.8, rel=0.1)
    assert flat.table["rows"].tolist() == [(frame["score"].abs() <= h).sum() for h in (0.1, 0.8)]


@pytest.mark.slow
def test_the_preset_elicits_its_bandwidth_without_the_outcome(estimators, frame):
    elicited = bc.elicit_bandwidth(frame, "score", progress=False)
    assert elicited.table.index.min() < frame["score"].std() / 2
    fit = estimators["paper"](frame, bandwidth=None, covariates=[])
    assert fit.bandwidth == elicited.bandwidth


@pytest.mark.slow
def test_sensitivity_refits_one_setting_at_a_time(estimators, fits, frame):
    covariates = ["age", "income", "region", "owner"]
    options = {"covariates": covariates, "preset": "paper", "bandwidth": 0.3, **QUICK_OPTIONS}
    result = bc.rdd_sensitivity(frame, "y", "score", bandwidths=[0.15], min_sides=[9], **options)
    assert len(result.table) == 2 + 2 + 3
    other = estimators["paper"](frame, min_side=9)
    estimates = result.table["estimate"]
    assert estimates["min_side"].tolist() == [fits["paper"].ate().estimate, other.ate().estimate]
    assert result.table.loc[("bandwidth", 0.15), "rows"] == (frame["score"].abs() <= 0.15).sum()
    np.testing.assert_allclose(result.plot().collections[1].get_offsets()[:, 0], estimates)
    assert len(result.plot(setting="strip_share").get_yticks()) == 3
    plt.close("all")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"bandwidth": 0.001}, r"each side needs min_side=5"),
        ({"min_side": 500}, r"\d+ treated and \d+ untreated"),
        ({"cutoff": 3}, "leaves 0 distinct values on the treated side"),
        ({"bandwidth": -1}, "bandwidth must be"),
        ({"preset": "papre"}, "Did you mean 'paper'"),
        ({"sampler": "mcmc"}, "use 'gfr'"),
        ({"random_effects": "region"}, "published model has no"),
        ({"preset": None, "bandwidth": 0.001}, "each side needs min_side=5"),
        ({"preset": None, "bandwidth": None, "min_side": 500}, "each side needs min_side=500"),
        ({"preset": None, "bandwidth": None, "treatment": "z"}, "disagrees with the rule"),
        ({"side": "abve"}, "Did you mean 'above'"),
        ({"treatment": "z"}, r"disagrees with the rule score >= 0 in \d+ of 600"),
        ({"treated": 1}, "Use side="),
        ({"covariates": ["age", "score"]}, "same as the running"),
        ({"running": "income"}, "same as the running"),
        ({"running": "income", "covariates": []}, r"running variable 'income' is missing in \d+"),
    ],
)
def test_invalid_designs_are_rejected(estimators, frame, changes, message, compilations):
    with pytest.raises(bc.InputError, match=message):
        estimators["paper"](frame, **changes)
    assert not compilations
