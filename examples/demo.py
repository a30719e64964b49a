"""Fit BART-RDD to a simulated discontinuity, print what it finds, and save a figure."""

import sys
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

import bayescate as bc

sample = bc.simulate.nonlinear_rd(4000)
fit = bc.bart_rdd(sample.data, **sample.roles)
print(fit.summary())

truth = sample.cate[fit.cate().estimate.index]
band = pd.cut(
    sample.data["w1"], [-10, -0.5, 0, 0.5, 10], labels=["< -0.5", "-0.5 to 0", "0 to 0.5", "> 0.5"]
)
groups, group_truth = fit.gate(band), truth.groupby(band).mean()
print(f"\nTrue average effect at the cutoff: {sample.ate:.3f}\n\n{groups.estimand}")
print(groups.to_frame().assign(truth=group_truth).round(3))

figure = Figure(figsize=(11, 4), layout="constrained")
left, right = figure.subplots(1, 2)
fit.ate().plot(left).axvline(sample.ate, color="black", linestyle="--", label="Truth")
groups.plot(right).plot(group_truth, range(len(group_truth)), "kx", label="Truth")
for ax in (left, right):
    ax.legend(frameon=False)
path = Path(sys.argv[1] if len(sys.argv) > 1 else "demo.png")
path.parent.mkdir(parents=True, exist_ok=True)
figure.savefig(path, dpi=130)
print(f"\nSaved {path}")
