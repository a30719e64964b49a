"""`causal_forest`. Most fits use `simulate_survey()`'s covariates, to share compiled programs."""

import pickle
from dataclasses import replace

import equinox as eqx
import jax
import numpy as np
import pandas as pd
import pytest
from reference import simulate_survey

import bayescate as bc
from bayescate import models
from bayescate.runtime import strategy

COVARIATES = ["age", "income", "region", "owner"]
KNOWN = {"propensity": "chance", "expected_outcome": "mean"}


@pytest.fixture(scope="module")
def data():
    """The survey without its jump, and with its true nuisances."""
    frame = simulate_survey()
    propensity, effect = 0.3 + frame["age"] / 200, 1.0 + 2 * frame["owner"]
    mean = frame["age"] / 20 + frame["region"].isin(["north", "west"]) + propensity * effect
    outcome = frame["y"] - 2 * (frame["score"] >= 0)
    return frame.assign(y=outcome, chance=propensity, effect=effect, mean=mean)


def make_options(**changes):
    options = {"outcome": "y", "treatment": "z", "covariates": COVARIATES, "num_trees": 200}
    return options | KNOWN | changes


def fit_forest(data, **changes):
    return bc.causal_forest(data, **make_options(**changes))


def prepare_forest(data, **changes):
    return bc.causal_forest.prepare(data, **make_options(**changes))


@pytest.fixture(scope="module")
def fit(data):
    return fit_forest(data)


def compute_rmse(fit, truth):
    return np.sqrt(np.mean((fit.cate().estimate - truth) ** 2))


def compute_weighted_slopes(weights, residuals):
    outcome, treatment, instrument_values = residuals.to_numpy().T[[0, 1, -1]]
    centred_weights = weights.to_numpy() * (
        instrument_values - (weights.to_numpy() @ instrument_values)[:, None]
    )
    return (centred_weights @ outcome) / (centred_weights @ treatment)


@pytest.mark.slow
def test_the_default_centring_is_aipws_and_the_effects_are_found(data):
    fit = fit_forest(data, propensity=None, expected_outcome=None)
    other = bc.aipw(data, "y", "z", covariates=COVARIATES)
    pd.testing.assert_frame_equal(fit.ate().to_frame(), other.ate().to_frame())
    np.testing.assert_allclose(
        fit.residuals["outcome"], data["y"] - other.nuisances.expected_outcome
    )
    assert compute_rmse(fit, data["effect"]) < 0.25 * data["effect"].std()
    shared = fit_forest(data, propensity=None, expected_outcome=None, nuisances=other.nuisances)
    pd.testing.assert_frame_equal(shared.cate().to_frame(), fit.cate().to_frame())


def test_forests_can_do_the_centring(data):
    models = {"propensity_model": "forest", "outcome_model": "forest"}
    fit = fit_forest(data, propensity=None, expected_outcome=None, **models)
    fitted_mean = data["y"] - fit.residuals["outcome"]
    assert np.std(fitted_mean - data["mean"]) < 0.5 * data["mean"].std()
    assert compute_rmse(fit, data["effect"]) < 0.25 * data["effect"].std()
    assert "out of bag" in fit.summary().facts["Propensity"]


@pytest.mark.parametrize(
    ("change", "is_inherited"),
    [
        ({"mtry": 1}, True),
        ({"alpha": 0.25}, True),
        ({"sample_fraction": 0.3}, True),
        ({"prune_leaves": False}, True),
        ({"min_leaf": 2}, False),
    ],
    ids=str,
)
def test_centring_forests_inherit_the_options_that_grf_passes_on(data, change, is_inherited):
    options = {"expected_outcome": None, "outcome_model": "forest"}
    default, changed = fit_forest(data, **options), fit_forest(data, **options, **change)
    assert default.residuals.equals(changed.residuals) != is_inherited


def test_the_scores_use_the_forests_effects_when_there_is_one_outcome_model(data, fit):
    effect, (outcome, treatment) = fit.cate().estimate, fit.residuals.T.to_numpy()
    residual_weight = treatment / (data["chance"] * (1 - data["chance"]))
    np.testing.assert_allclose(
        fit.scores(), effect + residual_weight * (outcome - effect * treatment)
    )


