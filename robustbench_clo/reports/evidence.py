"""What one model's page shows of its records: examples, where the edits land, and the weakest classes."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from robustbench_clo.core.types import Size
from robustbench_clo.data.images import as_png, picture_of
from robustbench_clo.evaluation.task import Task
from robustbench_clo.plotting.close_ups import close_up
from robustbench_clo.records.record import Record

EXAMPLES, CLASSES = 6, 10


@dataclass(frozen=True)
class Example:
    pictures: list[bytes]
    """The clean image, the attacked one, and a close-up of the attacked one."""
    index: int
    label: str
    predicted: str
    pixels: int
    pixels_shown: int
    """How many of the edit's pixels lie in the close-up."""


@dataclass(frozen=True)
class ClassCounts:
    name: str
    n: int
    correct: int
    robust: int


class Evidence:
    """Reads the records once, and keeps each broken image's success at its smallest budget."""

    def __init__(self, records: Iterable[Record], size: Size, budget: str) -> None:
        """The classes are counted at `budget`."""
        self.edit_counts = np.zeros(size, np.int64)
        self.broken = set[int]()
        self._n, self._correct, self._robust = Counter[int](), Counter[int](), Counter[int]()
        self._first_of_class: dict[int, Record] = {}
        self._further: list[Record] = []
        for record in records:
            if record.budget == budget:
                self._n[record.label] += 1
                self._correct[record.label] += record.clean_correct
                self._robust[record.label] += record.robust
            if record.broken and record.index not in self.broken:  # an image's records go up in budget
                self._add(record)

    def _add(self, record: Record) -> None:
        self.broken.add(record.index)
        self.edit_counts.flat[record.positions] += 1
        if record.label not in self._first_of_class and len(self._first_of_class) < EXAMPLES:
            self._first_of_class[record.label] = record
        elif len(self._further) < EXAMPLES:
            self._further.append(record)

    def examples(self, task: Task, is_patch: bool) -> Iterator[Example]:
        """The first successes, of different classes as far as there are any."""
        chosen = [*self._first_of_class.values(), *self._further][:EXAMPLES]
        chosen.sort(key=lambda record: record.index)
        name_of = task.vocabulary.name_of
        for record, batch in zip(chosen, task.batches([[record.index] for record in chosen]), strict=False):
            clean, attacked = picture_of(batch.images[0]), picture_of(record.paint(batch.images[0]))
            pictures, shown = close_up(clean, attacked, record.positions, is_patch)
            classes = name_of(record.label), name_of(int(record.attacked_scores.argmax()))
            yield Example(list(map(as_png, pictures)), record.index, *classes, len(record.positions), shown)

    @property
    def class_count(self) -> int:
        return len(self._n)

    def weakest_classes(self, task: Task) -> list[ClassCounts]:
        """The classes that keep the smallest share of their images. Of equals, those with more images come first."""
        labels = sorted(self._n, key=lambda label: (self._robust[label] / self._n[label], -self._n[label], label))
        return [
            ClassCounts(task.vocabulary.name_of(label), self._n[label], self._correct[label], self._robust[label])
            for label in labels[:CLASSES]
        ]
