"""Effects of 401(k) participation on net financial assets, as in Knaus's notebooks.

python benchmarks/participation.py 401k.csv

The file is data/401k.csv in the GitHub repository CausalAIBook/MetricsMLNotebooks.
"""

import sys

import pandas as pd

import bayescate as bc

COVARIATES = ["age", "db", "educ", "fsize", "hown", "inc", "male", "marr", "pira", "twoearn"]

households = pd.read_csv(sys.argv[1])
fits = [bc.aipw(households, "net_tfa", "p401", covariates=COVARIATES, seed=k) for k in range(10)]
print(fits[0].ate(), fits[0].gate("male"), fits[0].projection(COVARIATES), sep="\n\n")
print("\nOver ten seeds:", pd.Series([fit.ate().estimate for fit in fits]).agg(["min", "max"]))
