"""Says what a model is, where it was published and how it was trained. It loads no model and runs no user's code."""

import re
from contextlib import suppress
from pathlib import Path

lazy import timm

from robustbench_clo.core.errors import CloBenchError
from robustbench_clo.models.architectures import BUILT_IN
from robustbench_clo.models.folder import ModelConfig, read_config
from robustbench_clo.models.spec import ZOO
from robustbench_clo.models.zoo import zoo_folder
from robustbench_clo.plugins.summaries import summaries
from robustbench_clo.records.descriptions import Description
from robustbench_clo.records.manifest import Manifest
from robustbench_clo.reports.commands import train_command

PAPERS = {
    r"resnet\d": ("Deep Residual Learning for Image Recognition", "1512.03385"),
    r"vgg\d": ("Very Deep Convolutional Networks for Large-Scale Image Recognition", "1409.1556"),
    "inception_v3": ("Rethinking the Inception Architecture for Computer Vision", "1512.00567"),
    "efficientnet_b": ("EfficientNet: Rethinking Model Scaling for Convolutional Neural Networks", "1905.11946"),
    "mobilenetv3": ("Searching for MobileNetV3", "1905.02244"),
    r"densenet\d": ("Densely Connected Convolutional Networks", "1608.06993"),
    "regnet[xy]": ("Designing Network Design Spaces", "2003.13678"),
    "convnext_": ("A ConvNet for the 2020s", "2201.03545"),
    r"vit_[a-z]+_patch\d+_\d": ("An Image Is Worth 16x16 Words", "2010.11929"),
    "deit_": ("Training Data-Efficient Image Transformers & Distillation through Attention", "2012.12877"),
    "swin_": ("Swin Transformer: Hierarchical Vision Transformer using Shifted Windows", "2103.14030"),
}
"""For the start of an architecture's name, the title and arXiv number of its paper."""
FEW_EPOCHS = 10


def describe(manifest: Manifest, given: Description) -> Description:
    """What follows from the model's name and folder, overridden by what its author has given."""
    architecture, found = "", Description()
    if config := _config_of(manifest):
        architecture, found = config.architecture, _trained(config, manifest)
    elif (name := manifest.setup.model) and re.fullmatch(r"[\w.]+", name) and timm.is_model(name):
        architecture, found = name, _from_timm(name, manifest)
    elif name and name.startswith("torchvision:"):
        architecture = name.removeprefix("torchvision:")
        found = Description(about=f"torchvision's {architecture}.")
    for start, (title, number) in PAPERS.items():
        if re.match(start, architecture) and not (given.paper or given.link):
            found = found.updated(Description(paper=title, link=f"https://arxiv.org/abs/{number}"))
    return found.updated(given).model_copy(update={"caveats": list(dict.fromkeys(found.caveats + given.caveats))})


def _config_of(manifest: Manifest) -> ModelConfig | None:
    """The config of the model's folder, unless that has gone or now holds another model."""
    for name in filter(None, (manifest.setup.checkpoint, manifest.setup.model)):
        with suppress(CloBenchError):
            config = read_config(zoo_folder(name.removeprefix(ZOO)) if name.startswith(ZOO) else Path(name))
            if [point.loss for point in config.history] == [point.loss for point in manifest.history]:
                return config
    return None


def _trained(config: ModelConfig, manifest: Manifest) -> Description:
    settings, images = config.settings, config.images["training"]
    steps, batch = settings.get("steps", 0), settings.get("batch_size", 0)
    epochs, is_new = steps * batch / max(1, images), not (settings.get("pretrained") or config.own_network)
    data = f"{images:,} images of {Path(config.dataset).name if config.dataset else 'a Python object'}"
    training = (
        f"{'Trained from scratch' if is_new else 'Fine-tuned'} on {data}, for {steps:,} steps of {batch:,} images "
        f"({epochs:.3g} epochs), with curriculum {config.curriculum['name']} and seed {config.seed}."
    )
    short = f"Some models were trained from scratch for under {FEW_EPOCHS} epochs, and may be far from their best."
    # A built-in network has no published weights, so it started from another folder, which the config does not name.
    has_known_start = is_new or config.architecture not in BUILT_IN
    return Description(
        about=f"A network of the architecture {Path(config.architecture).name}, from clo-bench train.",
        training=training if steps else f"The network keeps its weights, and its defense was set up on {data}.",
        train_command=train_command(config, manifest) if has_known_start else "",
        caveats=[short] * (is_new and epochs < FEW_EPOCHS),
    )


def _from_timm(name: str, manifest: Manifest) -> Description:
    if manifest.setup.checkpoint:
        return Description(about=f"timm's {name}, with the weights in {Path(manifest.setup.checkpoint).name}.")
    card = f"huggingface.co/timm/{manifest.model}"
    return Description(about=f"timm's {manifest.model}.", training=f"Published weights. See the model card at {card}.")


def defense_summaries(manifest: Manifest) -> dict[str, str]:
    """A sentence on each of the model's defenses, which cites the paper of a published one."""
    identity = manifest.identity
    defenses = (*identity.defense, *identity.trained_with)
    return {each.name: "" if each.code else summaries("defenses").get(each.name, "") for each in defenses}
