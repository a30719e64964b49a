"""The tests of `compare`: their agreement with grf's, and how often they reject.

python benchmarks/heterogeneity.py grf [--rscript Rscript]
python benchmarks/heterogeneity.py size [--replications 400]

For their size, two learners are fitted to 1,000 rows and compared on 1,000 more. A discontinuity
has 4,000 rows, and two of its covariates stand for the predictions.
"""

import argparse
import subprocess
import tempfile
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import bayescate as bc
from bayescate import simulate

DESIGNS = {
    "constant: Nie-Wager C": partial(simulate.nie_wager, setup="C"),
    "constant: Wager-Athey 1": partial(simulate.wager_athey, setup=1, p=6),
    "constant: steep discontinuity": partial(simulate.steep_linear_rd, 4000),
    "varying: Nie-Wager A": partial(simulate.nie_wager, setup="A"),
    "varying: non-linear discontinuity": partial(simulate.nonlinear_rd, 4000),
}


def compare_with_grf(options):
    sample, rng = simulate.nie_wager(2000, setup="B"), np.random.default_rng(1)
    base_data = sample.data.assign(prediction=sample.cate + rng.normal(size=2000), weight=1.0)
    base_data["cluster"] = range(2000)
    cases = {
        "plain": (base_data, {}),
        "ties": (base_data.assign(prediction=base_data["prediction"].round()), {}),
        "weights": (base_data.assign(weight=rng.uniform(0.5, 2, 2000)), {"weights": "weight"}),
        "clusters": (base_data.assign(cluster=np.arange(2000) // 10), {"cluster": "cluster"}),
    }
    for name, (data, roles) in cases.items():
        result = bc.compare({"model": "prediction"}, data, **sample.roles, **roles)
        nuisances = result.scored.nuisances
        data = data.assign(score=result.scored.scores(), expected=nuisances.expected_outcome)
        with tempfile.TemporaryDirectory() as directory:
            input_path, output_path = Path(directory, "data.csv"), Path(directory, "found.csv")
            data.assign(propensity=nuisances.propensity[1]).to_csv(input_path)
            script = Path(__file__).with_suffix(".R")
            subprocess.run([options.rscript, script, input_path, output_path], check=True)
            peer_result = pd.read_csv(output_path).to_numpy()
        rows, table = ["mean", "slope", "autoc", "qini"], result.to_frame()
        table[["mean", "mean_se"]] = result.calibration()[["mean", "mean_se"]]
        bayescate_result = np.array([table[[row, f"{row}_se"]].to_numpy()[0] for row in rows])
        columns = ["estimate", "std_error", "estimate / grf's - 1", "std_error / grf's - 1"]
        values = np.hstack([bayescate_result, bayescate_result / peer_result - 1])
        print(f"\n{name}\n{pd.DataFrame(values, rows, columns)}")


def compute_rejections(design, seed):
    train, test = design(seed=[seed, 0]), design(seed=[seed, 1])
    if "running" in train.roles:
        result = bc.compare({"w1": "w1", "w4": "w4"}, test.data, **test.roles, seed=seed)
    else:
        first = bc.dr_learner(train.data, **train.roles, seed=seed)
        shared = train.roles | {"nuisances": first.nuisances, "seed": seed}
        second = bc.causal_forest(train.data, **shared, num_trees=100)
        result = bc.compare({"forest": second, "DR": first}, test.data, seed=seed)
    first = result.to_frame().iloc[0]
    return {
        "finding": result.p_value < 0.05,
        "calibration": first["p_value"] < 0.05,
        **{kind: result.rate(kind).p_value.iloc[0] < 0.05 for kind in ("autoc", "qini")},
        "gates": result.gates(first.name).contrast(5, 1).p_value < 0.05,
    }


def measure_test_size(options):
    for name, design in DESIGNS.items():
        count = options.replications // (4 if name.startswith("varying") else 1)
        shares = pd.DataFrame([compute_rejections(design, seed) for seed in range(count)]).mean()
        print(f"{name}, {count} replications: {shares.round(3).to_dict()}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("job", choices=["grf", "size"])
    parser.add_argument("--rscript", default="Rscript")
    parser.add_argument("--replications", type=int, default=400)
    options = parser.parse_args()
    warnings.simplefilter("ignore", bc.BayescateWarning)
    (compare_with_grf if options.job == "grf" else measure_test_size)(options)


if __name__ == "__main__":
    main()
