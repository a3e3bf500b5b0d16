"""One model's results: rows of scores, notes, and access to the stored records."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import batched

from robustbench_clo.core.errors import CloBenchError
from robustbench_clo.records.comparison import WORST_CASE, flag_beaten_gradients, worst_case, worst_records
from robustbench_clo.records.manifest import Manifest
from robustbench_clo.records.record import Record
from robustbench_clo.records.scores import Row, summarise
from robustbench_clo.records.store import Store


@dataclass(frozen=True)
class ModelReport:
    rows: list[Row]
    """The scores of each attack at each budget, followed by the worst case if there are several attacks."""
    notes: list[str]
    """Sentences that say what the scores do and do not show."""
    store: Store
    manifests: list[Manifest]

    @property
    def name(self) -> str:
        return self.rows[0].model

    @property
    def by_attack(self) -> list[tuple[Row, ...]]:
        """The rows of each attack, and then those of any worst case."""
        return list(batched(self.rows, len(self.manifests[0].budgets), strict=True))

    def renamed(self, name: str) -> ModelReport:
        return replace(self, rows=[replace(row, model=name) for row in self.rows])

    def all_records(self) -> Iterator[tuple[str, Iterator[Record]]]:
        """Each attack's name and records."""
        return ((manifest.attack, self.store.records(manifest)) for manifest in self.manifests)

    def records(self, attack: str | None = None) -> Iterator[Record]:
        """The records of the attack with this name, of the worst case, or by default of the first attack."""
        for manifest in self.manifests:
            if attack in (None, manifest.attack):
                return self.store.records(manifest)
        if attack == WORST_CASE:
            return worst_records(self.manifests, self.store)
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