def test_forest_weights_reproduce_the_effects(data):
    fit = fit_forest(data, weights=1.0 + data["age"] % 3, bias_correction=False)
    fitted, new = fit.forest_weights(), fit.forest_weights(data[:200])
    np.testing.assert_allclose(fitted.sum(axis=1), 1)
    assert not np.diag(fitted).any()
    assert np.diag(new).all()
    for weights, effects in [(fitted, fit.cate()), (new, fit.cate(data[:200]))]:
        np.testing.assert_allclose(
            compute_weighted_slopes(weights, fit.residuals), effects.estimate, 1e-5
        )
    labels = data.index[300:100:-1]
    pd.testing.assert_frame_equal(fit.forest_weights(rows=labels), fitted.loc[labels])


def test_effects_are_equivariant_to_shifts_and_units(data, fit):
    before, residual = fit.cate(), fit.residuals["treatment"]
    moved = fit_forest(data.assign(y=data["y"] + 1e4 + 300 * residual)).cate()
    np.testing.assert_allclose(moved.estimate - 300, before.estimate, atol=1e-6)
    np.testing.assert_allclose(moved.std_error, before.std_error, 1e-5)
    for unit in (1e-9, 1e9):
        scaled = fit_forest(data.assign(y=data["y"] * unit, mean=data["mean"] * unit)).cate()
        np.testing.assert_allclose(scaled.to_frame() / unit, before.to_frame(), 1e-5)


