"""Lower bounds on the memory that a run needs, from its settings alone."""

import math

import jax

from bayescate.backend.devices import require_device_memory
from bayescate.data.memory import require_memory
from bayescate.data.schema import Schema
from bayescate.kernels import AbstractKernel, Data, GroupEffects, Schedule
from bayescate.kernels.footprint import CHAIN_REMEDY, count_state_bytes, list_forests
from bayescate.learners.forest import ForestSettings
from bayescate.runtime import strategy
from bayescate.runtime.context import get_device

# Draws are held twice while the chains' are concatenated.
_STORED_TREE_BYTES, _STORED_NUMBER_BYTES, _DEEP_NODE_BYTES = 2 * 16, 2 * 4, 40
_LOCAL_CELL_BYTES, _LOCAL_EXTRA_COLUMNS = 48, 4
_DEEP_NODES_FOR_MIN_LEAF_ROWS = 0.5


def check_chains(kernel: AbstractKernel, data: Data, schedule: Schedule) -> None:
    """Reject chains whose states or stored draws exceed the memory."""
    parts = jax.tree.leaves(kernel, lambda part: isinstance(part, GroupEffects))
    group_count = sum(part.num_groups for part in parts if isinstance(part, GroupEffects))
    tree_count = sum(forest.num_trees for forest in list_forests(kernel))
    rows, draw_count = data.features.num_rows, schedule.chains * schedule.draws
    state_bytes = count_state_bytes(kernel, data)
    request = f"One chain of {tree_count:,} trees on about {rows:,} rows"
    require_device_memory(state_bytes, request, CHAIN_REMEDY)
    is_cpu = get_device().platform == "cpu"
    num_states = min(schedule.chains, strategy.get_thread_count()) if is_cpu else 0
    require_memory(
        state_bytes * num_states + schedule.chains * rows * _STORED_NUMBER_BYTES,
        f"Running {schedule.chains:,} chains of {tree_count:,} trees on about {rows:,} rows",
        "Lower chains, or num_trees or max_leaves in ForestPrior, or fit a sample of the rows.",
    )
    require_memory(
        draw_count * (tree_count * _STORED_TREE_BYTES + group_count * _STORED_NUMBER_BYTES),
        f"Storing {draw_count:,} draws of {tree_count:,} trees"
        + (f" and {group_count:,} random effects" if group_count else ""),
        "Lower draws, chains or num_trees. To run longer chains, raise thin.",
    )


def check_deep_forest(rows: int, schema: Schema, settings: ForestSettings, num_trees: int) -> None:
    """Reject a causal forest whose nodes exceed the memory."""
    fraction = settings.sample_fraction * (settings.honesty_fraction if settings.honesty else 1)
    nodes = _DEEP_NODES_FOR_MIN_LEAF_ROWS * rows * float(fraction) / float(settings.min_leaf)  # type: ignore[arg-type]
    # A few discrete covariates allow only a few leaves.
    cells = math.prod(max(coding.width - 1, 1) for coding in schema.covariates[:64])
    require_memory(
        num_trees * min(nodes, cells) * _DEEP_NODE_BYTES,
        f"A forest of {num_trees:,} trees on {rows:,} rows",
        "Lower num_trees or sample_fraction, or raise min_leaf.",
    )


def check_local_polynomial(rows: int, columns: int) -> None:
    """Reject a fit whose sorted and padded copies of the columns exceed the memory."""
    require_memory(
        _LOCAL_CELL_BYTES * rows * (columns + _LOCAL_EXTRA_COLUMNS),
        f"A local polynomial on {rows:,} rows and {columns:,} columns",
        "Leave out covariates or rare levels, or the rows far from the cutoff.",
    )
