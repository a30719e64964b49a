"""Coverage of local_polynomial's 95% intervals with few clusters, rare events and heavy tails.

python benchmarks/local_polynomial_coverage.py --replications 400

Each design is fitted by default and with preset="rdrobust". A fit that is refused counts as a miss.
Three of the designs are also refitted with other labels, column order and origin.
"""

import argparse
from functools import partial

import numpy as np
import pandas as pd

import bayescate as bc

ROW_COUNT = 1000


def draw_normal(rng):
    x = rng.uniform(-1, 1, ROW_COUNT)
    return {"x": x, "y": np.sin(2 * x) + (x >= 0) + rng.normal(size=ROW_COUNT)}, {}, 1


def draw_events(rng, untreated, treated):
    x = rng.uniform(-1, 1, ROW_COUNT)
    y = rng.binomial(1, np.where(x >= 0, treated, untreated) * np.exp(x / 2))
    return {"x": x, "y": y}, {}, treated - untreated


def draw_spending(rng, nonzero_share):
    x = rng.uniform(-1, 1, ROW_COUNT)
    y = rng.binomial(1, nonzero_share, ROW_COUNT) * rng.lognormal(0, 1.5, ROW_COUNT)
    return {"x": x, "y": y * np.where(x >= 0, 3, 1)}, {}, 2 * nonzero_share * np.exp(1.5**2 / 2)


def draw_fuzzy(rng, is_rare):
    x, confounder = rng.uniform(-1, 1, ROW_COUNT), rng.random(ROW_COUNT)
    taken = confounder < 0.15 + 0.7 * (x >= 0)
    if is_rare:
        y, effect = rng.binomial(1, 0.01 * confounder + 0.03 * taken), 0.03
    else:
        y, effect = np.sin(2 * x) + taken + confounder + rng.normal(size=ROW_COUNT), 1
    return {"x": x, "y": y, "taken": taken}, {"treatment": "taken", "fuzzy": True}, effect


def draw_discrete(rng, value_count, cluster_sd):
    cluster = np.arange(ROW_COUNT) % value_count
    x = (2 * cluster + 1) / value_count - 1
    noise = rng.normal(0, cluster_sd, value_count)[cluster] + rng.normal(size=ROW_COUNT)
    return {"x": x, "y": x / 2 + (x >= 0) + noise, "cluster": cluster}, {"cluster": "cluster"}, 1


def draw_districts(rng, district_count, spans_cutoff):
    x = rng.uniform(-1, 1, ROW_COUNT)
    cluster = (district_count * rng.random(ROW_COUNT) ** 2).astype(int)
    cluster = cluster if spans_cutoff else cluster + district_count * (x >= 0)
    noise = rng.normal(0, 0.5, 2 * district_count)[cluster] + rng.normal(size=ROW_COUNT)
    return {"x": x, "y": x / 2 + (x >= 0) + noise, "cluster": cluster}, {"cluster": "cluster"}, 1


def draw_varying_effects(rng, district_count, shock_sd, effect_sd):
    x, cluster = rng.uniform(-1, 1, ROW_COUNT), rng.integers(district_count, size=ROW_COUNT)
    shock, deviation = rng.normal(size=(2, district_count))[:, cluster]
    noise = shock_sd * shock + effect_sd * deviation * ((x >= 0) - 0.5) + rng.normal(size=ROW_COUNT)
    return {"x": x, "y": x / 2 + (x >= 0) + noise, "cluster": cluster}, {"cluster": "cluster"}, 1


def draw_clustered_events(rng):
    columns, options, _ = draw_discrete(rng, 100, 0)
    return columns | {"y": rng.binomial(1, 0.01 + 0.02 * (columns["x"] >= 0))}, options, 0.02


