"""The grower's interface to a backend: partition some nodes' rows, and sum each child's."""

import abc
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from jaxtyping import Array, Bool, Int, Shaped, UInt


class BinnedRows(Protocol):
    """The layout of `trees.Features`: wide ordered features, narrow ones, then categorical ones."""

    @property
    def bins(self) -> Any: ...
    @property
    def num_wide(self) -> int: ...
    @property
    def num_ordered(self) -> int: ...
    @property
    def ordered_width(self) -> int: ...
    @property
    def narrow_width(self) -> int: ...
    @property
    def category_width(self) -> int: ...


class Histogram(NamedTuple):
    """Sums of row statistics by feature and bin. Those of a backend are integers.

    Attributes
    ----------
    wide, narrow
        For ordered features, cumulative over bins.
    by_level
        For categorical features, level by level.
    """

    wide: Shaped[Array, "*nodes statistics wide bins"]
    narrow: Shaped[Array, "*nodes statistics narrow narrow_bins"]
    by_level: Shaped[Array, "*nodes statistics categorical levels"]


class Frontier(NamedTuple):
    """The splits that one step applies. Their children are consecutive nodes, left then right.

    The root is the right child of a virtual first split, whose left child, -1, has no rows.

    Attributes
    ----------
    num_splits
        The number of splits. The arrays' remaining entries are padding.
    cache_slot
        The index of the parent's histogram in the cache, or -1 if it is not cached.
    get_left_child
        Returns each node's left child, or 0.
    goes_left
        Applies the rule of one node, or of a node for each row, to the rows.
    """

    first_child: Int[Array, ""]
    num_splits: Int[Array, ""]
    parent: Int[Array, " splits"]
    left_is_smaller: Bool[Array, " splits"]
    cache_slot: Int[Array, " splits"]
    get_left_child: Callable[[Int[Array, " rows"]], Int[Array, " rows"]]
    goes_left: Callable[[Int[Array, "*rows"]], Bool[Array, " rows"]]


class RowPartition(NamedTuple):
    """Each row's node, and the histograms of the last frontier's children and of some parents."""

    node_of_row: UInt[Array, " rows"]
    children: Histogram
    cache: Histogram


class AbstractPartitioner(abc.ABC):
    """The row primitives for growing one tree.

    Of two children, only the smaller is summed if their parent is in the cache. The other is the
    difference, which is exact in integers.

    Parameters
    ----------
    statistics
        The integers to sum. They are zero outside `mask`.
    mask
        The rows to include, if they are few enough that listing them is faster; otherwise None.
    """

    uses_narrow_features: bool
    """Whether narrow features are summed separately. If not, `features` must have none."""

    def __init__(
        self,
        features: BinnedRows,
        statistics: Sequence[Int[Array, " rows"]],
        mask: Bool[Array, " rows"] | None,
    ):
        self.features, self.statistics, self.mask = features, statistics, mask

    @staticmethod
    @abc.abstractmethod
    def get_frontier_width(num_rows: int, max_leaves: int) -> int:
        """Return the number of splits that one step applies."""

    @abc.abstractmethod
    def initialize_partition(self, max_leaves: int, width: int, node_dtype: Any) -> RowPartition:
        """Put all rows in the root."""

    @abc.abstractmethod
    def apply_splits(self, partition: RowPartition, frontier: Frontier) -> RowPartition:
        """Move the rows to the frontier's children, and compute the children's histograms."""

    @abc.abstractmethod
    def map_children(
        self, function: Callable[[Any], Array], inputs: Any, frontier: Frontier
    ) -> Array:
        """Apply `function` to each child's `inputs`. The results for padding are arbitrary."""

    @abc.abstractmethod
    def cache_children(
        self, partition: RowPartition, slot: Int[Array, " children"]
    ) -> RowPartition:
        """Copy each child's histogram to its `slot` in the cache, unless that is -1."""
