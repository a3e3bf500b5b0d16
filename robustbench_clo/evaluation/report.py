"""What `evaluate` returns: rows of scores, notes, and access to the stored records."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from robustbench_clo.core.errors import CloBenchError
from robustbench_clo.records.comparison import WORST_CASE, flag_beaten_gradients, worst_case, worst_records
from robustbench_clo.records.manifest import Manifest
from robustbench_clo.records.record import Record
from robustbench_clo.records.scores import Row, summarise
from robustbench_clo.records.store import Store


@dataclass(frozen=True)
class Report:
    """The result of `evaluate`."""

    rows: list[Row]
    """The scores of each attack at each budget, followed by the worst case if there are several attacks."""
    notes: list[str]
    """Sentences that say what the scores do and do not show."""
    _store: Store = field(repr=False)
    manifests: list[Manifest] = field(repr=False)

    def records(self, attack: str | None = None) -> Iterator[Record]:
        """Read an attack's records, one for each image and budget.

        Args:
            attack: The attack's name as the rows give it, or "worst-case". The default is the first attack.

        Returns:
            An iterator over the records.

        Example:
            >>> broken = [record.index for record in report.records() if record.broken]
        """
        for manifest in self.manifests:
            if attack in (None, manifest.attack):
                return self._store.records(manifest)
        if attack == WORST_CASE:
            return worst_records(self.manifests, self._store)
        raise CloBenchError(f"This report has no attack {attack!r}.")


def rows_of(manifests: Sequence[Manifest], store: Store) -> list[Row]:
    """Score the stored records of these evaluations, and add their worst case if there are several."""
    tables = []
    for manifest in manifests:
        files = {budget: str(store.patch_path(key)) for budget, key in manifest.patches.items()}
        table = summarise(manifest, store.arrays(manifest))
        tables.append([replace(row, patch_file=files.get(str(row.budget))) for row in table])
    rows = flag_beaten_gradients(manifests, tables)
    if len(manifests) > 1:
        rows += worst_case(manifests, store, rows)
    return rows
