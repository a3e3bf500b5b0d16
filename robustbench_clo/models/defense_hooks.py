"""What a defended classifier offers the evaluation: smooth scores, a ranking, and a certificate where it holds."""

from typing import Any

from torch import Tensor, nn

from robustbench_clo.core.errors import explained
from robustbench_clo.models.defended import core_of
from robustbench_clo.models.modes import copy_if_possible, in_eval_mode, is_hooked
from robustbench_clo.models.sliced import Sliced
from robustbench_clo.models.wrappers import Restrict
from robustbench_clo.plugins.protocols import Certifies, Smooth
from robustbench_clo.runtime.devices import exact_fp32
from robustbench_clo.slicing.prosis import Prosis


class SearchScores(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Any:
        return self.model.search_scores(images)


def for_search(classifier: nn.Module) -> nn.Module:
    """The classifier with smooth scores in place of each vote, however deep inside. It shares the weights."""
    outermost = isinstance(core_of(classifier), Smooth) and not _altered(classifier)
    model = core_of(classifier) if outermost else classifier
    names = [name for name, layer in model.named_modules() if name and isinstance(layer, Smooth)]
    if names and (twin := copy_if_possible(model, share_weights=True)) is not model:
        for name in reversed(names):
            if not _altered(layer := twin.get_submodule(name)):
                twin.set_submodule(name, SearchScores(layer))
        model = twin
    return SearchScores(model) if outermost else model


def rearranges(classifier: nn.Module) -> bool:
    """Whether it moves pixels about, so that its layers' maps are no maps of the image."""
    return any(isinstance(layer, Prosis | Sliced) for layer in classifier.modules())


def branches(classifier: nn.Module) -> bool:
    """Whether it is known to choose its steps by the data, which a compiled graph cannot."""
    return any(isinstance(layer, Prosis | Smooth) for layer in classifier.modules())


def caches_slices(classifier: nn.Module) -> bool:
    """Whether a query runs only the slices that it changes."""
    return any(isinstance(layer, Sliced) and layer.independent for layer in classifier.modules())


def ranking_of(classifier: nn.Module) -> Prosis | None:
    return next((each for each in classifier.modules() if isinstance(each, Prosis) and each.depends_on_content), None)


def voting_among(classifier: nn.Module, restrict: Restrict) -> nn.Module:
    """Votes are cast among the allowed classes, so that no later step has to change the label."""
    core: Any = core_of(classifier)
    if not isinstance(core, Certifies) or not hasattr(core, "among") or _altered(classifier):
        return classifier
    return in_eval_mode(core.among(restrict))


def certifier_of(classifier: nn.Module, random: bool, images: Tensor) -> tuple[Certifies | None, str | None]:
    """The certificate of the whole classifier, or else why one inside it does not hold."""
    offered = [layer for layer in classifier.modules() if isinstance(layer, Certifies)]
    if not offered:
        return None, None
    if offered[0] is not core_of(classifier) or _altered(classifier):
        return None, "a step before or after the certified part may mix pixels or change the label"
    with explained("The certificate failed"), exact_fp32(images.device):
        doubt = "it is random" if random else getattr(offered[0], "uncertified", lambda images: None)(images)
    return None if doubt else offered[0], doubt


def _altered(classifier: nn.Module) -> bool:
    return is_hooked(classifier) or is_hooked(core_of(classifier))
