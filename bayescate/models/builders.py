"""The models, as sweeps of kernels on a standardised outcome.

A kernel factory returns the sweep for a stage. The stages of one model share their terms.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from jaxtyping import Float

from bayescate.kernels import (
    Delayed,
    GroupEffects,
    Linear,
    NoiseVariance,
    Scale,
    Sweep,
    VarianceForest,
)
from bayescate.models.prior import ForestPrior, Stage, build_forest_kernels
from bayescate.results.inputs import Inputs
from bayescate.results.likelihood import Kernels

# The columns of `Data`.
ARM, CONTRAST, GROUP = "arm", "contrast", "group"
IS_NONZERO = "is_nonzero"
INSTRUMENT = "instrument"
"""The unconfounded part of the contrast."""
IN_ARM = ("is_untreated", ARM)
LINEAR = "linear"
"""One, the contrast, and the propensity's basis."""

PUBLISHED_NOISE = NoiseVariance("noise", np.float32(16), np.float32(4))
_CHI_SQUARE_3_DECILE = 0.5844
_VARIANCE_FOREST = ForestPrior(
    num_trees=30, alpha=0.95, beta=2.0, min_leaf=10, variance=1.0, sparse=True
)

# Prior variances in `bcf`. Much of each mixture lies near zero, so that a constant effect is flat.
_EFFECT_SCALE = np.array([0.035, 0.035, 0.035, 0.7], np.float32) ** 2
_COUPLING = np.array([1e-4, 1e-4, 0.3, 1], np.float32) ** 2
# The propensity was fitted to the same rows: unshrunk, its terms overcorrect small samples.
_LINEAR = np.array([2, 2, 0.16, 0.16], np.float32) ** 2

ForestRecipe = Callable[..., Kernels]
"""`build_forest_kernels`, with all but the stage and the forest's role in the model bound."""


def build_xbcf_sweep(
    stage: Stage, prognostic: ForestRecipe, effect: ForestRecipe, rest: Callable[[Stage], Kernels]
) -> Sweep:
    """XBCF: ``y = a mu(x) + b_z t(x) + noise``."""
    outcome_kernels = rest(stage)
    scalars = Sweep(
        a=Scale("a", "prognostic", variance=1.0, initial=(1.0,), start=1),
        b=Scale("b", "effect", variance=0.5, initial=(-0.5, 0.5), groups=ARM, start=1),
        **({"noise": outcome_kernels.pop("noise")} if "noise" in outcome_kernels else {}),
    )
    # As published, the scalars follow every regrown tree; once a sweep, the effect mixes slowly.
    forests = prognostic(stage, after_tree=scalars) | effect(stage, after_tree=scalars)
    return Sweep(**forests, scalars=scalars, **outcome_kernels)


def build_bcf_sweep(
    stage: Stage,
    prognostic: ForestRecipe,
    effect: ForestRecipe,
    rest: Callable[[Stage], Kernels],
    coupled: bool,
    has_arms: bool,
    coupling_mean: float,
) -> Sweep:
    """BCF: ``y = mu(x) + g(e) + d (tau + c mu(x)) + b_z t(x) + noise``, for the contrast d.

    With a continuous treatment, b d replaces b_z.
    """
    return Sweep(
        linear=Linear("linear", LINEAR, _LINEAR),
        **prognostic(stage),
        **effect(stage, basis=None if has_arms else CONTRAST),
        **build_effect_scales(coupled, has_arms, coupling_mean),
        **rest(stage),
    )


def build_effect_scales(coupled: bool, has_arms: bool, coupling_mean: float = 0.0) -> Kernels:
    """b, which scales the effect forest, and c, which puts part of the other in the effect."""
    initial, groups = ((-0.5, 0.5), ARM) if has_arms else ((1.0,), None)
    scales: Kernels = {"b": Scale("b", "effect", _EFFECT_SCALE, initial, groups, start=1)}
    if coupled:
        mean = np.float32(coupling_mean)
        scales["c"] = Scale(
            "c", "prognostic", _COUPLING, (mean,), start=1, interaction_basis=CONTRAST, mean=mean
        )
    return scales


def build_outcome_kernels(
    stage: Stage,
    inputs: Inputs,
    noise: NoiseVariance,
    variance_forest: ForestPrior | bool = False,
    contrast: Float[np.ndarray, " rows"] | None = None,
) -> Kernels:
    """The random effects and the likelihood, which any model may have."""
    kernels: Kernels = {}
    if inputs.groups is not None and inputs.group is not None:
        build_effects = partial(GroupEffects, groups=GROUP, num_groups=len(inputs.groups.labels))
        kernels["group_intercept"] = build_effects("group_intercept")
        # Where a group has one treatment, its slope cannot be told from its intercept.
        if (
            contrast is not None
            and (is_varying := inputs.groups.find_varying(inputs.group, contrast)).any()
        ):
            kernels["group_effect"] = build_effects(
                "group_effect", basis=CONTRAST, is_identified=is_varying
            )
    likelihood, noise_kernels = inputs.likelihood, Kernels(noise=noise)
    is_implied = likelihood.needs_variance_forest and bool(inputs.schema.covariates)
    # Not in a warm start, where it would absorb the unfitted mean as noise.
    if (variance_forest or is_implied) and stage != "warm":
        prior = variance_forest if isinstance(variance_forest, ForestPrior) else None
        build = partial(build_forest_kernels, leading_weight=0, kind=VarianceForest)
        noise_kernels |= build("variance", prior, _VARIANCE_FOREST, inputs, stage)
    treatment = None if contrast is None else (CONTRAST, INSTRUMENT)
    outcome_kernels = likelihood.build_kernels(inputs.outcome, noise_kernels, treatment)
    if not likelihood.needs_variance_forest or (inputs.run.schedule.sweeps and stage != "warm"):
        return kernels | outcome_kernels
    # The mean is first fitted under constant noise, or a large effect is treated as outliers.
    kernels["noise"] = outcome_kernels.pop("noise")
    start = np.int32(inputs.run.schedule.warmup // 4)
    delayed = {name: Delayed(kernel, start) for name, kernel in outcome_kernels.items()}
    return kernels if stage == "warm" else kernels | delayed


def split_noise_by_arm(noise: NoiseVariance) -> NoiseVariance:
    return replace(noise, initial=noise.initial * 2, groups=ARM)


def calibrate_noise(inputs: Inputs) -> NoiseVariance:
    """BART's noise prior: 3 degrees of freedom, and 90% below a linear fit's residual variance.

    XBART's own prior is in the outcome's units. On a standardised outcome it would keep sigma above
    2 / sqrt(rows) of the outcome's standard deviation, however small the noise is.
    """
    rows = slice(None, None, 1 + inputs.features.num_rows // 4000)
    bins = np.asarray(inputs.features.bins[: inputs.features.num_ordered, rows])
    transformed = inputs.likelihood.transform_outcome(inputs.outcome)
    outcome, variance = transformed.standardize()[rows].astype(float), 1.0
    if 2 * len(bins) < len(outcome):
        # Centred bins are well enough conditioned for the normal equations, which are faster.
        design, outcome = bins - bins.mean(axis=1, keepdims=True), outcome - outcome.mean()
        residual = outcome - np.linalg.lstsq(design @ design.T, design @ outcome)[0] @ design
        variance = max(residual @ residual / (len(outcome) - len(bins) - 1), 1e-6)
    return NoiseVariance("noise", np.float32(3), np.float32(_CHI_SQUARE_3_DECILE * variance))
