"""Fetches a model folder from the Hugging Face hub. Only its three data files are downloaded, so no code can run."""

import json
from pathlib import Path

lazy import huggingface_hub

from robustbench_clo.core.errors import explained
from robustbench_clo.models.folder import CONFIG, TRAINED_ON, WEIGHTS, ModelConfig


def hub_folder(name: str) -> Path | None:
    """Download `hf-hub:owner/name` or `hf-hub:owner/name@revision`. The result is None if it is not a model folder."""
    repository, _, revision = name.partition(":")[2].partition("@")
    with explained(f"{name} could not be fetched", "Check the name and your connection."):
        config = Path(huggingface_hub.hf_hub_download(repository, CONFIG, revision=revision or None))
        if json.loads(config.read_bytes()).get("format") != ModelConfig.model_fields["format"].default:
            return None
        files = [CONFIG, WEIGHTS, TRAINED_ON]
        return Path(huggingface_hub.snapshot_download(repository, revision=revision or None, allow_patterns=files))
