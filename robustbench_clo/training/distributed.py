"""How several workers share the training of one network. With one worker, nothing here changes anything."""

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
    return slice(workers.rank, None, workers.size)


def synchronised(workers: Workers, module: nn.Module, device: torch.device) -> nn.Module:
    """The module, with backward passes that average the gradients of all workers."""
    # Some networks skip layers, so DDP must look for unused parameters. It complains if it finds none.
    module.register_parameter("unused", nn.Parameter(torch.zeros(1, device=device)))
    return DistributedDataParallel(module, process_group=workers.group_for(device), find_unused_parameters=True)


def accumulating(module: nn.Module, is_last: bool) -> Any:
    """A context for one piece of a batch. Workers exchange gradients only after the last piece."""
    return module.no_sync() if isinstance(module, DistributedDataParallel) and not is_last else nullcontext()


def average_gradients(workers: Workers, module: nn.Module) -> None:
    for parameter in module.parameters() if workers.size > 1 else ():
        own = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        parameter.grad = own.copy_(workers.total(own.contiguous()) / workers.size)


def adopt_statistics(workers: Workers, model: nn.Module) -> None:
    """All workers take the first one's batch norm statistics, which are also the ones that are stored."""
    for buffer in model.buffers() if workers.size > 1 else ():
        buffer.copy_(workers.broadcast(buffer.contiguous()))


def shared_score(workers: Workers, model: nn.Module, data: Labelled, device: torch.device) -> tuple[float, float]:
    """Each worker scores a share of the images, and all get the same loss and accuracy."""
    adopt_statistics(workers, model)
    sums = torch.zeros(2, dtype=torch.float64)
    if own := data[own_share(workers)]:
        sums += len(own) * torch.tensor(score(model, own, device), dtype=sums.dtype)
    return float(workers.total(sums)[0]) / len(data), round(float(sums[1])) / len(data)
