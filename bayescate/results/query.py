"""The options of a question to a causal fit, which mean the same in every estimator."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from bayescate.data.table import Role
from bayescate.errors import InputError, check_flag, check_number, check_option
from bayescate.inference.populations import TARGETS
from bayescate.learners.averages import COVARIANCE_TYPES

_REQUIREMENTS = {
    "population": "needs a Bayesian estimator; the others estimate only population averages",
    "scale": "needs a Bayesian estimator, two arms and no negative outcome",
    "errors": "applies only to standard errors that are computed from influence scores",
    "method": "needs a frequentist estimator; posterior draws are smoothed by a spline",
    "bandwidth": "needs method='kernel', and a frequentist estimator",
    "propensity": "applies only to a fit of bcf or xbcf that was given its propensity score",
    "random_effects": "cannot be used, since this fit has no random effects",
}


@dataclass(frozen=True, eq=False)
class Query:
    """Validated options, each as documented in `CausalFit`."""

    target: str = "all"
    level: float = 0.95
    arm: Hashable | None = None
    population: bool = True
    scale: str = "difference"
    errors: str | None = None
    method: str = "spline"
    at: Sequence[float] | None = None
    uniform: bool = True
    knots: int | None = None
    bandwidth: float | None = None
    propensity: Role | float | None = None
    random_effects: Role | None = None

    def __post_init__(self) -> None:
        check_option("target", self.target, list(TARGETS))
        check_number("level", self.level, 0, 1)
        check_flag("population", self.population)
        check_option("scale", self.scale, ["difference", "ratio"])
        check_option("method", self.method, ["spline", "kernel"])
        check_flag("uniform", self.uniform)
        if self.errors is not None:
            check_option("errors", self.errors, COVARIANCE_TYPES)

    def reject_options(self, *names: str) -> None:
        """Raise `InputError` if one of these options differs from its default."""
        for name in names:
            value, default = getattr(self, name), getattr(Query, name)
            if value is not None and (default is None or value != default):
                value_text = repr(value) if isinstance(value, str | int | float) else ""
                raise InputError(f"{name}={value_text} {_REQUIREMENTS[name]}. Omit {name}=.")
