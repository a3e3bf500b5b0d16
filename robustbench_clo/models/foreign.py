"""Turns a Python object into a module. foolbox's and ART's models keep their bounds, preprocessing and defenses."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from robustbench_clo.core.errors import CloBenchError
from robustbench_clo.models.functions import Called


def as_module(model: Any) -> nn.Module:
    """The model as a torch module, wrapped if it is a plain function or comes from foolbox or ART."""
    if isinstance(model, nn.Module):
        return model
    # Names are compared, since importing ART writes to the home folder. Subclasses may predict differently.
    kind = type(model).__module__.partition(".")[0], type(model).__name__
    if kind == ("foolbox", "PyTorchModel"):
        return FoolboxModel(model)
    if kind == ("art", "PyTorchClassifier"):
        return ArtClassifier(model)
    libraries = {base.__module__.partition(".")[0] for base in type(model).__mro__}
    if callable(model) and not isinstance(model, type) and libraries.isdisjoint(("foolbox", "art")):
        return Called(model)
    raise CloBenchError(
        f"The model is a {type(model).__name__}. Give a name, a torch.nn.Module, a function, "
        "foolbox's PyTorchModel or ART's plain PyTorchClassifier."
    )


class FoolboxModel(nn.Module):
    """Takes the network out of foolbox's closure, so that it can be hashed, tuned and probed."""

    mean: Tensor
    std: Tensor

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.network: nn.Module = inspect.getclosurevars(model._model).nonlocals["model"]
        mean, std, self.flip_axis = model.transform_bounds((0, 1))._preprocess_args
        self.register_buffer("mean", torch.zeros(1, device=model.device) if mean is None else mean.raw.float())
        self.register_buffer("std", torch.ones(1, device=model.device) if std is None else std.raw.float())

    def forward(self, images: Tensor) -> Any:
        flipped = images if self.flip_axis is None else images.flip(self.flip_axis)
        return self.network((flipped - self.mean) / self.std)

    def extra_repr(self) -> str:
        return f"flip_axis={self.flip_axis}"


class ArtClassifier(nn.Module):
    def __init__(self, classifier: Any) -> None:
        super().__init__()
        if classifier.clip_values is None:
            raise CloBenchError("The ART classifier has no clip_values, so its range of colours is unknown. Set them.")
        self.network: nn.Module = classifier.model
        self.low, self.high = (torch.as_tensor(bound, dtype=torch.float32) for bound in classifier.clip_values)
        self.channels_first = classifier.channels_first
        self.before = [step for step in classifier.preprocessing_operations if step.apply_predict]
        self.after = [step for step in classifier.postprocessing_defences or [] if step.apply_predict]

    def forward(self, images: Tensor) -> Any:
        values = images if self.channels_first else images.permute(0, 2, 3, 1)
        values = self.low.to(values) + values * (self.high - self.low).to(values)
        for step in self.before:
            if type(step).__name__.endswith("PyTorch"):
                values = step.forward(values.to(step.device), None)[0].to(values.device)
            else:
                values = torch.as_tensor(step(values.detach().cpu().numpy())[0]).to(values)
        scores = self.network(values)
        for step in self.after:
            scores = torch.as_tensor(step(scores.detach().float().cpu().numpy())).to(scores)
        return scores

    def extra_repr(self) -> str:
        steps = self.before + self.after
        settings = [(type(step).__name__, [getattr(step, name, None) for name in step.params]) for step in steps]
        return repr((self.low, self.high, self.channels_first, settings))
