"""A vote of slices whose output is only the winner, so that the count can stop as soon as that is decided."""

from torch import Tensor, nn

from robustbench_clo.core.types import Size
from robustbench_clo.models.sliced import Sliced
from robustbench_clo.slicing.counting import one_hot
from robustbench_clo.slicing.partitions import Partition
from robustbench_clo.slicing.rules import RuleName


class EarlyVote(Sliced):
    """Scores 1 for the class that wins under the rule, and 0 for the others."""

    def __init__(
        self, partition: Partition, network: nn.Module, rule: RuleName, network_size: Size, sample: int | None = None
    ) -> None:
        super().__init__(partition, network, True, network_size=network_size, sample=sample)
        self.rule_name = rule

    def join(self, parts: Tensor) -> Tensor:
        return one_hot(self.rule.winners(parts), parts)

    def forward(self, images: Tensor) -> Tensor:
        if self.training or not self.independent:
            return super().forward(images)
        return self.count(images).winners(self.rule)

    def among(self, restrict: nn.Module) -> nn.Module:
        return EarlyVote(self.partition, nn.Sequential(self.network, restrict), self.rule_name, self.network_size)

    def extra_repr(self) -> str:
        return f"{self.partition}, vote={self.rule_name}"
