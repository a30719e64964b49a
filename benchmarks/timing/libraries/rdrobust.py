"""rdrobust."""

import numpy as np
from rdrobust import rdrobust


def prepare(data):
    return data.to_arrays()


def local_polynomial(data, settings):
    result = rdrobust(data.y, data.running, covs=data.x)
    return {"ate": lambda: result.coef.iloc[0, 0], "summary": lambda: str(result)}


def check_rdd(data, settings):
    y, running, x = data.y, data.running, data.x
    rdrobust(y, running, covs=x)
    for covariate in x.T:
        rdrobust(covariate, running)
    for cutoff in settings["placebo_cutoffs"]:
        side = (running >= 0) == (cutoff >= 0)
        rdrobust(y[side], running[side], c=cutoff, covs=x[side])
    for radius in settings["donut_radii"]:
        outside = np.abs(running) > radius
        rdrobust(y[outside], running[outside], covs=x[outside])
    for bandwidth in settings["bandwidths"]:
        rdrobust(y, running, h=bandwidth, covs=x)
    return {}
