"""The arguments that estimators share, as typed options, and their validation."""

from collections.abc import Container, Hashable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import pandas as pd

from bayescate.data.groups import Groups
from bayescate.data.schema import Schema
from bayescate.data.table import Names, Role, Roles, Table
from bayescate.data.values import Outcome, read_precisions
from bayescate.errors import InputError, check_count, check_flag, check_option, check_seed
from bayescate.kernels import Schedule
from bayescate.models.prior import ForestPrior
from bayescate.results.inputs import SAMPLERS, Inputs, Run
from bayescate.results.likelihood import AbstractLikelihood
from bayescate.trees import Features

_COLD_WARMUP = 1000
MAX_DRAWS = 1_000_000
_BAYESIAN_ROLES = {
    "precision": "weights=, for sampling weights; the errors allow for unequal noise anyway",
    "random_effects": "cluster=, for a group label",
}
_FREQUENTIST_ROLES = {
    "weights": "precision=, for inverse noise variances; a sampler takes no sampling weights",
    "cluster": "random_effects=, for a group label",
}


@dataclass(frozen=True, eq=False, kw_only=True)
class Options:
    """The arguments of a family of estimators, whose docstrings describe them.

    A field's default applies only to an estimator that lacks that parameter.
    """

    data: Table
    outcome: Role
    treatment: Role | None = None
    treated: Hashable | None = None
    continuous: bool | None = None
    covariates: Names | None = None
    categorical: Names | None = None
    moderators: Names | None = None
    propensity: Role | float | Mapping[object, Role | float] | None = None
    missing: str = "error"
    seed: int

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> Self:
        """Select the fields from an estimator's ``locals()``."""
        names = {field.name for field in fields(cls)} & arguments.keys()
        return cls(**{name: arguments[name] for name in names})


@dataclass(frozen=True, eq=False, kw_only=True)
class SamplerOptions(Options):
    """The arguments of the Bayesian estimators."""

    forest: ForestPrior | None = None
    prognostic: ForestPrior | None = None
    effect: ForestPrior | None = None
    coupled: bool | None = None
    smooth: bool = False
    likelihood: str = "normal"
    variance_forest: ForestPrior | bool = False
    random_effects: Role | None = None
    precision: Role | None = None
    max_bins: int | None = None
    sampler: str = "mcmc"
    chains: int | None = None
    sweeps: int | None = None
    warmup: int | None = None
    draws: int | None = None
    thin: int | None = None
    prior_only: bool = False
    progress: bool = False

    @property
    def noise_roles(self) -> dict[str, Role | None]:
        return {"random_effects": self.random_effects, "precision": self.precision}


@dataclass(frozen=True)
class Schedules:
    """A model's default schedules. Without its warm start, MCMC takes a longer warm-up."""

    gfr: Schedule
    warm_start: Schedule

    def resolve_run(self, options: SamplerOptions) -> Run:
        sampler = options.sampler
        check_option("sampler", sampler, list(SAMPLERS))
        if options.sweeps is not None and sampler != "warm_start":
            raise InputError(
                f"sweeps= sets a warm start, which sampler={sampler!r} lacks. Use warmup=."
            )
        default = self.gfr if sampler == "gfr" else self.warm_start
        if sampler == "mcmc":
            default = replace(default, sweeps=0, warmup=_COLD_WARMUP)
        if options.draws is not None:
            default = replace(default, thin=1)
        min_draws = 2 if options.chains == 1 else 1
        minimums = {"chains": 1, "sweeps": 0, "warmup": 0, "draws": min_draws, "thin": 1}
        for name, minimum in minimums.items():
            if (value := getattr(options, name)) is not None:
                check_count(name, value, minimum)
                default = replace(default, **{name: int(value)})
        if default.chains * default.draws > MAX_DRAWS:
            raise InputError(
                f"chains={default.chains} and draws={default.draws} would store over "
                f"{MAX_DRAWS:,} draws, the limit. Lower them; for longer chains, raise thin."
            )
        if default.warmup + default.draws * default.thin + default.sweeps >= 2**31:
            raise InputError("A chain takes under 2**31 steps. Lower warmup, draws or thin.")
        check_seed(options.seed)
        check_flag("prior_only", options.prior_only)
        return Run(sampler, default, options.seed, bool(options.prior_only))


def get_role_alternatives(options: Container[str]) -> dict[str, str]:
    """Return the alternative to each role that an estimator with these options lacks."""
    if "weights" in options:
        return _BAYESIAN_ROLES
    if "random_effects" in options:
        return _FREQUENTIST_ROLES
    by_sampler = dict.fromkeys(["random_effects", "precision"], "bart_rdd")
    return dict.fromkeys(_FREQUENTIST_ROLES, "local_polynomial") | by_sampler


def gather_inputs(
    roles: Roles,
    likelihood: AbstractLikelihood,
    outcome: Outcome,
    schema: Schema,
    features: Features,
    run: Run,
    variance_forest: ForestPrior | bool,
) -> Inputs:
    """Add the optional roles, and check that the likelihood supports them."""
    if not isinstance(variance_forest, ForestPrior):
        check_flag("variance_forest", variance_forest)
    inputs = Inputs(
        likelihood, outcome, roles.covariates, schema, features, run, dropped=roles.dropped
    )
    labels: pd.Series | None = roles.values.get("random_effects")
    if labels is not None:
        groups = Groups.from_series(labels)
        inputs = replace(inputs, groups=groups, group=groups.encode(labels))
    if "precision" in roles.values:
        precision = read_precisions(roles.values["precision"])
        # So scaled, the average noise variance is sigma squared, which its prior is set for.
        inputs = replace(inputs, precision=precision * (1 / precision).mean())
    if not likelihood.is_location_scale and (variance_forest or inputs.precision is not None):
        raise InputError(
            "Under this likelihood the noise is fixed by the mean, so precision= and "
            "variance_forest= cannot apply. Leave them out, or pass likelihood='normal'."
        )
    return inputs