def test_effects_are_invariant_to_transforms_labels_and_column_order(data):
    data = data.assign(group=np.arange(len(data)) // 2)
    data["y"] += (data["z"] - data["chance"]) * (data["age"] / 15 + (data["region"] == "east"))
    recoded = data.assign(
        age=np.exp(data["age"] / 4),
        income=np.log(data["income"]),
        region=data["region"].map({"north": "d", "south": "a", "east": "c", "west": "b"}),
        group=-data["group"],
    )
    fit = fit_forest(data, cluster="group")
    other = fit_forest(recoded, cluster="group", covariates=COVARIATES[::-1])
    pd.testing.assert_frame_equal(other.cate().to_frame(), fit.cate().to_frame())
    pd.testing.assert_frame_equal(other.cate(recoded).to_frame(), fit.cate(data).to_frame())


def test_subsampling_does_not_split_clusters(data):
    """Each row is repeated three times, which must add no information."""
    copies = data.iloc[np.arange(600) // 3].reset_index()
    fit, naive = fit_forest(copies, cluster="person"), fit_forest(copies, cluster=np.arange(600))
    same = np.equal.outer(*[copies["person"].to_numpy()] * 2)
    assert not fit.forest_weights().to_numpy()[same].any()
    assert naive.forest_weights().to_numpy()[same].any()
    # Three copies make a naive standard error too small by a factor of about sqrt(3).
    assert fit.ate().std_error > 1.5 * naive.ate().std_error


def test_weights_choose_the_population(data):
    """Every other row has the opposite effect, and next to no weight."""
    odd = np.arange(len(data)) % 2 == 1
    flipped = data.assign(y=np.where(odd, 2 * data["mean"] - data["y"], data["y"]))
    assert compute_rmse(fit_forest(flipped, weights=np.where(odd, 1e-3, 1)), data["effect"]) < 0.5
    assert compute_rmse(fit_forest(flipped), data["effect"]) > 1.5


def test_rows_without_weight_are_as_if_deleted(data):
    kept = np.arange(len(data)) >= 40
    masked, deleted = fit_forest(data, weights=1.0 * kept), fit_forest(data[kept])
    pd.testing.assert_frame_equal(masked.cate().to_frame(), deleted.cate().to_frame())


@pytest.mark.parametrize("column", ["income", "region"])
def test_missingness_and_subsets_of_levels_can_moderate(data, column):
    is_moderated = (
        data["income"].isna() if column == "income" else data["region"].isin(["east", "west"])
    )
    noise = np.random.default_rng(1).normal(0, 0.3, len(data))
    outcome = data["mean"] + (data["z"] - data["chance"]) * 3 * is_moderated + noise
    fit = fit_forest(data.assign(y=outcome), min_leaf=2)
    means = fit.cate(data).estimate.groupby(is_moderated).mean()
    np.testing.assert_allclose(means, [0, 3], atol=0.4)
    assert fit.importance().idxmax() == column


def test_importance_is_by_the_users_columns(fit):
    importance = fit.importance()
    assert importance.index.tolist() == COVARIATES
    assert importance.idxmax() == "owner"
    assert importance.sum() == pytest.approx(1)


def test_groups_from_a_continuous_treatment_are_refused(data):
    noise, other = np.random.default_rng(1).normal(size=(2, len(data)))
    fit = fit_forest(data, treatment=data["age"] / 10 + noise, propensity=data["age"] / 10)
    for variable in (data["age"] / 10 + noise, noise + other):
        with pytest.raises(bc.InputError, match="depends on the treatment"):
            fit.gate(variable, bins=3)
    assert np.isfinite(fit.gate(data["age"] ** 2, bins=3).upper).all()


def test_a_continuous_treatment_has_local_slopes(data):
    noise = np.random.default_rng(2).normal(size=(2, len(data)))
    standard_deviation = 2.0 - data["owner"]
    continuous_treatment = data["age"] / 10 + standard_deviation * noise[0]
    frame = data.assign(
        dose=continuous_treatment,
        y=data["age"] / 5 + data["effect"] * continuous_treatment + noise[1],
    )
    means = {
        "propensity": data["age"] / 10,
        "expected_outcome": (2 + data["effect"]) * data["age"] / 10,
    }
    fit = fit_forest(frame, treatment="dose", **means)
    assert compute_rmse(fit, data["effect"]) < 0.25
    np.testing.assert_allclose(fit.gate("owner").estimate, [1, 3], atol=0.2)
    for target, weight in {"all": None, "overlap": standard_deviation**2}.items():
        average = fit.ate(target)
        truth = np.average(data["effect"], weights=weight)
        assert abs(average.estimate - truth) < 3 * average.std_error < 0.3
    # The scores' noise is that of the outcome over the treatment's local standard deviation.
    noise_by_group = fit.scores().groupby(data["owner"]).std()
    np.testing.assert_allclose(noise_by_group, [0.5, 1], rtol=0.25)
    with pytest.raises(bc.InputError, match="needs two arms"):
        fit.ate("treated")


@pytest.fixture(scope="module")
def instrument_data(data):
    """z only encourages the treatment, which shares a hidden cause with the outcome."""
    hidden = np.random.default_rng(3).normal(size=len(data))
    complied = 1 * (2 * data["z"] + hidden > 1)
    return data.assign(took=complied, y=data["effect"] * complied + 1.5 * hidden)


def test_an_instrument_removes_hidden_confounding(instrument_data):
    share = 0.16 + 0.68 * instrument_data["chance"]
    roles = {
        "treatment": "took",
        "propensity": share,
        "expected_outcome": share * instrument_data["effect"],
    }
    fit = fit_forest(instrument_data, **roles, instrument="z", expected_instrument="chance")
    truth = instrument_data["effect"].mean()
    assert fit_forest(instrument_data, **roles).ate().lower > truth + 1
    for average in (fit.ate(), fit.ate("overlap")):
        assert abs(average.estimate - truth) < 3 * average.std_error < 1
    assert abs(fit.cate().estimate.mean() - truth) < 0.5
    # Under a correct first stage the scores are about as noisy as those of two-stage least squares.
    assert fit.ate().std_error == pytest.approx(fit.ate("overlap").std_error, rel=0.2)
    slopes = compute_weighted_slopes(fit.forest_weights(), fit.residuals)
    np.testing.assert_allclose(slopes, fit.grown.forest.predict_out_of_bag().estimate, atol=1e-4)


def test_an_instruments_labels_do_not_matter(instrument_data):
    roles = {"treatment": "took", "propensity": 0.5, "expected_outcome": 1.0}
    coded = fit_forest(instrument_data, **roles, instrument="z", expected_instrument=0.5)
    opposite = fit_forest(
        instrument_data, **roles, instrument=1 - instrument_data["z"], expected_instrument=0.5
    )
    assert opposite.ate().estimate == pytest.approx(coded.ate().estimate, abs=0.02)
    roles |= {"propensity": None, "propensity_model": "forest"}
    text_labels = fit_forest(
        instrument_data, **roles, instrument=instrument_data["z"].map({0: "no", 1: "yes"})
    )
    assert (
        text_labels.ate().estimate
        == fit_forest(instrument_data, **roles, instrument="z").ate().estimate
    )


def test_unreliable_fits_warn(data, instrument_data):
    with pytest.warns(bc.BayescateWarning, match="could not split"):
        fit_forest(data, min_leaf=100)
    with pytest.warns(bc.BayescateWarning, match="have no width"):
        fit_forest(data.assign(y=data["mean"] + 2 * (data["z"] - data["chance"])))
    random_instrument = np.arange(len(data)) % 2
    with pytest.warns(bc.BayescateWarning) as caught:
        fit_forest(
            instrument_data, treatment="took", instrument=random_instrument, expected_instrument=0.5
        )
    assert any("instrument is weak" in str(warning.message) for warning in caught)


def test_a_treatment_that_the_covariates_determine_is_rejected(data, instrument_data):
    continuous_treatment = data["age"] + 9 * data["owner"]
    noise = np.random.default_rng(1).normal(size=len(data))
    with pytest.raises(bc.InputError, match="covariates determine the treatment"):
        fit_forest(
            data, treatment=continuous_treatment, propensity=continuous_treatment + 1e-3 * noise
        )
    with (
        pytest.warns(bc.BayescateWarning, match="constant within 103 groups"),
        pytest.warns(bc.BayescateWarning, match="covariates explain 99"),
    ):
        fit_forest(data, treatment=continuous_treatment, propensity=continuous_treatment + noise)
    with pytest.raises(bc.InputError, match="does not vary near 600 rows"):
        fit_forest(data, propensity=1.0 * data["z"])
    with pytest.raises(bc.InputError, match="Check expected_instrument"):
        fit_forest(instrument_data, treatment="took", instrument="z", expected_instrument=0.0)


def test_new_rows_match_by_name_and_survive_pickling(data, fit):
    expected = fit.cate(data).to_frame()
    loaded = pickle.loads(pickle.dumps(fit))
    pd.testing.assert_frame_equal(loaded.cate(data[COVARIATES[::-1]]).to_frame(), expected)
    pd.testing.assert_frame_equal(fit.cate(data[7:8]).to_frame(), expected[7:8])
    several_chunks = fit.cate(pd.concat([data] * 2)).to_frame()
    pd.testing.assert_frame_equal(several_chunks, pd.concat([expected] * 2))
    assert repr(loaded) == repr(fit)


def test_the_thread_count_does_not_change_the_result(data, monkeypatch):
    results = []
    for threads in (1, 3):
        monkeypatch.setattr(strategy, "get_thread_count", lambda threads=threads: threads)
        results.append(fit_forest(data, num_trees=700).cate().to_frame())
    pd.testing.assert_frame_equal(*results, check_exact=True)


@pytest.mark.parametrize(
    "change",
    [
        {"num_trees": 301},
        {"min_leaf": 2},
        {"seed": 2**64 - 1},
        {"mtry": 1},
        {"alpha": 0.25},
        {"sample_fraction": 0.3},
        {"sample_fraction": 0.3, "honesty_fraction": 0.7},
        {"sample_fraction": 0.25, "honesty": False},
        {"max_bins": 50},
    ],
    ids=str,
)
def test_each_option_has_an_effect_and_compiles_nothing(data, fit, compilations, change):
    *others, _ = change.items()
    base = fit_forest(data, **dict(others)) if others else fit
    assert not np.allclose(fit_forest(data, **change).cate().estimate, base.cate().estimate)
    assert not compilations


def test_without_pruning_some_trees_are_skipped(data):
    pruned, unpruned = (
        fit_forest(data, min_leaf=1, prune_leaves=flag).grown for flag in (True, False)
    )
    skipped_counts = (
        pruned.forest.predict_out_of_bag().num_trees
        - unpruned.forest.predict_out_of_bag().num_trees
    )
    assert skipped_counts.min() >= 0
    assert skipped_counts.mean() > 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_trees": 10}, "num_trees"),
        ({"min_leaf": 0}, "min_leaf"),
        ({"sample_fraction": 0.8}, "at most 0.5"),
        ({"mtry": 5}, "mtry"),
        ({"alpha": 0.5}, "alpha"),
        ({"honesty": "yes"}, "honesty"),
        ({"bias_correction": "yes"}, "bias_correction"),
        ({"honesty_fraction": 1}, "honesty_fraction"),
        ({"max_bins": 1000}, "max_bins"),
        ({"outcome_model": "lasso"}, "nothing for outcome_model"),
        ({"expected_outcome": np.nan}, "expected_outcome"),
        ({"propensity": "age"}, "probability"),
        ({"expected_instrument": 0.5}, "needs instrument"),
        ({"instrument": "owner"}, "same as the instrument"),
        ({"instrument": np.ones(600)}, "every row"),
        ({"treatment": "score", "clip": 0.1}, "only for two arms"),
        ({"precision": "age"}, "weights="),
    ],
)
def test_invalid_options_are_rejected_before_compiling(data, compilations, change, message):
    with pytest.raises(bc.InputError, match=message):
        fit_forest(data, **change)
    assert not compilations


