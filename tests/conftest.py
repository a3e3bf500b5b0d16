import socket

import pytest
import torch
from hypothesis import settings
from toys import small_cnn

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
HAS_GPU = torch.cuda.is_available()


@pytest.fixture(autouse=True)
def _isolated(monkeypatch, tmp_path):
    """No test reaches the network or writes outside its own folder."""

    def refuse(*args, **kwargs):
        raise OSError("Network is unreachable")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))  # ART writes its settings there


@pytest.fixture(autouse=True)
def _device(request, monkeypatch):
    """Unmarked tests never see a GPU, since many of their toy models are tied to the CPU."""
    if not request.node.get_closest_marker("cuda"):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    elif not HAS_GPU:
        pytest.skip("no GPU")


@pytest.fixture
def cnn():
    return small_cnn()


@pytest.fixture
def data(cnn):
    """24 images, of which the network gets all but the first two right."""
    images = torch.randint(256, (24, 3, 12, 12), generator=torch.Generator().manual_seed(1), dtype=torch.uint8)
    labels = cnn(images / 255).argmax(1)
    labels[:2] = (labels[:2] + 1) % 4
    return images, labels
