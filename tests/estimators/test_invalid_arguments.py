"""Misspelt keywords and arguments of the wrong type are rejected by name."""

import inspect

import every_estimator as every
import numpy as np
import pytest
from every_estimator import fit_aipw
from reference import simulate_survey

import bayescate as bc


@pytest.mark.parametrize(
    ("call", "suggestion"),
    [
        (lambda fit: fit.ate(levl=0.9), "level"),
        (lambda fit: fit.subgroup_tree(maxdepth=1), "max_depth"),
        (lambda fit: fit.gate("owner").plot(axs=None), "ax"),
        (lambda fit: bc.policy_tree(fit).value(levels=0.9), "level"),
        (lambda fit: bc.compare(fit, data=simulate_survey(300), fold=2), "folds"),
        (lambda fit: bc.plots.overlap(fit, arms=1), "arm"),
        (lambda fit: bc.aipw(None, "y", "z", covariate=["age"]), "covariates"),
        (lambda fit: bc.simulate.lee_rd(nois=1), "noise"),
        (lambda fit: bc.simulate.nie_wager(noize=1), "noise"),
        (lambda fit: bc.simulate.study([], [], replication=1), "replications"),
    ],
)
def test_a_misspelt_keyword_gets_the_nearest_name(frame, call, suggestion):
    with pytest.raises(TypeError, match=f"unexpected keyword .* Did you mean '{suggestion}'"):
        call(fit_aipw(frame))


@pytest.mark.parametrize(
    ("call", "keyword"),
    [
        (lambda fit: bc.policy_tree(fit, dept=1), "dept"),
        (lambda fit: bc.rdd_sensitivity(None, 0, 1, minsides=[1]), "minsides"),
    ],
)
def test_a_misspelt_keyword_is_rejected_after_forwarding(frame, call, keyword):
    with pytest.raises(TypeError, match=f"unexpected keyword argument '{keyword}'"):
        call(fit_aipw(frame))


@pytest.mark.parametrize(
    ("name", "option"),
    [
        ("bart", "covariates"),
        ("bcf", "moderators"),
        ("dr_learner", "moderators"),
        ("aipw", "categorical"),
        ("spline_rdd", "categorical"),
    ],
)
def test_an_iterator_of_column_names_counts_as_their_list(name, option, frame):
    result = every.compute_arrays(name, frame, **{option: iter(["age"])})
    every.assert_all_close(result, every.compute_arrays(name, frame, **{option: ["age"]}), 0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda f: every.fit_estimator("bcf", f, continuous="no"),
            "continuous must be True or False",
        ),
        (
            lambda f: every.fit_estimator("bart", f, variance_forest=f["age"]),
            "or False, not a Series",
        ),
        (lambda f: bc.elicit_bandwidth(f, "score", grid=0.3), "Pass a list of numbers"),
        (lambda f: bc.elicit_bandwidth(f, "score", mean=0.3), "mean must be a function"),
        (lambda f: bc.elicit_bandwidth(None, "score"), "must be a data frame"),
    ],
)
def test_an_argument_of_the_wrong_kind_is_named(call, message, frame):
    with pytest.raises(bc.InputError, match=message):
        call(frame)


def test_an_integer_known_mean_is_rejected_as_an_unknown_column(frame):
    with pytest.raises(bc.InputError, match=r"for expected_outcome. As a number, write 0\.0"):
        bc.causal_forest(frame, "y", "z", covariates=["age"], expected_outcome=0)
    with pytest.raises(bc.InputError, match=r"As a number, write 2\.0"):
        bc.aipw(frame, "y", "z", covariates=["age"], arm_outcomes={0: 2, 1: 4})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"chains": 0}, "chains must be an integer"),
        ({"sampler": "nuts"}, "use .*'gfr'"),
        ({"max_bins": 1000}, "max_bins must be"),
    ],
)
def test_invalid_sampler_options_are_rejected(method, frame, changes, message):
    with pytest.raises(bc.InputError, match=message):
        every.fit_estimator(method, frame, **changes)


def test_other_functions_suggest_options_too(frame):
    for invalid_call in (
        lambda: bc.bart_rdd(frame, "y", "score", cutof=0),
        lambda: bc.check_rdd(frame, "y", "score", cutof=0),
        lambda: bc.elicit_bandwidth(frame, "score", cutof=0),
        lambda: bc.rdd_sensitivity(frame, "y", "score", cutof=0),
    ):
        with pytest.raises(TypeError, match="Did you mean 'cutoff'"):
            invalid_call()


def test_a_prior_of_the_wrong_kind_or_names_is_rejected(frame):
    with pytest.raises(bc.InputError, match="must be a ForestPrior"):
        every.fit_estimator("xbcf", frame, effect={"num_trees": 5})
    with pytest.raises(bc.InputError, match="Did you mean 'age'"):
        every.fit_estimator("xbcf", frame, effect=bc.ForestPrior(feature_weights={"agee": 0}))


@pytest.mark.parametrize(
    "field", [{"num_trees": 0}, {"alpha": 1}, {"min_leaf": 2.5}, {"variance": np.nan}]
)
def test_invalid_priors_are_rejected(field):
    with pytest.raises(bc.InputError, match=next(iter(field))):
        bc.ForestPrior(**field)


@pytest.mark.parametrize(
    "names",
    [
        ["bart", "xbart"],
        ["bcf", "xbcf"],
        ["barddt", "s_bart_rdd", "t_bart_rdd", "bcf_rdd"],
        ["s_learner", "t_learner", "x_learner", "r_learner", "dr_learner"],
    ],
)
def test_related_estimators_have_the_same_parameters(names):
    def list_parameters(name):
        parameters = inspect.signature(getattr(bc, name)).parameters.values()
        return [
            each.replace(default=None) if each.name in ("sampler", "smooth") else each
            for each in parameters
        ]

    for name in names[1:]:
        assert list_parameters(name) == list_parameters(names[0])
