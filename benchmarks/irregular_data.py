"""How often the doubly robust answers are right on data that are hard for a default model.

python benchmarks/irregular_data.py --replications 40

An interval is right if it covers. The other designs say what is right.
"""

import functools
import warnings

import numpy as np
import pandas as pd
from records import Records, create_study_parser
from scipy.signal import lfilter
from scipy.special import expit, ndtr

import bayescate as bc

ROW_COUNT, WIDE_ROW_COUNT = 1000, 400


def score_effect(effect, truth):
    estimate, std_error, lower, upper = effect.to_frame().iloc[-1]
    return {"right": lower <= truth <= upper, "error": estimate - truth, "std_error": std_error}


def score_confounded(rng, x, selection, prognosis, **options):
    z = rng.binomial(1, expit(selection))
    y = np.asarray(prognosis + z + rng.normal(size=len(z)))
    return score_effect(bc.aipw(x, y, z, **options).ate(), 1)


def draw_levels(rng, count, exponent=0.0):
    """Return shuffled codes whose counts follow a power law, and each row's level effect."""
    edges = np.cumsum(np.arange(1, count + 1.0) ** -exponent)
    codes = rng.permutation(edges.searchsorted(np.linspace(0, edges[-1], ROW_COUNT)))
    return codes, rng.normal(size=count)[codes]


def check_clusters_in_districts(rng, x):
    school, noise = draw_levels(rng, 60, 0.5)
    quality = rng.normal(size=20)[school % 20]
    x["e"] = pd.Categorical(school % 20)
    return score_confounded(rng, x, quality, np.sin(2 * x.a) + quality + noise / 2, cluster=school)


def check_clustered_binary_outcome(rng, x):
    school, quality = draw_levels(rng, 60, 0.5)
    x["e"], z = pd.Categorical(school), rng.binomial(1, expit(quality))
    y, grid = rng.binomial(1, expit(quality + x.a + z)), 2**0.5 * rng.normal(size=100_000)
    fit = bc.aipw(x, y, z, cluster=school)
    return score_effect(fit.ate(), np.mean(expit(grid + 1) - expit(grid)))


def check_crossed_levels(rng, x):
    (first, u), (second, v) = draw_levels(rng, 150), draw_levels(rng, 40)
    x["d"], x["e"], x["a"] = pd.Categorical(first), pd.Categorical(second), x.a + u
    return score_confounded(rng, x, 0.7 * (u + v), x.a + u + v)


def check_single_row_levels(rng, x):
    level, quality = draw_levels(rng, 400, 1.0)
    x["e"] = pd.Categorical(level)
    return score_confounded(rng, x, quality + x.a / 3, x.a + 2 * quality)


def check_matched_pairs(rng, x):
    pair, z = np.divmod(np.arange(ROW_COUNT), 2)
    quality, moderator = rng.normal(size=(2, ROW_COUNT))[:, pair]
    x["a"], x["b"], x["e"] = x.a + quality + z / 2, moderator, pd.Categorical(pair)
    y = x.a.to_numpy() + 2 * quality + z * moderator + rng.normal(size=ROW_COUNT)
    return score_effect(bc.aipw(x, y, z).projection("b"), 1)


def check_pareto_confounder(rng, x):
    income = 1 / ndtr(x.a)
    return score_confounded(rng, x.assign(a=income), np.log(income) - 1, 2 * np.log(income))


def check_zero_inflated_confounders(rng, x):
    debt, risk = np.expm1(3 * x.a.clip(0)), x.a.clip(0) + x.b / 2
    return score_confounded(rng, x.assign(a=debt, b=-np.exp(-2 * x.b)), risk - 0.5, 3 * risk)


def check_wide_correlated(rng, x):
    x = rng.normal(size=(WIDE_ROW_COUNT, 301))
    x = (x[:, 1:] + x[:, :-1]) / 2**0.5
    return score_confounded(rng, x, x[:, ::60].sum(axis=1) / 3, x[:, ::60].sum(axis=1))


