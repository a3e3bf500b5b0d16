"""Finds and applies a defended classifier's hooks: its smooth scores, its patch ranking and its certificate."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from robustbench_clo.core.errors import explained
from robustbench_clo.core.threats import Threat
from robustbench_clo.models.defended import core_of
from robustbench_clo.models.early_vote import EarlyVote
from robustbench_clo.models.modes import copy_if_possible, in_eval_mode, is_hooked
from robustbench_clo.models.sliced import Sliced
from robustbench_clo.models.wrappers import Restrict
from robustbench_clo.plugins.protocols import Certifies, Smooth
from robustbench_clo.runtime.devices import exact_fp32
from robustbench_clo.slicing.prosis import Prosis


class SearchScores(nn.Module):
    """Returns a defense's `search_scores` in place of its output."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Any:
        return self.model.search_scores(images)

    @property
    def covers_output(self) -> bool:
        """Whether the output is these scores or comes from the same slices' logits, so that one check serves both."""
        if any(isinstance(layer, SearchScores) for layer in self.model.modules()):
            return False  # an inner defense's output has been replaced too
        return type(self.model) in (Sliced, EarlyVote) or bool(self.model.search_scores == self.model.forward)


def for_search(classifier: nn.Module) -> nn.Module:
    """The classifier with smooth scores in place of each vote, at any depth. It shares the original's weights."""
    outermost = isinstance(core_of(classifier), Smooth) and not _has_torch_hooks(classifier)
    model = core_of(classifier) if outermost else classifier
    names = [name for name, layer in model.named_modules() if name and isinstance(layer, Smooth)]
    if names and (copied := copy_if_possible(model, share_weights=True)) is not model:
        for name in reversed(names):
            if not _has_torch_hooks(layer := copied.get_submodule(name)):
                copied.set_submodule(name, SearchScores(layer))
        model = copied
    return SearchScores(model) if outermost else model


def rearranges(classifier: nn.Module) -> bool:
    """Whether the classifier moves pixels about, so that its feature maps do not line up with the image."""
    return any(isinstance(layer, Prosis | Sliced) for layer in classifier.modules())


def branches(classifier: nn.Module) -> bool:
    """Whether the classifier is known to branch on its data, which a compiled graph cannot do."""
    return any(isinstance(layer, Prosis | Smooth) for layer in classifier.modules())


def caches_slices(classifier: nn.Module) -> bool:
    """Whether a query runs only the slices that it changes."""
    return any(isinstance(layer, Sliced) and layer.independent for layer in classifier.modules())


def ranking_of(classifier: nn.Module) -> Prosis | None:
    """The classifier's PROSIS layer, if it has one that ranks patches by their content."""
    return next((each for each in classifier.modules() if isinstance(each, Prosis) and each.depends_on_content), None)


def voting_among(classifier: nn.Module, restrict: Restrict) -> nn.Module:
    """The classifier with its votes cast among the allowed classes only.

    Restricting the classes after the vote could change the label, which would void the certificate.
    """
    core: Any = core_of(classifier)
    if not isinstance(core, Certifies) or not hasattr(core, "among") or _has_torch_hooks(classifier):
        return classifier
    return in_eval_mode(core.among(restrict))


def certifier_of(classifier: nn.Module, random: bool, images: Tensor) -> tuple[Certifies | None, str | None]:
    """The module that certifies the whole classifier, or else the reason why a certificate inside it does not hold."""
    certifiers = [layer for layer in classifier.modules() if isinstance(layer, Certifies)]
    if not certifiers:
        return None, None
    if certifiers[0] is not core_of(classifier) or _has_torch_hooks(classifier):
        return None, "a step before or after the certified part may mix pixels or change the label"
    with explained("The certificate failed"), exact_fp32(images.device):
        reason = "it is random" if random else getattr(certifiers[0], "uncertified", lambda images: None)(images)
    return None if reason else certifiers[0], reason


def certify_each(certifier: Certifies, images: Tensor, labels: Tensor, threats: Sequence[Threat]) -> Tensor:
    """Which images are certified against each threat, as [n, threats] on the CPU."""
    if isinstance(certifier, Sliced) and type(certifier).certify is Sliced.certify:
        return certifier.certify_each(images, labels, threats)
    proofs = (certifier.certify(images.clone(), labels, threat) for threat in threats)
    return torch.stack([each.bool().cpu().view(len(labels)) for each in proofs], 1)


def _has_torch_hooks(classifier: nn.Module) -> bool:
    return is_hooked(classifier) or is_hooked(core_of(classifier))
