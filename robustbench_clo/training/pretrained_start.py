"""A run that starts from a trained model, which keeps its classes, its preprocessing and its own defenses."""

import copy
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from robustbench_clo.core.errors import CloBenchError, explained
from robustbench_clo.core.files import key_of
from robustbench_clo.core.types import Size, StoredLabelMap
from robustbench_clo.data.catalog import PHOTO_SIZE
from robustbench_clo.data.framing import Framing, choose_framing, small_size
from robustbench_clo.data.image_set import ImageSet
from robustbench_clo.data.labels import Vocabulary, map_labels
from robustbench_clo.models.adapting import adapted
from robustbench_clo.models.defended import Defended, core_of, defend, refuse_upscaled_cut
from robustbench_clo.models.identity import code_digest, fixed_images, weights_digest
from robustbench_clo.models.loading import name_of, open_model
from robustbench_clo.models.modes import takes_channels_last
from robustbench_clo.models.pretrained import Headless, has_weights
from robustbench_clo.models.spec import ModelSpec
from robustbench_clo.models.wrappers import Described, resizing, training_images
from robustbench_clo.plugins.chains import Chain, Stored, listed, stored
from robustbench_clo.plugins.state import state_digest
from robustbench_clo.runtime.engine import Engine
from robustbench_clo.runtime.workers import current_workers
from robustbench_clo.training.data import Classes
from robustbench_clo.training.new_network import CROP, NewNetwork, new_network_for


@dataclass(frozen=True)
class PretrainedStart:
    """The start of a run that fine-tunes a trained model, or fits a defense around it."""

    network: nn.Module
    defenses: Chain
    """The defenses that this run adds to any that the model has."""
    framing: Framing
    classes: Classes
    size: Size
    """The height and width of the input for which the network is built."""
    architecture: str
    small_stem: bool
    own_network: bool
    """True if only the user's code can build the network."""
    digests: tuple[str, ...]
    """Hashes of the model's weights, code and state, for the run's key."""
    label_map: StoredLabelMap
    channels_last: bool
    pretrained: bool = True

    @property
    def trained_on(self) -> frozenset[int]:
        return training_images(self.network)

    def build(self, images: Tensor) -> Described:
        """Wrap the network in the new defenses. Only `NewNetwork.build` needs the images."""
        network = self.network
        if isinstance(network, Described) and not self.own_network and not self.defenses:
            return network.train()
        crop = network.preprocessing if isinstance(network, Described) else self.framing.crop or CROP
        inner = network if self.own_network else core_of(network)
        defended = defend(self.defenses, inner, self.framing.size, self.framing.upscale)
        preprocessing = crop | {"input_size": [3, *self.framing.size]}
        model = Defended(defended, self.defense, self.architecture, preprocessing, self.classes.names)
        model.trained_on = self.trained_on
        return model.train()

    @property
    def defense(self) -> Stored:
        earlier = self.network.defense if isinstance(self.network, Described) and not self.own_network else None
        return stored(listed(self.defenses.spelt_out) + listed(earlier))


def start_of(
    model: ModelSpec,
    pretrained: bool,
    size: int | None,
    image_set: ImageSet,
    defenses: Chain,
    label_map: StoredLabelMap,
) -> PretrainedStart | NewNetwork:
    """Return what a run starts from: a trained model with its head, or else a network with a new head.

    timm's pretrained weights keep their head if there is a label map, or if a defense needs training and the head
    knows the data's classes.
    """
    new_network = partial(new_network_for, model.name, pretrained, size, image_set, defenses)
    from_timm = model.is_architecture
    published = from_timm and (pretrained or "." in model.name) and has_weights(model.name)
    if from_timm and not (published and (label_map or defenses.needs_training)):
        if label_map:
            raise CloBenchError("--label-map is for a trained --model. A new network takes the data set's classes.")
        return new_network()
    config = model.config
    if config and config.own_network:
        raise CloBenchError(
            f"{model.name} was trained around {config.architecture}, and holds no code. Train that model with all the "
            "defenses at once, or in Python give `load_model(model, folder)`."
        )
    label_map = label_map or (config.label_map if config else None)
    try:
        network = open_model(model, None, size, size_of_data=small_size(image_set) or (PHOTO_SIZE, PHOTO_SIZE))
    except Headless:
        if label_map or not from_timm:
            raise
        return new_network()
    if model.format == "object":
        with explained("The model cannot be copied, and training would change it"):
            network = copy.deepcopy(network)
    declared = getattr(network, "class_names", None)
    if from_timm and not label_map and not _has_all_classes(declared, image_set):
        return new_network()

    if config and size:
        raise CloBenchError(f"{model.name} is built for one input size. Leave out --size.")
    framing = choose_framing(image_set, network.preprocessing if isinstance(network, Described) else None, size)
    if size:
        refuse_upscaled_cut(defenses, framing)
    if config and config.defense and (framing.upscale or defenses.slices):
        height, width = config.preprocessing["input_size"][1:]
        raise CloBenchError(f"The defense inside {model.name} needs whole images of {height}×{width}.")
    name, network = name_of(network, model), adapted(network, framing.upscale or framing.size)
    whole = resizing(network, framing.upscale).cpu().eval()
    engine, images = Engine(whole, torch.device("cpu"), 2), fixed_images(framing.size)
    outputs = engine.logits(images[:1]).shape[1]
    state = current_workers().gather(state_digest(network, lambda: engine.logits(images[1:])))[0]
    frozen = [name for name, parameter in network.named_parameters() if not parameter.requires_grad]

    vocabulary = Vocabulary.of(network, outputs)

    def indices(image_set: ImageSet, labels: set[int]) -> dict[int, int]:
        return map_labels(image_set, labels, Vocabulary.of(network, outputs), label_map)

    # This fails before any training if a class has no output.
    map_labels(image_set, set(map(image_set.label, range(image_set.size))), vocabulary, label_map)
    names = [str(declared[index]) if declared else vocabulary.name_of(index) for index in range(outputs)]
    return PretrainedStart(
        network=network,
        defenses=defenses,
        framing=framing,
        classes=Classes(names, indices, indices),
        size=(config.network_size if config else None) or framing.upscale or framing.size,
        architecture=config.architecture if config else name,
        small_stem=bool(config and config.small_stem),
        own_network=not (config or from_timm),
        digests=(weights_digest(network), code_digest(network, model.location), key_of(state, frozen)),
        label_map=label_map,
        channels_last=takes_channels_last(copy.deepcopy(whole).to(memory_format=torch.channels_last), framing.size),
    )


def _has_all_classes(declared: list[str] | None, image_set: ImageSet) -> bool:
    if not declared or not image_set.class_names:
        return False
    vocabulary = Vocabulary(declared, len(declared))
    return all(vocabulary.find(name) is not None for name in image_set.class_names)
