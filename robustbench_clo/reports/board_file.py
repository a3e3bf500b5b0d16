"""`board.toml`, in which the keeper of a results folder gives it a title and notes, and describes its models."""

import tomllib
from pathlib import Path

from pydantic import BaseModel

from robustbench_clo.core.errors import explained
from robustbench_clo.records.descriptions import Description
from robustbench_clo.records.manifest import Manifest
from robustbench_clo.records.publishing import portable_plugin
from robustbench_clo.reports.arms import arm_of, seed_of

BOARD_FILE = "board.toml"


class ModelEntry(Description, frozen=True, extra="forbid"):
    pass


class BoardFile(BaseModel, frozen=True, extra="forbid"):
    title: str = ""
    notes: list[str] = []
    models: dict[str, ModelEntry] = {}

    @classmethod
    def read(cls, folder: Path) -> BoardFile:
        if not (path := folder / BOARD_FILE).exists():
            return cls()
        with explained(f"{path} cannot be read", "docs/leaderboard.md lists its keys."):
            return cls.model_validate(tomllib.loads(path.read_text(encoding="utf-8")))

    def completed(self, description: Description, manifest: Manifest) -> Description:
        """The description with the entry for its model or arm. A renamed arm keeps its seeds."""
        name = description.name or plain_name(manifest)
        if (entry := self.models.get(arm_of(name))) is None:
            return description
        renamed = entry.name + seed_of(name) if entry.name else description.name
        return description.updated(entry).model_copy(update={"name": renamed})


def plain_name(manifest: Manifest) -> str:
    return portable_plugin(" + ".join(filter(None, (manifest.model, manifest.defense))))