def check_wide_binary(rng, x):
    x = rng.binomial(1, 0.3, (WIDE_ROW_COUNT, 600))
    risk = (x[:, ::75] - 0.3) @ (2 / np.arange(1, 9))
    return score_confounded(rng, x, risk / 2, risk)


def check_wide_dense(rng, x):
    x = rng.normal(size=(WIDE_ROW_COUNT, 300))
    risk = x.sum(axis=1) / 300**0.5
    return score_confounded(rng, x, risk / 2, risk)


def check_wide_decaying(rng, x):
    x = lfilter([0.75**0.5], [1, -0.5], rng.normal(size=(WIDE_ROW_COUNT, 300)))
    risk = x @ (1 / np.arange(1, 301))
    return score_confounded(rng, x, 0.6 * risk, risk)


def check_wide_factors(rng, x):
    factors = rng.normal(size=(WIDE_ROW_COUNT, 5))
    x = factors @ rng.normal(0, 0.4, (5, 300)) + rng.normal(size=(WIDE_ROW_COUNT, 300))
    return score_confounded(rng, x, factors @ [0.5, 0.5, 0, -0.3, 0], factors @ [1, 1, 0.5, 0, 0])


def check_wide_unconfounded(rng, x):
    x = rng.normal(size=(WIDE_ROW_COUNT, 300))
    return score_confounded(rng, x, 0.3 * x[:, 10:14].sum(axis=1), x[:, :10].sum(axis=1) / 2)


def check_three_way_interactions(rng, x):
    risk = x.a * np.tanh(2 * x.b) + (x.c > 0) * np.sin(2 * x.d) * (1 + (x.e > 0))
    return score_confounded(rng, x, 1.5 * np.tanh(risk), 2 * risk)


def check_entangled_covariates(rng, x):
    observed = x.assign(b=x.b / (1 + np.exp(x.a)), c=x.a * x.c, d=(x.b + x.d) ** 2)
    return score_confounded(rng, observed, x.b / 2 - x.a * 0.8, 2 * x.a + x.b + x.c * x.a)


def check_assigned_groups(rng, x, count, exponent, slope):
    group, noise = draw_levels(rng, count, exponent)
    traits = rng.normal(size=(count, 2))
    x[["a", "b"]], z = traits[group], rng.binomial(1, expit(slope * traits[:, 0]))[group]
    y = (x.a + x.c).to_numpy() + noise / 2 + z + rng.normal(size=ROW_COUNT)
    return score_effect(bc.aipw(x, y, z).ate(), 1)


def check_overdispersed_counts(rng, x):
    z = rng.binomial(1, 0.05, ROW_COUNT)
    y = rng.poisson(rng.gamma(0.1, 10 * (1 + z / 2)) * (1 + (x.a > 0)))
    return score_effect(bc.aipw(x, y, z).ate(), 0.75)


def check_rare_event_in_subgroup(rng, x):
    z = rng.binomial(1, expit(x.b / 2 - 1))
    y = rng.binomial(1, (0.02 + 0.02 * z) * 2 * ndtr(x.b))
    return score_effect(bc.aipw(x, y, z).gate(x.a > 0.8), 0.02)


def check_own_effects(rng, x, learner, method):
    """The effect is constant, so the slope along the fit's own CATEs is zero, and a curve flat."""
    z = rng.binomial(1, expit(x.a / 2))
    fit = learner(x, x.a.to_numpy() + z + rng.normal(size=ROW_COUNT), z)
    estimate = fit.cate().estimate
    if method == "projection":
        return score_effect(fit.projection(estimate / estimate.std()), 0)
    curve = fit.curve(estimate)
    return {"right": ((curve.lower <= 1) & (curve.upper >= 1)).all()}


