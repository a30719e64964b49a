"""Discontinuity fits of the academic probation data (Lindo, Sanders and Oreopoulos, 2010).

python benchmarks/probation.py gpa.csv

The file is Application/gpa.csv in the GitHub repository rafaelcalcantara/BART-RDD.
"""

import sys
import time

import pandas as pd

import bayescate as bc

students = pd.read_csv(sys.argv[1])
covariates = students.columns.drop(["X", "T", "nextGPA"])
paper = {"preset": "paper", "bandwidth": 0.1}
for name, estimator, options in [
    ("default", bc.bart_rdd, {"covariates": covariates}),
    ("default, no covariates", bc.bart_rdd, {}),
    ("local polynomial", bc.local_polynomial, {"covariates": covariates}),
    ("splines", bc.spline_rdd, {"covariates": covariates}),
    ("paper preset", bc.bart_rdd, paper | {"covariates": covariates}),
    ("paper preset, no covariates", bc.bart_rdd, paper),
    ("paper preset, elicited", bc.bart_rdd, {"preset": "paper", "covariates": covariates}),
]:
    start_time = time.perf_counter()
    fit = estimator(students, "nextGPA", "X", treatment="T", **options)
    print(
        f"{name}: {time.perf_counter() - start_time:.0f} s, compilation included\n{fit}\n",
        flush=True,
    )
