"""Saves clean and attacked images, and a sheet that marks the changed pixels."""

import re
from collections.abc import Callable, Container, Sequence
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from robustbench_clo.core.errors import explained
from robustbench_clo.core.outputs import OutputFolder
from robustbench_clo.core.threats import kind_of
from robustbench_clo.data.batch import Batch
from robustbench_clo.data.images import as_png, picture_of
from robustbench_clo.records.record import Record

TILE, CAPTION, GAP, RING = 224, 20, 8, 7
SHEET_COLUMNS, SHEET_PAIRS = 3, 24
SHEET, EXAMPLE = "sheet.png", re.compile(r"(\d+)_(.+)\.png")


class ExampleWriter:
    """Writes the files of --save-examples for one attack."""

    def __init__(
        self, folder: Path, rows: Container[int], budgets: Sequence[str], name_of: Callable[[int], str]
    ) -> None:
        """Check the folder, so that a run fails before any attack if the examples cannot be written."""
        self._folder, self._name_of = OutputFolder(folder, "--save-examples"), name_of
        self._cleared = False
        self._pairs: list[tuple[Record, Image.Image, Image.Image]] = []
        with explained(f"Examples cannot be written to {folder}"):
            self._folder.path.mkdir(parents=True, exist_ok=True)
        self._folder.require_free(
            name
            for name in self._folder.names("*.png")
            if name == SHEET
            or ((found := EXAMPLE.fullmatch(name)) and int(found[1]) in rows and found[2] in ("clean", *budgets))
        )

    def add(self, batch: Batch, records: Sequence[Record]) -> None:
        """Save a batch's clean images and successful attacks.

        The records are ordered by budget, so the sheet gets each image's smallest success.
        """
        self._clear()
        rows = {index: row for row, index in enumerate(batch.indices)}
        clean = {index: picture_of(batch.images[row]) for index, row in rows.items()}
        for index, picture in clean.items():
            self._save(picture, f"{index}_clean.png")
        for record in (each for each in records if each.broken):
            attacked = picture_of(record.paint(batch.images[rows[record.index]]))
            self._save(attacked, f"{record.index}_{record.budget}.png")
            if len(self._pairs) < SHEET_PAIRS and all(shown.index != record.index for shown, _, _ in self._pairs):
                self._pairs.append((record, clean[record.index], attacked))

    def draw_sheet(self) -> None:
        width, height = 2 * TILE + 3 * GAP, TILE + CAPTION + GAP
        count = max(1, len(self._pairs))
        sheet = Image.new("RGB", (width * min(count, SHEET_COLUMNS), height * -(-count // SHEET_COLUMNS)), "white")
        draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(13)
        if not self._pairs:
            draw.text((GAP, GAP), "The attack broke no image.", "black", font)
        for place, (record, clean, attacked) in enumerate(self._pairs):
            left, top = place % SHEET_COLUMNS * width + GAP, place // SHEET_COLUMNS * height + 2
            is_patch, count = kind_of(record.budget) == "patch", len(record.positions)
            pixels = f"{record.budget} patch" if is_patch else f"{count} pixel{'s' * (count > 1)}"
            predicted = self._name_of(int(record.attacked_scores.argmax()))
            draw.text((left, top), f"image {record.index}: {self._name_of(record.label)[:22]}", "black", font)
            draw.text((left + TILE + 2, top), f"{pixels}: {predicted[:22]}", "black", font)
            sheet.paste(tile(clean, []), (left, top + CAPTION))
            sheet.paste(tile(attacked, [] if is_patch else record.positions), (left + TILE + 2, top + CAPTION))
        self._save(sheet, SHEET)

    def _clear(self) -> None:
        """Remove an earlier run's examples once, since they would be mistaken for this run's."""
        if not self._cleared:
            self._folder.remove_ours(EXAMPLE.fullmatch, "*.png")
        self._cleared = True

    def _save(self, picture: Image.Image, name: str) -> None:
        self._folder.write(name, as_png(picture))


def tile(picture: Image.Image, positions: Sequence[int]) -> Image.Image:
    """Scale a picture to the size of a tile, and draw a ring around each of these pixel positions."""
    scale = TILE / max(picture.size)
    shown = picture.resize((round(picture.width * scale), round(picture.height * scale)), Image.Resampling.NEAREST)
    draw = ImageDraw.Draw(shown)
    for position in positions:
        y, x = ((part + 0.5) * scale for part in divmod(position, picture.width))
        # Two rings, so that one shows on any background.
        for radius, color in ((RING + scale / 2 + 1, "white"), (RING + scale / 2, "red")):
            draw.ellipse((x - radius, y - radius, x + radius, y + radius), outline=color, width=2)
    return shown
