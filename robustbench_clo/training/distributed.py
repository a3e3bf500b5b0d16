"""Shares the training of one network among several workers. With one worker, these functions change nothing."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from robustbench_clo.core.errors import CloBenchError
from robustbench_clo.runtime.workers import Workers
from robustbench_clo.training.data import Labelled
from robustbench_clo.training.scoring import score


def require_batch_for(workers: Workers, batch_size: int) -> None:
    if batch_size < 2 * workers.size:
        raise CloBenchError(
            f"A batch of {batch_size} is too small for {workers.size} workers. "
            "Each needs two images: raise --batch-size, or start fewer."
        )


def own_share(workers: Workers) -> slice:
    """Return the slice of a batch that this worker takes."""
    return slice(workers.rank, None, workers.size)


def synchronised(workers: Workers, module: nn.Module, device: torch.device) -> nn.Module:
    """Wrap the module so that its backward passes average the gradients of all workers."""
    # Some networks skip layers, so DDP must look for unused parameters. It warns if it finds none, so add one.
    module.register_parameter("unused", nn.Parameter(torch.zeros(1, device=device)))
    return DistributedDataParallel(module, process_group=workers.group_for(device), find_unused_parameters=True)


def accumulating(module: nn.Module, is_last: bool) -> Any:
    """Return the context in which one piece of a batch runs. Workers exchange gradients only after the last piece."""
    return module.no_sync() if isinstance(module, DistributedDataParallel) and not is_last else nullcontext()


def average_gradients(workers: Workers, module: nn.Module) -> None:
    for parameter in module.parameters() if workers.size > 1 else ():
        own = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        parameter.grad = own.copy_(workers.total(own.contiguous()) / workers.size)


def adopt_statistics(workers: Workers, model: nn.Module) -> None:
    """Give all workers the first worker's batch norm statistics, which are also the ones that are stored."""
    for buffer in model.buffers() if workers.size > 1 else ():
        buffer.copy_(workers.broadcast(buffer.contiguous()))


def shared_score(workers: Workers, model: nn.Module, data: Labelled, device: torch.device) -> tuple[float, float]:
    """Return the loss and accuracy on all the images, of which each worker scores a share."""
    adopt_statistics(workers, model)
    sums = torch.zeros(2, dtype=torch.float64)
    if own := data[own_share(workers)]:
        sums += len(own) * torch.tensor(score(model, own, device), dtype=sums.dtype)
    return float(workers.total(sums)[0]) / len(data), round(float(sums[1])) / len(data)