DESIGNS = {
    "Normal errors": draw_normal,
    "Normal errors, fuzzy": partial(draw_fuzzy, is_rare=False),
    "Event rates of 1% and 2%": partial(draw_events, untreated=0.01, treated=0.02),
    "Event rates of 0% and 3%": partial(draw_events, untreated=0, treated=0.03),
    "Event rates of 5% and 10%": partial(draw_events, untreated=0.05, treated=0.1),
    "Rare events, fuzzy": partial(draw_fuzzy, is_rare=True),
    "Rare events, clustered": draw_clustered_events,
    "Log-normal spending": partial(draw_spending, nonzero_share=1),
    "Log-normal spending, 90% zeros": partial(draw_spending, nonzero_share=0.1),
    "100 running values as clusters": partial(draw_discrete, value_count=100, cluster_sd=0),
    "40 running values, with shocks": partial(draw_discrete, value_count=40, cluster_sd=0.3),
    "20 running values, with shocks": partial(draw_discrete, value_count=20, cluster_sd=0.3),
    "6 unequal districts a side": partial(draw_districts, district_count=6, spans_cutoff=False),
    "8 districts that span the cutoff": partial(
        draw_districts, district_count=8, spans_cutoff=True
    ),
    "10 districts with large shocks": partial(
        draw_varying_effects, district_count=10, shock_sd=2, effect_sd=0
    ),
    "20 districts with varying effects": partial(
        draw_varying_effects, district_count=20, shock_sd=0, effect_sd=4
    ),
}


def fit_interval(columns, **options):
    try:
        with bc.errors.suppress_fit_warnings():
            fit = bc.local_polynomial(pd.DataFrame(columns), "y", "x", covariates=[], **options)
    except bc.InputError:
        return np.nan, np.nan
    return fit.jump.compute_interval()


def measure_coverage(draw_sample, seeds):
    limits = []
    for seed in seeds:
        columns, options, effect = draw_sample(np.random.default_rng(seed))
        limits.append([fit_interval(columns, preset=p, **options) for p in (None, "rdrobust")])
    lower, upper = np.transpose(limits)
    width = np.nanmedian(upper - lower, axis=1)
    coverage = np.mean((lower <= effect) & (effect <= upper), axis=1)
    return [*coverage, width[0] / width[1], np.isnan(lower[0]).sum()]


def measure_recoding_change(draw_sample, seeds):
    """Return the largest change in an interval's limits, in standard errors."""
    changes = []
    for seed in seeds:
        rng = np.random.default_rng(seed)
        columns, options, _ = draw_sample(rng)
        # Some of the 12 levels are rare, and some occur only far from the cutoff.
        level = (12 * np.abs(columns["x"]) * rng.random(ROW_COUNT)).astype(int)
        data = pd.DataFrame(columns | {"level": level, "age": rng.normal(size=ROW_COUNT)})
        recoded = data.assign(level=rng.permutation(12)[level], y=data["y"] + 100)
        with bc.errors.suppress_fit_warnings():
            original, changed = (
                bc.local_polynomial(
                    frame, "y", "x", covariates=names, categorical=["level"], **options
                ).jump
                for frame, names in [(data, ["level", "age"]), (recoded, ["age", "level"])]
            )
        change = np.subtract(original.compute_interval(), changed.compute_interval())
        changes.append(np.abs(change).max() / original.robust_std_error)
    return max(changes)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replications", type=int, default=400)
    parser.add_argument("--first-seed", type=int, default=20_000)
    arguments = parser.parse_args()
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.replications)
    table = {name: measure_coverage(draw_sample, seeds) for name, draw_sample in DESIGNS.items()}
    columns = ["coverage", "rdrobust's", "ratio of median widths", "refused"]
    print(pd.DataFrame(table, columns).T.to_string(float_format="{:.3f}".format))
    for name in ["Normal errors, fuzzy", "Event rates of 5% and 10%", "6 unequal districts a side"]:
        change = measure_recoding_change(DESIGNS[name], seeds[:50])
        print(f"{name}: recoding moves a limit by at most {change:.1e} standard errors")
