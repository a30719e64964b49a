"""Normal noise, whose variance may depend on the arm, the zone, known precisions and a forest."""

from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Float

from bayescate.results.diagnostics import Draws
from bayescate.results.likelihood import AbstractLikelihood, FittedModel, RowDraws
from bayescate.results.namespace import get_namespace
from bayescate.results.surface import PosteriorFunction
from bayescate.results.terms import ZONES, Chunk, Rows, Term, Values
from bayescate.runtime.stored_classes import store_as


class AbstractLocationScaleLikelihood(AbstractLikelihood):
    """The outcome is the linear predictor plus sigma times noise of a fixed distribution."""

    has_noise_scale = True
    is_location_scale = True

    @property
    def has_identity_link(self) -> bool:
        return True

    def build_noise_function(self, model: FittedModel, rows: Rows) -> PosteriorFunction:
        return build_sigma_function(model, rows)

    def compute_location_draws(self, model: FittedModel) -> RowDraws:
        """Return the centre of the noise at the fitted rows."""
        return super().build_mean_function(model, model.rows).compute_draws()

    def summarize_parameters(self, model: FittedModel) -> dict[str, Draws]:
        """Return the root mean square of sigma by arm; with zones, that of the near zones."""
        is_by_arm = _varies_by_arm(model)
        variance = _get_variances(model)[:, :2].astype(float)
        variance = variance.reshape(model.chains, -1, 1 + is_by_arm)
        if "variance" in model.terms:
            arm = np.zeros(model.rows.features.num_rows, int)
            if is_by_arm:
                arm[np.asarray(model.rows.contrast) > 0] = 1
            by_row = replace(build_sigma_function(model, model.rows), read=_read_variance, scale=1)
            (variance,) = by_row.compute_averages(arm, np.ones(len(arm)))
        names = ["sigma_control", "sigma_treated"] if is_by_arm else ["sigma"]
        return {name: model.outcome.scale * variance[..., k] ** 0.5 for k, name in enumerate(names)}


@store_as("normal_likelihood")
@dataclass(frozen=True)
class NormalLikelihood(AbstractLocationScaleLikelihood):
    """``y ~ Normal(predictor, sigma)``."""

    has_equal_precision = True

    def describe_distribution(self, model: FittedModel) -> str:
        return f"normal{describe_variance(model)}"

    def compute_log_density(self, model: FittedModel) -> RowDraws:
        sigma = compute_sigma_draws(model)
        error = (model.outcome.values - self.compute_location_draws(model)) / sigma
        return -(error**2 + np.log(2 * np.pi)) / 2 - np.log(sigma)

    def simulate_outcomes(self, model: FittedModel, generator: np.random.Generator) -> RowDraws:
        return generator.normal(self.compute_location_draws(model), compute_sigma_draws(model))


def describe_variance(model: FittedModel) -> str:
    """Return a clause that lists what sigma depends on, or nothing if it is constant."""
    is_present = {
        "the arm": _varies_by_arm(model),
        "nearness to the cutoff": ZONES in model.rows.columns,
        "known precisions": model.precision is not None,
        "a forest": "variance" in model.terms,
    }
    sources = ", ".join(source for source in is_present if is_present[source])
    return f", with a variance set by {sources}" if sources else ""


def build_sigma_function(model: FittedModel, rows: Rows) -> PosteriorFunction:
    """Return sigma at `rows`, without the known precisions."""
    logs = np.log(_get_variances(model))
    by_arm = logs[:, :2]
    slope = np.diff(by_arm) if _varies_by_arm(model) else None
    terms = [Term(None, by_arm.mean(axis=1, keepdims=True), slope)]
    if ZONES in rows.columns:
        # Relative to the near zones, so that a row at the cutoff has a sigma in each arm.
        terms.append(Term(logs - np.tile(by_arm, 2), basis=ZONES))
    if "variance" in model.terms:
        terms.append(Term(model.terms["variance"].trees))
    return PosteriorFunction(tuple(terms), rows, model.chains, _read_sigma, model.outcome.scale)


def compute_sigma_draws(model: FittedModel) -> RowDraws:
    """Return sigma at the fitted rows, with the known precisions."""
    sigma = build_sigma_function(model, model.rows).compute_draws()
    return sigma if model.precision is None else sigma / np.sqrt(model.precision)


def _get_variances(model: FittedModel) -> Float[np.ndarray, "draws groups"]:
    return model.terms["noise"] * model.terms.get("common_noise", 1)


def _varies_by_arm(model: FittedModel) -> bool:
    return bool(model.terms["noise"].shape[1] > 1)


def _read_variance(chunk: Chunk) -> Values:
    log_variance = chunk.mean()
    return get_namespace(log_variance).exp(log_variance)


def _read_sigma(chunk: Chunk, contrast: float | None = None) -> Values:
    log_variance = chunk.mean(contrast)
    return get_namespace(log_variance).exp(log_variance / 2)
