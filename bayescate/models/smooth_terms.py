"""The choice of a model's smooth terms, by a pilot regression."""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from bayescate.data.columns import iterate_coded_columns
from bayescate.data.sampling import draw_balanced_sample
from bayescate.data.transforms import Transform, list_transforms
from bayescate.errors import check_flag
from bayescate.inference.adaptive_splines import fit_adaptive_splines
from bayescate.inference.single_index import Candidates, IndexFit, Sample, fit_single_index
from bayescate.likelihoods.selection import select_likelihood
from bayescate.models.options import SamplerOptions
from bayescate.models.prior import ForestPrior, find_usable_covariates
from bayescate.results.inputs import Inputs
from bayescate.results.smooth_basis import BASIS_SIZE, SmoothBasis

_MIN_ROWS, _MAX_PILOT_ROWS, _MAX_COVARIATES = 50, 2000, 30
# The smooth model is adequate if adaptive splines explain under this share of its residuals'
# variance, or under this chi-square.
_MAX_MISFIT_SHARE, _MAX_MISFIT_CHI_SQUARE = 0.04, 20
# The largest error of both, relative to the splines alone: if it is not adequate, and if it is.
_MAX_ERROR_RATIOS = 0.8, 1.01
# A term that is shrunk by a smaller factor is not worth evaluating.
_MIN_IMPORTANCE = 0.02

_Rows = Float[np.ndarray, " rows"]


class TreatmentTerms(NamedTuple):
    """A causal model's treatment, and the restrictions on its effect."""

    contrast: _Rows
    has_arms: bool
    effect: ForestPrior
    is_coupled: bool


def select_model(
    inputs: Inputs,
    options: SamplerOptions,
    prognostic: ForestPrior | None,
    treatment: TreatmentTerms | None = None,
) -> Inputs:
    """Choose the likelihood and the smooth terms, each given the other."""
    check_flag("smooth", options.smooth)
    row_count, schema = len(inputs.covariates), inputs.schema
    no_treatment = TreatmentTerms(np.zeros(row_count), False, ForestPrior(max_depth=0), False)
    contrast, has_arms, effect, is_coupled = treatment or no_treatment
    design = np.empty((0, row_count)) if treatment is None else contrast[None]
    select = partial(
        select_likelihood,
        options.likelihood,
        has_variance_forest=bool(options.variance_forest),
        is_treated=contrast > 0 if has_arms else None,
        is_continuous=treatment is not None and not has_arms,
    )
    if not options.smooth or inputs.run.prior_only:
        return select(inputs, lambda rows: design[:, rows])
    is_prognostic, is_moderator = (
        find_usable_covariates(prior, schema) & _find_row_level_covariates(inputs)
        for prior in (prognostic, effect)
    )
    pilot = _SmoothPilot(contrast, has_arms, is_prognostic, is_moderator, is_coupled)
    fit = pilot.fit_basis(inputs)

    def get_design(rows: Int[np.ndarray, " chosen"]) -> Float[np.ndarray, "terms chosen"]:
        if fit is None:
            return design[:, rows]
        # Without the smooth fit, the misfit of a steep link would be taken for heavy-tailed noise.
        level, *slope = fit.coefficients @ fit.basis.evaluate(
            schema.covariates, inputs.covariates.iloc[rows]
        )
        return np.vstack([design[:, rows], level + contrast[rows] * sum(slope)])

    selected = select(inputs, get_design)
    if selected.likelihood != inputs.likelihood:
        fit = pilot.fit_basis(selected)
    return replace(selected, smooth_basis=None if fit is None else fit.basis)


def _find_row_level_covariates(inputs: Inputs) -> Bool[np.ndarray, "#covariates"]:
    """Find those that vary within groups. The pilot would take a random effect for another's."""
    if inputs.group is None:
        return np.ones(1, bool)
    _, first_rows, inverse = np.unique(inputs.group, return_index=True, return_inverse=True)
    bins, _ = inputs.get_covariate_bins(np.arange(len(inverse)))
    return (bins != bins[:, first_rows[inverse]]).any(axis=1)


class _PilotFit(NamedTuple):
    basis: SmoothBasis
    coefficients: Float[np.ndarray, " basis"]
    residual: _Rows


