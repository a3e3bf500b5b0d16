"""Loads a transformers classifier with its own processor's resize, crop and normalisation, and with its labels."""

import math
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
lazy from timm.data import create_transform

from robustbench_clo.core.errors import CloBenchError, explained
from robustbench_clo.data.labels import Vocabulary, imagenet_info
from robustbench_clo.models.extras import require_extra
from robustbench_clo.models.identity import fixed_images
from robustbench_clo.models.wrappers import ClassNames, Normalized, Preprocessing

UNCROPPED_FROM = 384
"""From this side on, ConvNeXt's processor squashes the whole photo."""
MAX_DIFFERENCE = 0.01
"""How far our pixels may lie from the processor's on average, for images in [0, 1]."""


class TransformersModel(nn.Module):
    def __init__(self, model: nn.Module, is_bgr: bool) -> None:
        super().__init__()
        self.model, self.is_bgr = model, is_bgr

    def forward(self, images: Tensor) -> Any:
        return self.model(pixel_values=images.flip(1) if self.is_bgr else images, return_dict=True).logits


def load_transformers(name: str, tag: str) -> Normalized:
    """Load a repository or a folder. No code in it runs, and no kernel is fetched."""
    require_extra("transformers", "A transformers model")
    from transformers import AutoConfig, AutoImageProcessor, AutoModelForImageClassification

    fix = "Check the name and your connection. A model with code of its own needs a file.py:factory."
    with explained(f"{tag} could not be loaded as an image classifier", fix):
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        if getattr(config, "quantization_config", None):
            raise CloBenchError(f"{tag} is quantised by another library. Load it in a file.py:factory.")
        # Naming the attention overrides a config that names a kernel on the hub.
        safe: dict[str, Any] = {"trust_remote_code": False, "use_kernels": False, "attn_implementation": "eager"}
        model, report = AutoModelForImageClassification.from_pretrained(
            name, dtype=torch.float32, output_loading_info=True, **safe
        )
        if missing := sorted(report["missing_keys"]):
            raise CloBenchError(f"{tag} has no weights for {missing[0]}. Choose a model that is trained to classify.")
        processor = AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    is_bgr = bool(getattr(processor, "do_flip_channel_order", False))
    with explained(f"The image processor of {tag} cannot be followed", "Load the model in a file.py:factory."):
        preprocessing = _preprocessing(processor, is_bgr)
    return Normalized(TransformersModel(model, is_bgr), tag, preprocessing, _class_names(config.id2label))


def _preprocessing(processor: Any, is_bgr: bool) -> Preprocessing:
    """Express the processor as a timm data config, and check on a synthetic photo that both give the same pixels."""

    def processed(picture: Image.Image) -> Tensor:
        values: Tensor = processor(picture, return_tensors="pt")["pixel_values"][0]
        return values.flip(0) if is_bgr else values

    # Processors rescale and normalise in many ways, and black and white show the sum of them.
    black, white = (processed(Image.new("RGB", (64, 64), colour)) for colour in ("black", "white"))
    std = 1 / (white - black)[:, :1, :1]
    mean = -black[:, :1, :1] * std
    settings = {"input_size": tuple(black.shape), **_crop(processor, black.shape[1])}
    photo = Image.fromarray((255 * fixed_images((300, 400))[0]).byte().permute(1, 2, 0).numpy())
    ours = create_transform(**settings, normalize=False)(photo) / 255
    if (ours - (processed(photo) * std + mean)).abs().mean() > MAX_DIFFERENCE:
        raise ValueError("it frames photos in an unknown way")
    return settings | {"mean": mean.flatten().tolist(), "std": std.flatten().tolist()}


def _crop(processor: Any, side: int) -> dict[str, Any]:
    if own := getattr(processor, "data_config", None):  # a timm model inside transformers
        return {name: own[name] for name in ("interpolation", "crop_pct", "crop_mode")}
    shortest, share = processor.size.get("shortest_edge"), getattr(processor, "crop_pct", None)
    resized = shortest or processor.size["height"]
    if share and resized >= UNCROPPED_FROM:
        shortest = None
    elif share:
        resized = int(resized / share)
    # timm divides by the share and rounds down, which must give the processor's side again.
    share = side / resized if math.floor(side / (side / resized)) == resized else side / (resized + 0.01)
    interpolation = Image.Resampling(processor.resample).name.lower()
    return {"interpolation": interpolation, "crop_pct": share, "crop_mode": "center" if shortest else "squash"}


def _class_names(labels: dict[int, str]) -> ClassNames:
    """The model's labels. ImageNet's become WordNet ids, which folders are named by, and placeholders become None."""
    names = [labels[index] for index in range(len(labels))]
    if len(names) < 2 or names == [f"LABEL_{index}" for index in range(len(names))]:
        return None
    if len(names) == 1000:
        imagenet = Vocabulary(None, 1000)
        if sum(imagenet.find(name) == index for index, name in enumerate(names)) > 900:
            return list(imagenet_info().label_names())
    return names
