"""Constraints on which splits are admissible and which nodes may remain leaves."""

import abc

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from bayescate.trees.features import Features

Counts = Float[Array, "counts *nodes"]
Flag = Bool[Array, "*nodes"]


class AbstractAdmissibility(eqx.Module):
    """Tests a node's admissibility from its row counts and a flag inherited from the root.

    The first count is always the node's size; `get_counted_rows` adds others. The root's flag is
    true, and a flag stays true only while every split on the path passes a rule-specific test.
    """

    def get_counted_rows(self, features: Features) -> list[Bool[Array, " rows"]]:
        """Return a mask for each set of rows to count in every node."""
        return []

    def compute_child_flags(
        self, flag: Bool[Array, ""], feature: Int[Array, "*nodes"], cut: Int[Array, "*nodes"]
    ) -> tuple[Flag, Flag]:
        """Return the left and right children's flags. `cut` is undefined for a category."""
        return flag, flag

    @abc.abstractmethod
    def allows_child(self, flag: Flag, counts: Counts, parent: Counts) -> Flag:
        """Whether a split may create this node."""

    def allows_leaf(self, flag: Flag, counts: Counts) -> Flag:
        """Whether this node may be a leaf. If not, it splits whenever a split is admissible."""
        return jnp.ones_like(flag)


class MinimumSize(AbstractAdmissibility):
    """Every node has at least `min_leaf` rows, which must be 1 or more."""

    min_leaf: Int[ArrayLike, ""]

    def allows_child(self, flag: Flag, counts: Counts, parent: Counts) -> Flag:
        return counts[0] >= self.min_leaf


class ArmSizes(AbstractAdmissibility):
    """Every node has `min_leaf` rows, and a minimum for each arm. Treated is bin 2 of feature 0.

    `StripConstraint` reduces to this on rows that are all in the strip. It forces no splits, so
    birth and death moves can reach every admissible tree.
    """

    min_leaf: Int[ArrayLike, ""]
    min_untreated: Int[ArrayLike, ""]
    min_treated: Int[ArrayLike, ""]

    def get_counted_rows(self, features: Features) -> list[Bool[Array, " rows"]]:
        return [jnp.asarray(features.bins[0]) == 2]

    def allows_child(self, flag: Flag, counts: Counts, parent: Counts) -> Flag:
        node_size, treated_count = counts[0], counts[1]
        has_min_arm_sizes = (treated_count >= self.min_treated) & (
            node_size - treated_count >= self.min_untreated
        )
        return (node_size >= self.min_leaf) & has_min_arm_sizes


class StripConstraint(AbstractAdmissibility):
    """The constraint of BART-RDD (Alcantara, Wang, Hahn and Lopes).

    The running variable is feature 0. The strip is two of its bins: `below_bin`, just below the
    cutoff, and the next one. The flag is true if a node's range of that feature intersects the
    strip (condition C; otherwise A, and the node is unconstrained). Such a node needs `min_side`
    rows in each of the two bins (D), and as a leaf a fraction `strip_share` of its rows in them
    (E).

    Fewer than `min_leaf` rows beyond one end of the strip can never be split off. A split is
    rejected if it leaves so many such rows that E is infeasible for the child's descendants, unless
    E is already infeasible for the parent's.
    """

    min_leaf: Int[ArrayLike, ""]
    below_bin: Int[ArrayLike, ""]
    min_side: Int[ArrayLike, ""]
    strip_share: Float[ArrayLike, ""]

    def get_counted_rows(self, features: Features) -> list[Bool[Array, " rows"]]:
        running_bins = jnp.asarray(features.bins[0], jnp.int32)
        return [
            running_bins == self.below_bin,
            running_bins == self.below_bin + 1,
            running_bins < self.below_bin,
        ]

    def compute_child_flags(
        self, flag: Bool[Array, ""], feature: Int[Array, "*nodes"], cut: Int[Array, "*nodes"]
    ) -> tuple[Flag, Flag]:
        is_other_feature = feature != 0
        return flag & (is_other_feature | (cut >= self.below_bin)), flag & (
            is_other_feature | (cut <= self.below_bin)
        )

    def allows_child(self, flag: Flag, counts: Counts, parent: Counts) -> Flag:
        has_both_sides = jnp.minimum(counts[1], counts[2]) >= self.min_side
        is_feasible = self._can_meet_share(counts) | ~self._can_meet_share(parent)
        return (counts[0] >= self.min_leaf) & (~flag | (has_both_sides & is_feasible))

    def allows_leaf(self, flag: Flag, counts: Counts) -> Flag:
        return ~flag | self._meets_share(counts[1] + counts[2], counts[0])

    def _meets_share(
        self, strip_count: Float[Array, "*nodes"], node_size: Float[Array, "*nodes"]
    ) -> Flag:
        # The tolerance stops float32 rounding from rejecting an exact fraction, such as 9 of 10.
        return strip_count >= self.strip_share * node_size * (1 - 2.0**-22)

    def _can_meet_share(self, counts: Counts) -> Flag:
        """Whether E holds, or would after splitting off each end that has `min_leaf` rows."""
        strip_count, below_count = counts[1] + counts[2], counts[3]
        above_count = counts[0] - strip_count - below_count
        inseparable_count = sum(
            jnp.where(end_count < self.min_leaf, end_count, 0)
            for end_count in (below_count, above_count)
        )
        trimmed_size = strip_count + inseparable_count
        can_trim = (trimmed_size >= self.min_leaf) & self._meets_share(strip_count, trimmed_size)
        return can_trim | self._meets_share(strip_count, counts[0])
