"""Leaf models: sufficient statistics, split gains, and posterior draws of leaf values."""

import abc
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from bayescate.trees.stream import Stream

Sums = Float[Array, "statistics *nodes"]
_Vector = list[Float[Array, "*nodes"]]
_LowerTriangle = list[_Vector]


class AbstractScore(eqx.Module):
    """Scores splits from sums of row statistics."""

    @abc.abstractmethod
    def compute_gain(self, left: Sums, right: Sums, parent: Sums) -> Float[Array, "*nodes"]:
        """Return the score of the two children minus that of their parent."""

    @abc.abstractmethod
    def compute_level_key(self, sums: Sums, parent: Sums) -> Float[Array, "*nodes"]:
        """Return a key that sorts a categorical feature's levels so that similar ones adjoin."""


class AbstractLeaf(AbstractScore):
    """A conjugate prior for leaf coefficients, whose gain is a log Bayes factor."""

    variance: eqx.AbstractVar[Float[Array, " basis"]]

    @abc.abstractmethod
    def draw_noise(self, stream: Stream, num_nodes: int) -> Any:
        """Draw the random inputs of `draw_coefficients` that do not depend on the sums."""

    def condition_noise(self, noise: Any, sums: Sums) -> Float[Array, "basis nodes"]:
        """Complete `noise`; `sums` may lack the leading statistics, which need the residual."""
        return noise

    @abc.abstractmethod
    def draw_coefficients(
        self, sums: Sums, noise: Float[Array, " basis *nodes"]
    ) -> Float[Array, "*nodes basis"]:
        """Draw each node's coefficients from their posterior."""

    @abc.abstractmethod
    def compute_squares(self, value: Float[Array, "*nodes basis"]) -> Float[Array, "*nodes basis"]:
        """Return q in a coefficient's log prior, ``-(q / variance + log variance) / 2``."""

    def compute_log_remainder(self) -> Float[Array, " basis"] | None:
        """Return the other terms of the log prior that depend on the variance, or None."""
        return None


class GaussianLeaf(AbstractLeaf):
    r"""Leaf coefficients with independent centred normal priors; a scalar leaf has one.

    For residual :math:`r`, basis :math:`b` and row precision :math:`w`, a node sums
    :math:`S = \sum w b r` and :math:`P = \sum w b b'`. With :math:`A = V^{-1} + P`, its
    coefficients are :math:`N(A^{-1} S, A^{-1})` and its log evidence is
    :math:`(S' A^{-1} S - \log\det VA) / 2`.

    The matrix algebra is unrolled over the basis, so that it vectorises over candidate splits.
    """

    variance: Float[Array, " basis"]

    @staticmethod
    def compute_row_statistics(
        weighted_residual: Float[Array, " rows"],
        precision: Float[Array, " rows"],
        basis: Float[Array, "basis rows"],
    ) -> list[Float[Array, " rows"]]:
        """Return each row's terms of S, then of P's lower triangle, given w r and w."""
        pairs = [basis[i] * basis[j] for i in range(len(basis)) for j in range(i + 1)]
        return [weighted_residual * column for column in basis] + [precision * b for b in pairs]

    def compute_gain(self, left: Sums, right: Sums, parent: Sums) -> Float[Array, "*nodes"]:
        # Expanded around the parent's mean: a difference of evidences cancels badly in float32.
        posterior = self._compute_posterior(parent)
        mean = posterior.compute_mean()
        children = self._compute_posterior(left), self._compute_posterior(right)
        gain = sum(child.compute_squared_distance(mean) for child in children)
        for i, variance in enumerate(self.variance):
            pivot_ratio = children[0].pivots[i] * (
                children[1].pivots[i] * (variance / posterior.pivots[i])
            )
            gain -= mean[i] ** 2 / variance + jnp.log(pivot_ratio)
        return jnp.asarray(gain) / 2

    def compute_level_key(self, sums: Sums, parent: Sums) -> Float[Array, "*nodes"]:
        level = self._compute_posterior(sums)
        return (
            level.information[0]
            - level.precision[0][0] * self._compute_posterior(parent).compute_mean()[0]
        ) / level.pivots[0]

    def draw_noise(self, stream: Stream, num_nodes: int) -> Float[Array, "basis nodes"]:
        return stream.draw_normal((len(self.variance), num_nodes))

    def draw_coefficients(
        self, sums: Sums, noise: Float[Array, "basis nodes"]
    ) -> Float[Array, "nodes basis"]:
        return jnp.stack(self._compute_posterior(sums).compute_mean(list(noise)), axis=-1)

    def compute_squares(self, value: Float[Array, "*nodes basis"]) -> Float[Array, "*nodes basis"]:
        return value**2

    def _compute_posterior(self, sums: Sums) -> "_FactoredNormal":
        basis_size = len(self.variance)
        entries = iter(sums[basis_size:])
        precision = [[next(entries) for _ in range(i + 1)] for i in range(basis_size)]
        for i in range(basis_size):
            precision[i][i] = precision[i][i] + 1 / self.variance[i]
        return _FactoredNormal(list(sums[:basis_size]), precision, 1 / self.variance)


class _FactoredNormal:
    """The normal distribution with `precision` A = L D L' and mean A^-1 `information`."""

    def __init__(
        self, information: _Vector, precision: _LowerTriangle, min_pivots: Float[Array, " basis"]
    ):
        self.information, self.precision = information, precision
        self.lower_factor: _LowerTriangle = []
        self.pivots: _Vector = []
        for i, row in enumerate(precision):
            scaled = self._solve_lower_triangular(row[:i])
            self.lower_factor.append(
                [a / pivot for a, pivot in zip(scaled, self.pivots, strict=True)]
            )
            # No pivot is below the prior precision, except by rounding in subtracted sums.
            self.pivots.append(
                jnp.maximum(row[i] - _compute_dot(scaled, self.lower_factor[i]), min_pivots[i])
            )

    def _solve_lower_triangular(self, vector: _Vector) -> _Vector:
        solution: _Vector = []
        for entry, row in zip(vector, self.lower_factor, strict=True):
            solution.append(entry - _compute_dot(row, solution))
        return solution

    def compute_mean(self, variates: _Vector | None = None) -> _Vector:
        """Return the mean or, given standard normal `variates`, a draw."""
        point = [
            a / pivot
            for a, pivot in zip(
                self._solve_lower_triangular(self.information), self.pivots, strict=True
            )
        ]
        for i in reversed(range(len(point))):
            if variates is not None:
                point[i] += variates[i] / jnp.sqrt(self.pivots[i])
            point[i] -= _compute_dot([row[i] for row in self.lower_factor[i + 1 :]], point[i + 1 :])
        return point

    def compute_squared_distance(self, point: _Vector) -> Float[Array, "*nodes"]:
        """Return the squared Mahalanobis distance between the mean and `point`."""
        indices = range(len(point))
        gradient = [
            self.information[i]
            - _compute_dot([self.precision[max(i, j)][min(i, j)] for j in indices], point)
            for i in indices
        ]
        solution = self._solve_lower_triangular(gradient)
        return _compute_dot(
            solution, [a / pivot for a, pivot in zip(solution, self.pivots, strict=True)]
        )


def _compute_dot(first: _Vector, second: _Vector) -> Float[Array, "*nodes"]:
    return sum((a * b for a, b in zip(first, second, strict=True)), jnp.float32(0))
