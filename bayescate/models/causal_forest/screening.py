"""Selection of the main effects and the interactions that a bias correction may use."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from bayescate.data.columns import (
    ColumnCoding,
    ColumnSource,
    OrderedColumn,
    iterate_coded_columns,
)
from bayescate.learners.spike_and_slab import Group, fit_spike_and_slab
from bayescate.models.causal_forest.basis import EffectBasis, Term
from bayescate.models.causal_forest.covariates import Covariate, WeightedEffects, tabulate_covariate
from bayescate.models.causal_forest.interactions import InteractionTests
from bayescate.runtime import strategy
from bayescate.runtime.threads import map_in_threads

_MAX_COVARIATES, _MAX_MAIN_COLUMNS = 24, 400
# The size of the matrix whose products are tested for interactions.
_MAX_TESTED_ROWS, _MAX_TESTED_COLUMNS = 20_000, 600
# About the number of independent locations in which a search for a step can find noise.
_STEP_LOCATIONS = 10
# Beyond this number of ordered covariates, there is no group of all their linear terms.
_MAX_DENSE_COLUMNS = 100

_Groups = list[tuple[str, Term]]


class Selection(NamedTuple):
    """A basis, the family of each of its terms, and the number of omitted groups by family."""

    basis: EffectBasis
    families: list[str]
    omitted_counts: Counter[str]

    def list_groups(self) -> list[tuple[slice, str]]:
        """List each group's columns and family. The adjacent "dense" terms form one group."""
        terms = list(zip(self.basis.slices, self.families, strict=True))
        dense = [columns for columns, family in terms if family == "dense"]
        merged = [(slice(dense[0].start, dense[-1].stop), "dense")] if dense else []
        # Updated first, that group would absorb a sparse effect and keep it.
        return [term for term in terms if term[1] != "dense"] + merged


def select_basis(
    codings: Sequence[ColumnCoding],
    frame: ColumnSource,
    effects: WeightedEffects,
    generator: np.random.Generator,
) -> Selection:
    """Screen the main effects by score tests, and then the interactions by tests on residuals."""
    tabulated = map_in_threads(
        lambda pair: tabulate_covariate(*pair, effects),
        zip(codings, iterate_coded_columns(codings, frame), strict=True),
        strategy.get_numpy_thread_count(len(frame)),
    )
    covariates = sorted(filter(None, tabulated), key=lambda each: -each.evidence)
    widths = [sum(table.shape[1] for _, table in each.tables.main_effects) for each in covariates]
    main_count = min(_MAX_COVARIATES, sum(np.cumsum(widths) <= _MAX_MAIN_COLUMNS))
    omitted_counts = Counter(
        family for each in covariates[main_count:] for family, _ in each.tables.main_effects
    )
    omitted_counts["step"] += _STEP_LOCATIONS * len(covariates)
    selection = _build_selection(
        covariates, _list_main_effects(covariates[:main_count]), omitted_counts
    )
    if len(covariates) < 2:
        return selection

    rows = generator.permutation(len(frame))[:_MAX_TESTED_ROWS]
    bins = np.array([each.bins[rows] for each in covariates[:main_count]])
    sample = effects._replace(weight=effects.weight[rows], score=effects.score[rows])
    residuals, ranking = _fit_main_effects(selection, bins, sample)
    # A covariate can interact without having a main effect, so more of them are tested.
    covariates[:main_count] = [covariates[index] for index in ranking]
    widths = [each.tables.factors[1].shape[1] for each in covariates]
    tested = covariates[: sum(np.cumsum(widths) <= _MAX_TESTED_COLUMNS)]
    tests = InteractionTests(tested, rows, residuals)
    pairs = tests.find_significant_pairs()
    for first, second in pairs:
        # The second covariate's steps can reveal those of the first.
        for index, partner_index in ((first, second), (second, first), (first, second)):
            tested[index] = _add_conditional_steps(tests, index, partner_index, frame, effects)
    covariates[: len(tested)] = tested
    groups, omitted_families = tests.select_groups(pairs)
    groups = _list_main_effects(covariates[:main_count]) + groups + _list_dense_terms(covariates)
    return _build_selection(covariates, groups, omitted_counts + Counter(omitted_families))


def _list_main_effects(covariates: Sequence[Covariate]) -> _Groups:
    groups: _Groups = [
        (family, ((index, table),))
        for index, covariate in enumerate(covariates)
        for family, table in covariate.tables.main_effects
    ]
    # Steps come first, so that smooth terms do not start by absorbing them.
    return sorted(groups, key=lambda group: group[0] != "step")


def _list_dense_terms(covariates: Sequence[Covariate]) -> _Groups:
    """List linear terms that enter together, since weak moderators are not detected singly.

    They are not screened, because the selected terms' noise would pass for a joint signal.
    """
    groups: _Groups = [
        ("dense", ((index, covariate.tables.factors[1][:, :1]),))
        for index, covariate in enumerate(covariates)
        if isinstance(covariate.coding, OrderedColumn)
    ]
    return groups if 1 < len(groups) <= _MAX_DENSE_COLUMNS else []


def _build_selection(
    covariates: Sequence[Covariate], groups: _Groups, omitted_counts: Counter[str]
) -> Selection:
    """Keep only the `covariates` that `groups` use, in the same order."""
    used = sorted({index for _, term in groups for index, _ in term})
    terms = (tuple((used.index(index), table) for index, table in term) for _, term in groups)
    basis = EffectBasis(tuple(covariates[index].coding for index in used), tuple(terms))
    return Selection(basis, [family for family, _ in groups], omitted_counts)


def _fit_main_effects(
    selection: Selection, bins: Int[np.ndarray, "covariates rows"], effects: WeightedEffects
) -> tuple[WeightedEffects, Int[np.ndarray, " covariates"]]:
    """Return the residuals, and the covariates' indices in decreasing order of relevance."""
    basis, _, omitted_counts = selection
    columns, dispersion = basis.evaluate(bins), effects.compute_dispersion()
    weighted = columns * np.sqrt(effects.weight[:, None])
    gram, products = weighted.T @ weighted, effects.score @ columns
    groups = [Group(*pair, dispersion) for pair in selection.list_groups()]
    mean = fit_spike_and_slab(gram[None], products[None, None], groups, omitted_counts).mean[0, 0]
    residuals = effects._replace(score=effects.score - effects.weight * (columns @ mean))
    return residuals, basis.rank_covariates(mean**2 * gram.diagonal())


def _add_conditional_steps(
    tests: InteractionTests,
    index: int,
    partner_index: int,
    frame: ColumnSource,
    effects: WeightedEffects,
) -> Covariate:
    """Tabulate the covariate at `index` again, with any steps in its interaction."""
    covariate = tests.covariates[index]
    if not isinstance(covariate.coding, OrderedColumn):
        return covariate
    (values,) = iterate_coded_columns([covariate.coding], frame)
    if steps := tests.find_conditional_steps(index, partner_index, values[tests.rows]):
        steps = [*covariate.steps, *steps]
        return tabulate_covariate(covariate.coding, values, effects, steps) or covariate
    return covariate
