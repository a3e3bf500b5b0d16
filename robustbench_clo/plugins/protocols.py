"""The interfaces of a defense. A plugin is a class whose constructor takes its options."""

from collections.abc import Callable
from typing import Protocol, runtime_checkable

from torch import Tensor, nn

from robustbench_clo.core.threats import Threat


@runtime_checkable
class Defense(Protocol):
    """A defense: any object with a `version` and a `wrap` method. It need not inherit from this class.

    Example:
        >>> class Blur:
        ...     version = 1
        ...
        ...     def wrap(self, classifier):
        ...         return nn.Sequential(nn.AvgPool2d(3, 1, 1), classifier)
        >>> isinstance(Blur(), Defense)
        True
    """

    @property
    def version(self) -> int:
        """A number to raise whenever the defense's results change, so that stored records are not reused."""

    @property
    def wrap(self) -> Callable[..., nn.Module]:
        """Put the defense around a classifier.

        Args:
            classifier: A module from RGB images in [0, 1] to logits. Keep it as a submodule.
            size: The images' height and width. It is passed only if the method has this parameter.

        Returns:
            The defended module, which also maps RGB images in [0, 1] to logits.

        Example:
            >>> def wrap(self, classifier):
            ...     return nn.Sequential(nn.AvgPool2d(3, 1, 1), classifier)
        """


@runtime_checkable
class Slicing(Protocol):
    """A defense that shows the network slices of the image, which are not upscaled."""

    def input_size(self, size: tuple[int, int]) -> tuple[int, int]:
        """Say how large the network's inputs are, so that `train` can build the network for them.

        Args:
            size: The height and width of the whole image.

        Returns:
            The height and width of one slice.

        Example:
            >>> def input_size(self, size):  # the four quarters of the image
            ...     return size[0] // 2, size[1] // 2
        """


@runtime_checkable
class Fitted(Protocol):
    """A defense with weights or images of its own, which it learns during `train`."""

    def fit_to(self, classifier: nn.Module, images: Tensor, labels: Tensor, report: Callable[[float], None]) -> None:
        """Fill the parameters or buffers of the defense's module, once the network is trained.

        Args:
            classifier: The whole model, frozen, with this defense's module in it.
            images: The training images [n, 3, height, width], as uint8 on the CPU.
            labels: Their labels [n].
            report: A callback that takes the share of the work that is done.

        Example:
            >>> def fit_to(self, classifier, images, labels, report):
            ...     module = next(each for each in classifier.modules() if isinstance(each, MyModule))
            ...     module.mean_image.copy_(images.float().mean(0) / 255)
        """


@runtime_checkable
class Hardening(Protocol):
    """A defense that trains the network on attacked images."""

    def adversary(self, size: tuple[int, int], classes: int) -> nn.Module:
        """Make the module that attacks each training batch.

        Args:
            size: The images' height and width.
            classes: The number of classes.

        Returns:
            A module that takes an `AdversaryView` of the network, images in [0, 1] and their labels, and returns the
            images to train on. Adam applies any gradients that it leaves on its own parameters. It is saved in
            checkpoints, but is not part of the trained model.

        Example:
            >>> class Noise(nn.Module):
            ...     def forward(self, view, images, labels):
            ...         return (images + 0.1 * torch.randn_like(images)).clamp(0, 1)
            >>> def adversary(self, size, classes):
            ...     return Noise()
        """


# The remaining protocols are defense hooks: optional methods of the module that `wrap` returns.


@runtime_checkable
class InParts(Protocol):
    """A module that classifies parts of an image. Training averages their cross-entropy: the patch-wise loss, PAL."""

    def parts(self, images: Tensor) -> Tensor:
        """Classify each part of each image.

        Args:
            images: RGB images [n, 3, height, width] in [0, 1].

        Returns:
            Logits [n, parts, classes].

        Example:
            >>> def parts(self, images):  # the left and right halves
            ...     return torch.stack([self.classifier(half) for half in images.chunk(2, 3)], 1)
        """

    def join(self, parts: Tensor) -> Tensor:
        """Combine the parts' logits. In eval mode, `join(parts(images))` must equal the module's output.

        Args:
            parts: Logits [n, parts, classes].

        Returns:
            Scores [n, classes].

        Example:
            >>> def join(self, parts):
            ...     return parts.mean(1)
        """


@runtime_checkable
class Smooth(Protocol):
    """A module whose output changes in jumps, such as a count of votes, and which has smoother scores for attacks."""

    def search_scores(self, images: Tensor) -> Tensor:
        """Compute the scores that attacks see in place of the output. The verifier still uses the output.

        Args:
            images: RGB images [n, 3, height, width] in [0, 1].

        Returns:
            Scores [n, classes] that change gradually with the images, and have the same argmax as the output.

        Example:
            >>> def search_scores(self, images):  # the output is the one-hot form of these logits
            ...     return self.classifier(images)
        """


@runtime_checkable
class Certifies(Protocol):
    """A module that can prove robustness. An optional method `uncertified(images)` may return why the proof fails."""

    def certify(self, images: Tensor, labels: Tensor, threat: Threat) -> Tensor:
        """Prove that images keep their labels under every edit that fits the threat.

        Args:
            images: The clean images [n, 3, height, width] in [0, 1].
            labels: Their labels [n].
            threat: The threat, which has `kind`, `count` and, for a patch, `side`.

        Returns:
            Booleans [n], which are true where the proof holds.

        Example:
            >>> def certify(self, images, labels, threat):  # the output counts the votes of disjoint slices
            ...     votes = self(images)
            ...     own = votes.gather(1, labels[:, None])[:, 0]
            ...     return own - votes.scatter(1, labels[:, None], 0).amax(1) > 2 * threat.count
        """