def assert_same_answers(actual, expected, new_rows):
    for query in (
        lambda fit: fit.ate().to_frame(),
        lambda fit: fit.cate().to_frame(),
        lambda fit: fit.cate(new_rows).to_frame(),
        lambda fit: fit.importance().to_frame(),
        lambda fit: fit.residuals,
    ):
        pd.testing.assert_frame_equal(query(actual), query(expected), rtol=1e-6)
    assert actual.summary().facts == expected.summary().facts


def run_stack(problems):
    compiled = jax.jit(jax.vmap(models.run), compiler_options=strategy.get_compiler_options())
    with jax.enable_x64():
        return models.unstack(compiled(models.stack(problems)))


def test_preparing_compiles_nothing_and_gives_the_same_fit(data, fit, compilations):
    prepared = prepare_forest(data)
    prepare_forest(data, propensity=None, expected_outcome=None, max_bins=32)
    assert not compilations
    assert_same_answers(prepared.fit(), fit, data[:20])


@pytest.mark.slow
@pytest.mark.extended
def test_a_padded_stack_agrees_with_single_fits(data, switch_backend):
    """The samples differ in their numbers of rows, their seeds and their outcomes' units."""
    switch_backend("gpu")
    options = {"propensity": None, "expected_outcome": None, "num_trees": 100}
    options |= {"propensity_model": "linear", "outcome_model": "linear"}
    samples = [data, data[:400].assign(y=1e6 * data["y"])]
    batch = [prepare_forest(sample, seed=seed, **options) for seed, sample in enumerate(samples)]
    problems = [prepared.problem for prepared in batch]
    assert problems[0].columns.shape != problems[1].columns.shape
    outputs = run_stack(type(problems[0]).pad_to_common_shape(problems))
    for prepared, output in zip(batch, outputs, strict=True):
        assert_same_answers(prepared.finish(output), prepared.fit(), data[:20])


