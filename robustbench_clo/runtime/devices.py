"""Chooses a device, and the batch sizes and arithmetic that suit it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

from robustbench_clo.core.errors import explained


def choose_device(name: str | None) -> torch.device:
    """Return the named device once it is seen to work. The default is CUDA if present, and else the CPU."""
    with explained(f"Device {name!r} cannot be used", "Choose cpu, cuda or cuda:N."):
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.zeros(1, device=device).cpu()
    return device


def batch_size_for(device: torch.device, pixels: int) -> int:
    """Choose how many images run at once. A CPU is fastest while activations fit its cache, and a GPU needs more."""
    return max(2, min(64, 2**18 // pixels) if device.type == "cpu" else min(1024, 2**22 // pixels))


def unit_size_for(device: torch.device, pixels: int) -> int:
    """Choose how many images make one work unit: enough to fill batches, but few enough to redo cheaply."""
    return max(2, min(256, 2**19 // pixels)) if device.type == "cpu" else batch_size_for(device, pixels)


@contextmanager
def exact_fp32(device: torch.device) -> Iterator[None]:
    """Make float32 arithmetic exact and deterministic inside the block.

    By default CUDA rounds it to TF32 and may vary from run to run, and a user's settings can make a CPU round too.
    """
    backends: Any = torch.backends
    cudnn, mkldnn = backends.cudnn, backends.mkldnn
    with ExitStack() as restore:

        def override(owner: Any, name: str, value: object) -> None:
            restore.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

        def make_exact(*levels: Any) -> None:
            for level in levels:
                if level.fp32_precision not in ("none", "ieee"):
                    override(level, "fp32_precision", "ieee")

        # The global setting comes first, so that a backend which only inherits its value is not overridden.
        make_exact(backends, mkldnn.conv, mkldnn.rnn, mkldnn.matmul)
        if device.type == "cuda":
            # This keeps the older `allow_tf32` flag readable. It raises if the user has set `fp32_precision`,
            # but then that flag is unreadable anyway.
            with suppress(RuntimeError):
                restore.enter_context(cudnn.flags(enabled=cudnn.enabled, allow_tf32=False))
            override(cudnn, "deterministic", True)
            override(cudnn, "benchmark", False)
            make_exact(cudnn, cudnn.conv, cudnn.rnn, backends.cuda.matmul)
        yield


def has_bfloat16(device: torch.device) -> bool:
    """Tell whether the device runs bfloat16 natively, both forwards and backwards."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    # oneDNN takes bfloat16 on other x86 processors too: older ones emulate it slowly, and those without AVX-512
    # have no backward pass for it.
    processor = torch.cpu.get_capabilities()
    native = processor["architecture"] != "x86_64" or processor["avx512_bf16"]
    supported = torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return bool(device.type == "cpu" and native and supported)
