"""The identity of an evaluation: everything that can change its records, apart from its images."""

from typing import Annotated

from pydantic import BeforeValidator, WrapSerializer

from robustbench_clo.core.stored import IF_SET, StoredValue
from robustbench_clo.data.framing import Framing
from robustbench_clo.plugins.chains import listed, stored
from robustbench_clo.plugins.registry import PluginIdentity
from robustbench_clo.records.record import FORMAT_VERSION

DefenseIdentities = Annotated[
    list[PluginIdentity], BeforeValidator(listed), WrapSerializer(lambda each, dump: stored(dump(each)))
]


class Identity(StoredValue, frozen=True, extra="allow"):
    """The settings that decide an evaluation's records. A unit's key is a hash of these and of the unit's images."""

    format_version: int = FORMAT_VERSION
    model: str
    """The key of the classifier, which follows from its weights, code, state and scores."""
    defense: DefenseIdentities
    framing: Framing
    attack: PluginIdentity
    budgets: list[str]
    queries: int
    seed: int
    target: int | str | None
    device: str
    tuned: bool
    traits: Annotated[dict[str, bool], IF_SET] = {}
    source: Annotated[str | None, IF_SET] = None
    """The key of the model that a transfer is crafted on."""
    source_scores: Annotated[str | None, IF_SET] = None
    flags: Annotated[list[str], IF_SET] = []
    patches: Annotated[dict[str, str], IF_SET] = {}
    fallback: Annotated[PluginIdentity | None, IF_SET] = None
    """The search that takes over because the model gives no gradients."""
    trained_with: Annotated[DefenseIdentities, IF_SET] = []
    certified: Annotated[bool, IF_SET] = False
    skip_certified: Annotated[bool, IF_SET] = False
    region: Annotated[str, IF_SET] = ""
    """The mask of the pixels that may change, as `Region.text`."""
