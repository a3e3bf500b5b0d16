"""Output folders for figures and examples, in which the user's own files are never replaced or removed."""

import hashlib
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from robustbench_clo.core.errors import CloBenchError, explained
from robustbench_clo.core.files import key_of, write_whole
from robustbench_clo.core.types import PathLike

LEDGER = ".clo-bench-files"
"""This file lists a hash of the name and content of each file written, so an edited file counts as the user's."""


class OutputFolder:
    """A folder that records the files written to it. `option` is the flag that error messages tell users to change."""

    def __init__(self, path: PathLike, option: str = "--out") -> None:
        self.path, self._option = Path(path).expanduser(), option
        self._written: set[str] = set()
        with self._writing(), suppress(FileNotFoundError):
            self._written.update((self.path / LEDGER).read_text(errors="replace").split())

    def require_free(self, names: Iterable[str]) -> None:
        """Raise an error if writing any of these names would overwrite a file of the user's."""
        for name in names:
            if (self.path / name).exists(follow_symlinks=False) and not self._is_ours(name):
                raise CloBenchError(
                    f"{self.path / name} would be overwritten, and there is no record that clo-bench wrote it as it "
                    f"is. Move it away, or choose another {self._option}."
                )

    def names(self, *patterns: str) -> list[str]:
        """List the files that match any of the glob patterns, relative to the folder."""
        return sorted({file.relative_to(self.path).as_posix() for each in patterns for file in self.path.glob(each)})

    def remove_ours(self, chosen: Callable[[str], object], *patterns: str) -> None:
        """Remove the files that we wrote, if they match a glob pattern and `chosen` accepts their name."""
        with self._writing():
            for name in filter(chosen, self.names(*patterns)):
                if self._is_ours(name):
                    (self.path / name).unlink()

    def write(self, name: str, content: bytes) -> None:
        self.require_free([name])
        with self._writing():
            self.path.mkdir(parents=True, exist_ok=True)
            if (entry := _entry(name, content)) not in self._written:
                # The entry is written first, so that a killed process leaves no file unrecorded.
                with (self.path / LEDGER).open("a") as ledger:
                    ledger.write(f"\n{entry}")
                self._written.add(entry)
            write_whole(self.path / name, content, durable=False)

    def _is_ours(self, name: str) -> bool:
        file = self.path / name
        with self._writing():
            return file.is_file(follow_symlinks=False) and _entry(name, file.read_bytes()) in self._written

    def _writing(self) -> AbstractContextManager[None]:
        return explained(f"{self.path} cannot be written", f"Free some space, or choose another {self._option}.")


def _entry(name: str, content: bytes) -> str:
    return key_of(name, hashlib.sha256(content).hexdigest())
