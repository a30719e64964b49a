"""Composable posterior kernels, and the chain driver."""

from bayescate.kernels.base import (
    AbstractKernel,
    AbstractTerm,
    Data,
    Delayed,
    Parameter,
    State,
    Sweep,
)
from bayescate.kernels.chains import Schedule, Trace, WarmStart, sample
from bayescate.kernels.driver import drive
from bayescate.kernels.forest import Forest, MeanForest, VarianceForest
from bayescate.kernels.gibbs import NoiseVariance, Scale
from bayescate.kernels.hyperpriors import LeafVariance, SparseSplits
from bayescate.kernels.linear import GroupEffects, Linear
from bayescate.kernels.mean_correction import SkewCorrection, Smearing
from bayescate.kernels.metropolis import MetropolisHastings
from bayescate.kernels.negative_binomial import NegativeBinomial
from bayescate.kernels.penalised import PenalisedRegression
from bayescate.kernels.probit import Probit
from bayescate.kernels.regrow import GrowFromRoot
from bayescate.kernels.student import StudentNoise

__all__ = [
    "AbstractKernel",
    "AbstractTerm",
    "Data",
    "Delayed",
    "Forest",
    "GroupEffects",
    "GrowFromRoot",
    "LeafVariance",
    "Linear",
    "MeanForest",
    "MetropolisHastings",
    "NegativeBinomial",
    "NoiseVariance",
    "Parameter",
    "PenalisedRegression",
    "Probit",
    "Scale",
    "Schedule",
    "SkewCorrection",
    "Smearing",
    "SparseSplits",
    "State",
    "StudentNoise",
    "Sweep",
    "Trace",
    "VarianceForest",
    "WarmStart",
    "drive",
    "sample",
]
