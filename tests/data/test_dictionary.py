"""The basis expansion of the covariates."""

import numpy as np
import pandas as pd

from bayescate.data.dictionary import Dictionary
from bayescate.data.regressors import Regressors


def test_the_dictionary_is_finite_and_standardised_on_degenerate_columns():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "constant": 3.0,
            "all_missing": np.nan,
            "single_true": np.arange(2000) == 7,
            "zeros": rng.lognormal(0, 2, 2000) * (rng.random(2000) < 0.03),
            "with_missing": np.where(rng.random(2000) < 0.2, np.nan, 1e9 + rng.normal(size=2000)),
            "flag": np.where(rng.random(2000) < 0.5, np.nan, 1),
            "timestamp": pd.Timestamp("2020-01-01")
            + pd.to_timedelta(rng.integers(0, 60, 2000), "s"),
            "label": rng.choice(list("abc"), 2000),
            "single": "a",
        }
    )
    dictionary = Dictionary.from_schema(Regressors.from_table(frame, frame, None).schema, frame)
    columns = dictionary.encode(frame)
    assert dictionary.has_products
    assert columns.shape[1] == len(dictionary.loadings) == dictionary.parents.shape[1]
    base_columns = np.flatnonzero((dictionary.parents == np.arange(columns.shape[1])).all(axis=0))
    assert (
        0.5
        < columns[:, base_columns].std(axis=0).min()
        < columns[:, base_columns].std(axis=0).max()
        < 1.01
    )
    assert np.isfinite(columns).all()
    np.testing.assert_allclose(dictionary.encode(frame[5:6]), columns[5:6], atol=1e-12)