@pytest.mark.slow
@pytest.mark.extended
def test_a_stack_grows_the_auxiliary_forests_and_is_validated_when_finished(instrument_data):
    instrument = instrument_data["z"] + np.random.default_rng(4).normal(
        0, 0.2, len(instrument_data)
    )
    roles = {"treatment": "took", "instrument": instrument, "propensity": 0.5, "num_trees": 60}
    valid, invalid = (
        prepare_forest(instrument_data, **roles, expected_instrument=mean)
        for mean in ("chance", instrument + 1e-6 * instrument_data["age"])
    )
    outputs = run_stack([valid.problem, invalid.problem])
    assert_same_answers(valid.finish(outputs[0]), valid.fit(), instrument_data[:20])
    with pytest.raises(bc.InputError, match="covariates determine the instrument"):
        invalid.finish(outputs[1])


def test_tracing_an_untraceable_problem_names_the_cause(data):
    with pytest.raises(bc.InputError, match="enable_x64"):
        jax.jit(models.run)(prepare_forest(data).problem)
    prepared = prepare_forest(data, propensity=None, propensity_model="forest")
    assert not prepared.problem.is_batchable
    with jax.enable_x64(), pytest.raises(bc.InputError, match="runs on the host"):
        jax.jit(models.run)(prepared.problem)
    assert_same_answers(prepared.finish(models.run(prepared.problem)), prepared.fit(), data[:20])


def test_a_fit_predicts_with_the_feature_widths_that_its_trees_were_grown_on(data):
    """Padding to a sample with every level and with missing values widens the features."""
    narrow = data[data["region"] != "east"].dropna(subset="income")
    narrow = narrow.assign(region=narrow["region"].astype(str))
    prepared = prepare_forest(narrow, bias_correction=False)
    wide = prepare_forest(data, bias_correction=False).problem
    wide = eqx.tree_at(
        lambda problem: problem.plan.features, wide, replace(wide.plan.features, category_width=32)
    )
    padded, _ = type(wide).pad_to_common_shape([prepared.problem, wide])
    assert padded.plan.features.category_width > prepared.problem.plan.features.category_width
    fit = prepared.finish(padded.run_single(progress=False))
    slopes = compute_weighted_slopes(fit.forest_weights(narrow[:50]), fit.residuals)
    forest = fit.grown.forest
    expected = forest.predict(forest.data.features.select_rows(slice(50)))
    np.testing.assert_allclose(fit.cate(narrow[:50]).estimate, expected)
    np.testing.assert_allclose(slopes, expected, 1e-5)


def test_invalid_requests_for_weights_are_rejected(data, fit):
    with pytest.raises(bc.InputError, match="labels of fitted rows, not 1"):
        fit.forest_weights(rows=[0, 1])
    with pytest.raises(bc.InputError, match="not both"):
        fit.forest_weights(data, rows=[0])
    with pytest.raises(bc.InputError, match="at most 333,333 at a time"):
        fit.forest_weights(data.iloc[np.arange(340_000) % 600])