def check_unidentified_groups(rng, x, is_constant):
    """It is right to refuse groups that the treatment defines, or in which it is constant."""
    z = np.where(is_constant & (x.a > 1), 2, rng.gamma(2, size=ROW_COUNT))
    models = {"outcome_model": "linear", "propensity_model": "linear"}
    fit = bc.causal_forest(x, np.sqrt(z) + rng.normal(size=ROW_COUNT), z, num_trees=100, **models)
    try:
        fit.gate(x.a > 1 if is_constant else np.log(z) + rng.normal(0, 0.01, ROW_COUNT) > 0.5)
    except bc.InputError:
        return {"right": True}
    return {"right": False}


def check_effect_range(rng, x, learner, scale):
    """The outcome has two values, so it is right to keep effects within their difference."""
    z = rng.binomial(1, expit(x.b))
    fit = learner(x, scale * rng.binomial(1, expit((2 * z - 1) * 3 * x.a)), z)
    tables = (fit.cate(rows).to_frame().drop(columns="std_error") for rows in (None, 3 * x))
    return {"right": max(table.abs().max(axis=None) for table in tables) <= scale}


DESIGNS = {
    "clusters in districts": check_clusters_in_districts,
    "clustered binary outcome": check_clustered_binary_outcome,
    "crossed levels": check_crossed_levels,
    "single-row levels": check_single_row_levels,
    "matched pairs": check_matched_pairs,
    "Pareto confounder": check_pareto_confounder,
    "zero-inflated confounders": check_zero_inflated_confounders,
    "wide, correlated": check_wide_correlated,
    "wide, binary": check_wide_binary,
    "three-way interactions": check_three_way_interactions,
    "entangled covariates": check_entangled_covariates,
    "30 assigned groups": functools.partial(check_assigned_groups, count=30, exponent=0, slope=0),
    "120 confounded groups": functools.partial(
        check_assigned_groups, count=120, exponent=0.5, slope=0.7
    ),
    "overdispersed counts": check_overdispersed_counts,
    "rare event in a subgroup": check_rare_event_in_subgroup,
    "slope on own CATEs": functools.partial(
        check_own_effects, learner=bc.t_learner, method="projection"
    ),
    "curve on own CATEs": functools.partial(
        check_own_effects,
        learner=functools.partial(bc.r_learner, effect_model="linear"),
        method="curve",
    ),
    "groups from the treatment": functools.partial(check_unidentified_groups, is_constant=False),
    "group with one treatment": functools.partial(check_unidentified_groups, is_constant=True),
    "range, X-learner": functools.partial(check_effect_range, learner=bc.x_learner, scale=1),
    "range, R-learner": functools.partial(check_effect_range, learner=bc.r_learner, scale=100),
    "wide, dense": check_wide_dense,
    "wide, decaying": check_wide_decaying,
    "wide, factors": check_wide_factors,
    "wide, unconfounded": check_wide_unconfounded,
}


def evaluate_design(design, seed):
    rng = np.random.default_rng([seed, list(DESIGNS).index(design)])
    return DESIGNS[design](rng, pd.DataFrame(rng.normal(size=(ROW_COUNT, 5)), None, [*"abcde"]))


def main():
    parser = create_study_parser(__doc__, ["aipw"], 40, "irregular_data")
    parser.add_argument("--designs", nargs="*", default=list(DESIGNS), choices=list(DESIGNS))
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    records = Records(arguments.results)
    for design in arguments.designs:
        for seed in range(arguments.first_seed, arguments.first_seed + arguments.replications):
            label = {"design": design, "seed": seed}
            records.add(label, functools.partial(evaluate_design, **label))
    by_design = records.to_frame().drop(columns="seed").groupby("design", sort=False)
    table = by_design.mean().assign(replications=by_design.size())
    if "error" in table:
        table["rmse"] = by_design["error"].agg(lambda error: np.mean(error**2) ** 0.5)
    print(table.round(3).to_string())


if __name__ == "__main__":
    main()
