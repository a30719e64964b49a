"""Simulation designs that carry their true effects, and studies that run estimators on them."""

from bayescate.simulate.decomposition import decompose_error
from bayescate.simulate.discontinuity import (
    barddt_rd,
    lee_rd,
    ludwig_miller_rd,
    nonlinear_rd,
    rd_design_1,
    rd_design_2,
    rd_design_p,
    steep_linear_rd,
)
from bayescate.simulate.mixed import mixed_covariates
from bayescate.simulate.observational import (
    hahn_murray_carvalho,
    kennedy,
    knaus,
    nie_wager,
    wager_athey,
)
from bayescate.simulate.regression import friedman
from bayescate.simulate.runner import study
from bayescate.simulate.sample import Sample
from bayescate.simulate.tables import Study

__all__ = [
    "Sample",
    "Study",
    "barddt_rd",
    "decompose_error",
    "friedman",
    "hahn_murray_carvalho",
    "kennedy",
    "knaus",
    "lee_rd",
    "ludwig_miller_rd",
    "mixed_covariates",
    "nie_wager",
    "nonlinear_rd",
    "rd_design_1",
    "rd_design_2",
    "rd_design_p",
    "steep_linear_rd",
    "study",
    "wager_athey",
]
