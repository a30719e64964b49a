"""What every Bayesian fit stores and reports."""

import abc
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from jaxtyping import Bool

from bayescate.data.columns import get_categorical_names
from bayescate.data.missing import expand_row_mask, summarise_dropped_rows
from bayescate.data.reported import ReportedRows
from bayescate.errors import InputError, check_option, format_values
from bayescate.kernels.forest import ForestDraw
from bayescate.results.base import Fit
from bayescate.results.diagnostics import (
    MAX_AVERAGE_R_HAT,
    MAX_ROW_R_HAT,
    Draws,
    compute_r_hat,
    select_percentile_draws,
    tabulate_diagnostics,
)
from bayescate.results.effect import Effect
from bayescate.results.export import build_inference_data
from bayescate.results.inclusion import tabulate_inclusion
from bayescate.results.inputs import Inputs
from bayescate.results.likelihood import FittedModel, select_part_draws
from bayescate.results.plot_data import ImportanceData
from bayescate.results.smooth_basis import SMOOTH
from bayescate.results.summary import Summary
from bayescate.results.surface import PosteriorFunction
from bayescate.results.terms import Rows, Term, build_group_terms
from bayescate.results.training_data import TrainingData

_MAX_EXPORTED_VALUES = 20_000_000


@dataclass(frozen=True, eq=False, repr=False)
class PosteriorFit(Fit):
    """The stored draws and the report of a Bayesian fit. It evaluates its trees on demand.

    Attributes
    ----------
    method : str
        The model's name in the summary.
    terms : mapping
        Each term's draws by name, on the standardised scale, with the chains concatenated.
    info : mapping
        The kernels' diagnostics for the same iterations.

    Examples
    --------
    >>> import bayescate as bc
    >>> sample = bc.simulate.hahn_murray_carvalho(1000)
    >>> fit = bc.bcf(sample.data, **sample.roles, progress=False)
    >>> shares = fit.inclusion()["effect_share"]
    >>> "ate" in fit.to_inference_data()["posterior"]
    True
    """

    method: str
    inputs: Inputs
    terms: Mapping[str, Any]
    info: Mapping[str, Mapping[str, np.ndarray]]

    _row_quantity: ClassVar[str]

    @property
    def forests(self) -> dict[str, Any]:
        """The stored trees of each forest, by name."""
        return {
            name: term.trees for name, term in self.terms.items() if isinstance(term, ForestDraw)
        }

    @property
    def capped_trees(self) -> int:
        """The number of stored trees that stopped growing at `max_leaves`."""
        return self._sum_diagnostic("capped_trees")

    @property
    def warnings(self) -> tuple[str, ...]:
        """The warning messages, including any about convergence."""
        messages, run = [], self.inputs.run
        trees = sum(forest.num_draws * forest.num_trees for forest in self.forests.values())
        if self.capped_trees:
            messages.append(
                f"{self.capped_trees:,} of {trees:,} stored trees stopped growing at max_leaves. "
                "Raise it, or the number of trees, in ForestPrior."
            )
        any_split = self._sum_diagnostic("leaves") > trees
        if self.forests and self.inputs.schema.covariates and not any_split:
            messages.append(
                "No tree split, so the covariates have no influence on this fit. Check that they "
                "vary, and that min_leaf is below half the number of rows."
            )
        if run.schedule.chains > 1 and not run.prior_only and (evidence := self._high_r_hats):
            messages.append(
                f"The chains have not converged: R-hat is {' and '.join(evidence)}. The intervals "
                "pool the chains, but may be unreliable. Raise chains, warmup and thin."
            )
        return tuple(messages)

    def summary(self) -> Summary:
        """Report the estimand, the settings, the main estimates and convergence diagnostics.

        Returns
        -------
        Summary
        """
        inputs = self.inputs
        forests = [
            f"{name}: {forest.num_trees} trees, {1 + forest.num_branches.mean():.1f} "
            f"leaves on average, {1 + forest.num_branches.max()} at most"
            for name, forest in self.forests.items()
        ]
        facts = self._list_facts() | summarise_dropped_rows(inputs.dropped)
        facts["Covariates"] = format_values(inputs.covariates.columns.tolist(), 10) or "none"
        if inputs.groups is not None:
            facts["Groups"] = f"{len(inputs.groups.labels):,}, with random effects"
        facts["Likelihood"] = inputs.likelihood.describe_distribution(self._fitted_model)
        if inputs.likelihood_reason is not None:
            facts["Likelihood"] += f"; chosen because {inputs.likelihood_reason}"
        if forests:
            facts["Forests"] = "; ".join(forests)
        if inputs.smooth_basis is not None:
            facts["Smooth terms"] = inputs.smooth_basis.describe_terms(inputs.schema.covariates)
        facts["Sampler"] = str(inputs.run)
        note = (
            f"{'Prior' if inputs.run.prior_only else 'Posterior'} means and 95% equal-tailed "
            f"credible intervals. {self._row_quantity}_p05 to _p95 are single rows, at those "
            "percentiles of the estimates."
        )
        if inputs.run.sampler == "gfr":
            note += (
                " Grow-from-root approximates the posterior, so r_hat and ess show only whether "
                "its chains are stable."
            )
        name = inputs.outcome.name
        kind = " prior" if inputs.run.prior_only else " fit"
        title = self.method + kind + ("" if name is None else f" of {name}")
        table = tabulate_diagnostics(self._scalars | self._row_draws, self._r_hats)
        return Summary(title, facts, table, note, self.warnings)

    def inclusion(self) -> pd.DataFrame:
        """Compute variable importance: how much each forest uses each covariate.

        Returns
        -------
        pandas.DataFrame
            For a forest f, "f_share" is the covariate's mean share of the splits, and
            "f_probability" the share of draws that split on it at all. A propensity score or a
            running variable counts in the shares, but has no row. Smooth terms count in
            proportion to their variance, and a covariate that they select has probability 1.
        """
        if not self.forests:
            raise InputError("This fit has no forest.")
        return tabulate_inclusion(self.inputs, self.forests, self._fitted_model)

    def random_effects(self, on: str = "intercept", *, level: float = 0.95) -> Effect:
        """Estimate each group's deviation from the mean of all groups.

        Parameters
        ----------
        on : {"intercept", "effect"}, default "intercept"
            The deviation in the outcome, or in the treatment effect.
        level : float, default 0.95
            The probability of each interval.

        Returns
        -------
        Effect
            Indexed by group. It is on the scale of the linear predictor: for a hurdle, that of
            the nonzero values.
        """
        if self.inputs.groups is None:
            raise InputError("This fit has no random effects. Fit with random_effects=.")
        check_option("on", on, ["intercept", "effect"])
        if f"group_{on}" not in self.terms:
            raise InputError("on='effect' needs a treatment that varies within some groups.")
        effects, mean, _ = self.terms[f"group_{on}"]
        draws = self._split_chains(effects - mean[:, None]) * self._get_group_unit(on)
        return Effect.from_draws(draws, self.inputs.groups.labels, f"Random {on}", level)

    def to_inference_data(
        self, log_likelihood: bool | None = None, posterior_predictive: bool | None = None
    ) -> Any:
        """Export the draws for ArviZ.

        Parameters
        ----------
        log_likelihood, posterior_predictive : bool, optional
            Whether to include these groups, which hold a value for every draw and row. By
            default they are included up to 20 million values.

        Returns
        -------
        xarray.DataTree
            It also has posterior, sample_stats and observed_data. A `prior_only` fit has prior and
            prior_predictive groups instead.
        """
        inputs, schedule = self.inputs, self.inputs.run.schedule
        outcome, prior_only = inputs.outcome.values, inputs.run.prior_only
        is_small = schedule.chains * schedule.draws * len(outcome) <= _MAX_EXPORTED_VALUES
        has_log_likelihood = (
            (is_small and not prior_only) if log_likelihood is None else log_likelihood
        )
        has_predictive = is_small if posterior_predictive is None else posterior_predictive
        stage, by_row = "prior" if prior_only else "posterior", {}
        likelihood, model = inputs.likelihood, self._fitted_model
        if has_log_likelihood:
            by_row["log_likelihood"] = likelihood.compute_log_density(model)
        if has_predictive:
            generator = np.random.default_rng(np.random.SeedSequence(inputs.run.seed).spawn(1)[0])
            by_row[f"{stage}_predictive"] = likelihood.simulate_outcomes(model, generator)
        scalars = {name: draws.copy() for name, draws in self._scalars.items()}
        by_draw = {
            stage: scalars,
            "sample_stats_prior" if prior_only else "sample_stats": self._collect_sample_stats(),
        }
        return build_inference_data(by_draw, by_row, outcome, inputs.covariates.index)

    def get_importance_data(self) -> ImportanceData:
        table = self.inclusion().filter(regex="_share$")
        table = table.rename(columns=lambda name: name.removesuffix("_share").capitalize())
        return ImportanceData(table[sorted(table, key=lambda name: name != "Effect")])

    @abc.abstractmethod
    def _list_facts(self) -> dict[str, str]: ...

    @abc.abstractmethod
    def _build_model_terms(self, part_index: int) -> tuple[Term, ...]:
        """The terms of one part's linear predictor, except for the random effects."""

    @abc.abstractmethod
    def _draw_estimates(self) -> dict[str, Draws]:
        """The main scalar quantities, in the outcome's units."""

    @abc.abstractmethod
    def _build_row_function(self) -> PosteriorFunction:
        """The main quantity at the rows for which it is reported."""

    @property
    def _fitted_rows(self) -> Rows:
        return self.inputs.rows

    def _build_smooth_terms(self, part_index: int) -> tuple[Term, ...]:
        basis = self.inputs.list_parts()[part_index].smooth_basis
        return () if basis is None else basis.build_terms(self.terms[SMOOTH])

    @cached_property
    def _fitted_model(self) -> FittedModel:
        inputs, chains = self.inputs, self.inputs.run.schedule.chains
        predictors = tuple(
            self._build_model_terms(index) + build_group_terms(select_part_draws(self.terms, index))
            for index in range(len(inputs.list_parts()))
        )
        return FittedModel(
            inputs.outcome, self.terms, predictors, chains, self._fitted_rows, inputs.precision
        )

    @cached_property
    def _scalars(self) -> dict[str, Draws]:
        standard_deviations = {
            f"group_{on}_sd": self._split_chains(self.terms[f"group_{on}"].standard_deviation)
            * self._get_group_unit(on)
            for on in ("intercept", "effect")
            if f"group_{on}" in self.terms
        }
        parameters = self.inputs.likelihood.summarize_parameters(self._fitted_model)
        return self._draw_estimates() | parameters | standard_deviations

    @cached_property
    def _row_draws(self) -> dict[str, Draws]:
        return select_percentile_draws(self._build_row_function(), self._row_quantity)

    @cached_property
    def _r_hats(self) -> dict[str, float]:
        return {k: compute_r_hat(draws) for k, draws in (self._scalars | self._row_draws).items()}

    @cached_property
    def _high_r_hats(self) -> list[str]:
        evidence = []
        if self._row_quantity == "cate" and (value := self._r_hats["ate"]) > MAX_AVERAGE_R_HAT:
            evidence.append(f"{value:.2f} for the average effect")
        # A constant row has no R-hat, and counts as converged.
        r_hats = np.fmax([self._r_hats[name] for name in self._row_draws], 1)
        if (median := np.median(r_hats)) > MAX_ROW_R_HAT:
            evidence.append(f"{median:.2f} for the median row")
        return evidence

    def _select_reported_rows(
        self,
        covariates: pd.DataFrame,
        is_reported: Bool[np.ndarray, " rows"],
        treated: Bool[np.ndarray, " reported"] | None,
    ) -> ReportedRows:
        """`covariates` holds every complete row. `treated` is None if there are no arms."""
        passed = expand_row_mask(self.inputs.dropped, covariates, is_reported)
        arms: dict[Hashable, Any] = (
            {} if treated is None else {"control": ~treated, "treated": treated}
        )
        return ReportedRows(*passed, get_categorical_names(self.inputs.schema.covariates), arms)

    def _build_training_data(self, roles: dict[str, pd.Series], **options: object) -> TrainingData:
        """Add the roles and options of every Bayesian estimator to a model's own."""
        inputs, index = self.inputs, self.inputs.covariates.index
        roles["outcome"] = pd.Series(inputs.outcome.values, index, name=inputs.outcome.name)
        if inputs.groups is not None and inputs.group is not None:
            roles["cluster"] = inputs.groups.labels.take(inputs.group).to_series(index)
        options["categorical"] = get_categorical_names(inputs.schema.covariates)
        return TrainingData(inputs.covariates, roles, options)

    def _get_group_unit(self, on: str) -> np.float64:
        return np.float64(self.inputs.likelihood.get_predictor_unit(self.inputs.outcome))

    def _build_means(self, rows: Rows) -> PosteriorFunction:
        return self.inputs.likelihood.build_mean_function(self._fitted_model, rows)

    def _estimate_noise(self, index: pd.Index, rows: Rows, level: float) -> Effect:
        likelihood = self.inputs.likelihood
        noise = likelihood.build_noise_function(self._fitted_model, rows)
        return noise.summarize_rows(index, likelihood.noise_name, level)

    def _collect_sample_stats(self) -> dict[str, np.ndarray]:
        stats = {}
        for name in self.forests:
            stats[f"{name}_leaf_variance"] = self._split_chains(
                self.terms[name].leaf_variance[:, 0]
            )
            stats |= {f"{name}_{key}": self._split_chains(v) for key, v in self.info[name].items()}
        # These coefficients are not identified apart from the forests, so the summary omits them.
        for name in ("a", "b", "c"):
            columns = self.terms[name].T if name in self.terms else ()
            for index, draws in enumerate(columns):
                stats[f"{name}{index}" if len(columns) > 1 else name] = self._split_chains(draws)
        return stats

    def _split_chains(self, draws: np.ndarray) -> np.ndarray:
        return draws.reshape(self.inputs.run.schedule.chains, -1, *draws.shape[1:]).copy()

    def _sum_diagnostic(self, diagnostic: str) -> int:
        return sum(int(np.sum(self.info[name].get(diagnostic, 0))) for name in self.forests)