@dataclass(frozen=True)
class _SmoothPilot:
    """The roles that the covariates may take in the smooth terms, in the schema's order."""

    contrast: _Rows
    has_arms: bool
    is_prognostic: Bool[np.ndarray, " covariates"]
    is_moderator: Bool[np.ndarray, " covariates"]
    is_coupled: bool

    def fit_basis(self, inputs: Inputs) -> _PilotFit | None:
        """Fit the first part of the model. Return None if trees alone suit it."""
        part = inputs.likelihood.list_parts(inputs.outcome)[0]
        if not part.likelihood.has_noise_scale:
            # The pilot would describe the mean, and not the latent predictor.
            return None
        rows = np.flatnonzero(part.mask)
        rows = rows[
            draw_balanced_sample(1 * self.has_arms * (self.contrast[rows] > 0), _MAX_PILOT_ROWS)
        ]
        target = part.likelihood.transform_outcome(part.outcome).standardize()[rows].astype(float)
        if len(rows) < _MIN_ROWS or not (scale := target.std()):
            return None
        precision = np.ones(len(rows)) if inputs.precision is None else inputs.precision[rows]
        weight = np.sqrt(precision / precision.mean())
        sample = Sample((target - target.mean()) / scale, self.contrast[rows], weight)
        target = weight * sample.target
        transforms, x = self._list_regressors(inputs, rows, weight * target)
        if not transforms:
            return None
        source = [transform.covariate_index for transform in transforms]
        is_linear = np.array([transform.is_linear for transform in transforms])
        roles = self.is_prognostic[source], self.is_moderator[source], self.is_coupled
        fit = fit_single_index(Candidates(x, is_linear, *roles), sample)
        if not fit.is_active[3:].any():
            return None
        pilot_fit = _build_basis(transforms, fit, target, scale)
        bins, ordered_count = inputs.get_covariate_bins(rows)
        bins, parents = bins * (self.is_prognostic | self.is_moderator)[:, None], fit.terms[:2]

        def compute_spline_error(values: _Rows) -> float:
            return float(
                np.mean(fit_adaptive_splines(bins, ordered_count, values, parents)[0] ** 2)
            )

        # Beside large steps or interactions, the pilot selects spurious terms in the effect.
        joint_error = compute_spline_error(pilot_fit.residual)
        max_share = max(_MAX_MISFIT_SHARE, _MAX_MISFIT_CHI_SQUARE / len(rows))
        is_adequate = joint_error >= (1 - max_share) * pilot_fit.residual.var()
        max_error = _MAX_ERROR_RATIOS[bool(is_adequate)] * compute_spline_error(target)
        return pilot_fit if joint_error < max_error else None

    def _list_regressors(
        self, inputs: Inputs, rows: Int[np.ndarray, " rows"], target: _Rows
    ) -> tuple[list[Transform], Float[np.ndarray, "transforms rows"]]:
        """Return the transforms of the covariates that are most correlated with `target`."""
        codings, candidates = inputs.schema.covariates, []
        columns = iterate_coded_columns(codings, inputs.covariates.iloc[rows])
        targets = np.stack([target, 2 * self.contrast[rows] * target], axis=1)
        for index, (coding, column) in enumerate(zip(codings, columns, strict=True)):
            is_usable = self.is_prognostic[index] or self.is_moderator[index]
            if is_usable and (pairs := list(list_transforms(index, coding, column))):
                transforms, x = [pair[0] for pair in pairs], np.array([pair[1] for pair in pairs])
                candidates.append((np.abs(x @ targets).max(), transforms, x))
        kept = sorted(candidates, key=lambda each: -each[0])[:_MAX_COVARIATES]
        transforms = [transform for _, group, _ in kept for transform in group]
        return transforms, np.vstack([np.empty((0, len(rows))), *(x for *_, x in kept)])


def _build_basis(
    transforms: list[Transform], fit: IndexFit, target: _Rows, scale: float
) -> _PilotFit:
    """Return the basis, its posterior mean coefficients, and the residuals of `target`."""
    terms = fit.terms
    chosen = 2 + np.argsort(-fit.importance[2:], kind="stable")[:BASIS_SIZE]
    chosen = chosen[fit.importance[chosen] > _MIN_IMPORTANCE]
    weights = np.zeros((len(chosen), len(terms)))
    weights[np.arange(len(chosen)), chosen] = np.sqrt(fit.prior_variance[chosen])
    # Orthogonal to each other and to the arms' means, so that one-at-a-time updates mix.
    weights[:, :2] = -np.linalg.lstsq(terms[:2].T, (weights @ terms).T)[0].T
    columns = weights @ terms
    squares, directions = np.linalg.eigh(columns @ columns.T)
    directions *= np.sign(directions[np.abs(directions).argmax(axis=0), np.arange(len(chosen))])
    coefficients = directions.T @ columns @ target / (squares + fit.residual.var() + 1e-6)
    padding = BASIS_SIZE - len(chosen)
    weights = np.pad(directions.T @ weights, ((0, padding), (0, 0)))
    is_used = weights[:, 6:].reshape(3 * BASIS_SIZE, -1).any(axis=0) | (fit.model.beta != 0)
    in_index, in_effect, is_additive = fit.is_active[6:].reshape(3, -1)[:, is_used]
    basis = SmoothBasis(
        tuple(transform for transform, is_kept in zip(transforms, is_used, strict=True) if is_kept),
        replace(fit.model, beta=fit.model.beta[is_used]),
        scale * weights[:, np.concatenate([np.ones(6, bool), *[is_used] * 3])],
        has_contrast=bool(terms[1].any()),
        coupling=fit.coupling,
        is_selected=np.array(
            [in_index | is_additive, in_effect | (in_index & fit.is_active[[3, 5]].any())]
        ),
    )
    residual = target - directions @ coefficients @ columns
    residual -= np.linalg.lstsq(terms[:2].T, residual)[0] @ terms[:2]
    return _PilotFit(basis, np.pad(coefficients, (0, padding)), residual)
