"""Time and peak memory of a default xbcf fit with CATE intervals, and how soon Ctrl-C is answered.

python benchmarks/scale.py [--rows 1000000]
"""

import argparse
import os
import resource
import signal
import threading
import time

import numpy as np

import bayescate as bc

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rows", type=int, default=1_000_000)
rows = parser.parse_args().rows

sample = bc.simulate.friedman(rows, num_covariates=20)
data = sample.data
truth = 1 + 2 * data["x6"] * (data["x7"] > 0.5)
data["z"] = np.random.default_rng(1).random(rows) < 0.25 + data["x4"] / 2
data["y"] += data["z"] * truth

signal.signal(signal.SIGINT, signal.default_int_handler)
for delay in (1, 4, 15):  # While preparing, compiling and sampling.
    start_time = time.perf_counter()
    threading.Timer(delay * rows / 1e6, os.kill, (os.getpid(), signal.SIGINT)).start()
    try:
        bc.xbcf(data, treatment="z", **sample.roles)
    except KeyboardInterrupt:
        print(f"Ctrl-C answered in {time.perf_counter() - start_time - delay * rows / 1e6:.2f} s")

start_time = time.perf_counter()
fit = bc.xbcf(data, treatment="z", **sample.roles)
fitted = time.perf_counter()
cate = fit.cate()
print(f"fit {fitted - start_time:.0f} s, CATE intervals {time.perf_counter() - fitted:.1f} s")
print(fit)
print(f"CATE RMSE {np.sqrt(np.mean((cate.estimate - truth) ** 2)):.3f}")
print(f"coverage {np.mean((cate.lower < truth) & (truth < cate.upper)):.3f}")
print(f"peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.2f} GB")
