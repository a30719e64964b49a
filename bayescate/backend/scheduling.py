"""How independent chains and replications share a device."""

import abc
import math

# A few hundred replications saturate a GPU. Several batches let the host prepare the next and
# score the last while the device runs.
_MAX_STACKED_REPLICATIONS = 256
_MAX_STACKED_DATA_BYTES = 2**28


class AbstractScheduling(abc.ABC):
    """Whether independent computations run in threads or under one `vmap`."""

    is_batched: bool

    @abc.abstractmethod
    def get_study_batch_size(
        self, replications: int, is_stacked: bool, data_bytes: int, num_devices: int
    ) -> int:
        """Return the number of replications in one task of a study.

        `is_stacked` says whether they run under `vmap`; `data_bytes` is the size of one's data.
        """


class CpuScheduling(AbstractScheduling):
    is_batched = False

    def get_study_batch_size(
        self, replications: int, is_stacked: bool, data_bytes: int, num_devices: int
    ) -> int:
        return _get_threaded_batch_size(replications)


class GpuScheduling(AbstractScheduling):
    is_batched = True

    def get_study_batch_size(
        self, replications: int, is_stacked: bool, data_bytes: int, num_devices: int
    ) -> int:
        if not is_stacked:
            return _get_threaded_batch_size(replications)
        # The host holds the data of every replication in a few batches at once.
        max_size = min(_MAX_STACKED_REPLICATIONS, math.ceil(_MAX_STACKED_DATA_BYTES / data_bytes))
        num_batches = num_devices * math.ceil(replications / (num_devices * max_size))
        return math.ceil(replications / num_batches)


def _get_threaded_batch_size(replications: int) -> int:
    return min(max(replications // 50, 1), 10)
