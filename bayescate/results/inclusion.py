"""Variable importance in a Bayesian fit, from its forests' splits and its smooth terms."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from jax.tree_util import Partial
from jaxtyping import Float

from bayescate.kernels.linear import GroupDraw
from bayescate.results.inputs import Inputs
from bayescate.results.likelihood import FittedModel
from bayescate.results.smooth_basis import SMOOTH, SmoothBasis
from bayescate.results.surface import PosteriorFunction
from bayescate.results.terms import Chunk
from bayescate.trees.stored import StoredForest

_MAX_ROWS = 512
# The order of the smooth terms beside each forest: 0 for their level, and 1 for their slope.
_ORDERS = {"mean": 0, "prognostic": 0, "effect": 1}


def tabulate_inclusion(
    inputs: Inputs, forests: Mapping[str, StoredForest], model: FittedModel
) -> pd.DataFrame:
    start, columns = len(inputs.schema.leading_widths), dict[str, np.ndarray]()
    for name, forest in forests.items():
        counts = forest.count_splits(inputs.features.num_features)
        shares = (counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)).mean(axis=0)
        probability = (counts > 0).mean(axis=0)
        basis, order = inputs.smooth_basis, _ORDERS.get(name)
        if basis is not None and order is not None:
            smooth_shares = _compute_smooth_shares(basis, inputs, model, order)
            shares = (1 - smooth_shares.sum()) * shares + np.pad(smooth_shares, (start, 0))
            probability[start:][basis.list_selected_covariates(order)] = 1
        columns |= {f"{name}_share": shares, f"{name}_probability": probability}
    names = inputs.covariates.columns
    return pd.DataFrame(columns).iloc[inputs.schema.get_feature_indices(names)].set_axis(names)


def _compute_smooth_shares(
    basis: SmoothBasis, inputs: Inputs, model: FittedModel, order: int
) -> Float[np.ndarray, " covariates"]:
    """Divide the smooth terms' share of the variance by how much each covariate changes them."""
    codings, row_count = inputs.schema.covariates, len(inputs.covariates)
    rows = np.linspace(0, row_count - 1, min(row_count, _MAX_ROWS)).astype(int)
    frame = inputs.covariates.iloc[rows]
    coefficients, changes = model.terms[SMOOTH].mean(axis=0), np.zeros(len(codings))
    smooth = coefficients @ basis.evaluate(codings, frame)[order]
    for index in {transform.covariate_index for transform in basis.transforms}:
        frozen = coefficients @ basis.freeze_covariate(index).evaluate(codings, frame)[order]
        changes[index] = np.var(smooth - frozen)

    terms = tuple(t for t in model.predictors[0] if not isinstance(t.source, GroupDraw))
    level, shifted = (
        PosteriorFunction(terms, model.rows.take(rows), 1, Partial(Chunk.mean, contrast=contrast))
        for contrast in (0.0, 1.0)
    )
    total = shifted.compute_mean() - level.compute_mean() if order else level.compute_mean()
    share = smooth.var() / (smooth.var() + np.var(total - smooth) + 1e-30)
    return share * changes / (changes.sum() or 1)
