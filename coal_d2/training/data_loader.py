"""An infinite stream of training batches."""

import math
import signal
from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
from detectron2.config import CfgNode
from detectron2.utils import comm
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from coal_d2.data.dataset import Sample
from coal_d2.training.dataset_mapper import CoalDatasetMapper
from coal_d2.utils.cpu import init_worker_process

Batch = list[dict[str, Any]]

_MAX_REPEAT_FACTOR = 5


def _compute_repeat_factors(samples: Sequence[Sample], exponent: float) -> list[int]:
    """Return how many times an epoch contains each of `samples`, which all have instances.

    That is (instance count of the most frequent class / instance count of the sample's rarest class) ** exponent.
    """
    class_counts = Counter(instance.class_id for sample in samples for instance in sample.instances)
    repeat_factors = []
    for sample in samples:
        rarest_class_count = min(class_counts[instance.class_id] for instance in sample.instances)
        imbalance = max(class_counts.values()) / rarest_class_count
        repeat_factors.append(min(round(imbalance**exponent), _MAX_REPEAT_FACTOR))
    return repeat_factors


class _BatchDataset(IterableDataset):
    """Shuffles, maps and batches the samples, indefinitely."""

    def __init__(self, mapper: CoalDatasetMapper, batch_size: int, loader_cfg: CfgNode, seed: Sequence[int]) -> None:
        self.mapper = mapper
        self.batch_size = batch_size
        self.seed = seed
        self.aspect_ratio_grouping = loader_cfg.ASPECT_RATIO_GROUPING

        has_instances = np.array([bool(sample.instances) for sample in mapper.samples])
        nonempty_samples = [sample for sample in mapper.samples if sample.instances]
        repeat_factors = _compute_repeat_factors(nonempty_samples, loader_cfg.BALANCE)
        self.nonempty_indices = np.repeat(np.flatnonzero(has_instances), repeat_factors)
        self.empty_indices = np.flatnonzero(~has_instances)

        empty_fraction = 0 if loader_cfg.FILTER_EMPTY_ANNOTATIONS else loader_cfg.EMPTY_SHARE
        if empty_fraction >= 1:
            self.max_empty_per_epoch = len(self.empty_indices)
        else:
            self.max_empty_per_epoch = math.ceil(len(self.nonempty_indices) * empty_fraction / (1 - empty_fraction))

    def _sample_epoch_indices(self, rng: np.random.Generator) -> list[int]:
        """Shuffle all samples with instances, and as many empty ones as DATALOADER.EMPTY_SHARE allows."""
        empty_indices = rng.permutation(self.empty_indices)[: self.max_empty_per_epoch]
        return rng.permutation(np.append(self.nonempty_indices, empty_indices)).tolist()

    def __iter__(self) -> Iterator[Batch]:
        worker_info = get_worker_info()
        worker_id = worker_info.id if worker_info else 0
        rng = np.random.default_rng([*self.seed, worker_id])
        # Batching landscape and portrait images separately reduces padding.
        buckets: dict[bool, Batch] = defaultdict(list)
        while True:
            for index in self._sample_epoch_indices(rng):
                model_input = self.mapper(index, rng)
                bucket_key = self.aspect_ratio_grouping and model_input["width"] > model_input["height"]
                buckets[bucket_key].append(model_input)
                if len(buckets[bucket_key]) == self.batch_size:
                    batch = buckets.pop(bucket_key)
                    if self._is_trainable(batch):
                        yield batch

    def _is_trainable(self, batch: Batch) -> bool:
        if not self.mapper.use_bitmasks:
            return True
        # PointRend's loss fails on a batch without instances.
        return any(len(model_input["instances"]) for model_input in batch)


def iter_training_batches(cfg: CfgNode, samples: Sequence[Sample], start: int = 0) -> Generator[Batch, None, None]:
    """Yield this process's batches indefinitely, prefetching them. Close the generator to stop its workers.

    Args:
        cfg: the training config. SEED must not be negative.
        samples: the training split.
        start: the first iteration. It is part of the seed, so that a resumed run does not repeat its batches.
    """
    batch_size = cfg.SOLVER.IMS_PER_BATCH // comm.get_world_size()
    seed = (cfg.SEED, comm.get_rank(), start)
    dataset = _BatchDataset(CoalDatasetMapper(cfg, samples), batch_size, cfg.DATALOADER, seed)
    worker_count = cfg.DATALOADER.NUM_WORKERS
    if worker_count:
        yield from DataLoader(
            dataset, batch_size=None, num_workers=worker_count, collate_fn=list, worker_init_fn=_init_loader_worker
        )
    else:
        yield from _iter_prefetched(iter(dataset))


def _iter_prefetched(batches: Iterator[Batch]) -> Iterator[Batch]:
    """With few cores, a thread is faster than a worker process: nothing is copied, and OpenCV releases the GIL."""
    with ThreadPoolExecutor(max_workers=1) as executor:
        next_batch = executor.submit(next, batches)
        while True:
            batch = next_batch.result()
            next_batch = executor.submit(next, batches)
            yield batch


def protect_loader_workers(loader: Any) -> Any:
    """Make the workers of a loader from `build_detection_train_loader` outlive Ctrl-C and SIGTERM, and return it."""
    # With aspect ratio grouping, the DataLoader is wrapped in a dataset.
    data_loader = loader if isinstance(loader, DataLoader) else getattr(loader, "dataset", None)
    if isinstance(data_loader, DataLoader):
        data_loader.worker_init_fn = partial(_init_loader_worker, seed_worker=data_loader.worker_init_fn)
    return loader


def _init_loader_worker(worker_id: int, seed_worker: Callable[[int], None] | None = None) -> None:
    if seed_worker:
        seed_worker(worker_id)
    init_worker_process()
    # systemd and Slurm send SIGTERM to every process, and the trainer needs its workers until it has saved.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
