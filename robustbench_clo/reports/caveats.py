"""What a reader must know before trusting the rows of one scenario."""

from collections.abc import Iterator, Sequence

from robustbench_clo.core.intervals import wilson
from robustbench_clo.records.consistency import STANDARD
from robustbench_clo.reports.plain_words import ENOUGH_IMAGES
from robustbench_clo.reports.ranking import BoardRow
from robustbench_clo.search.protocols import load_attack


def caveats_of(board_rows: Sequence[BoardRow]) -> Iterator[str]:
    result, ranked = board_rows[0].result, [each for each in board_rows if each.rank]
    if (n := result.row.n) < ENOUGH_IMAGES:
        low, high = wilson(n // 2, n)
        yield f"With {n:,} images, an accuracy near 50% is uncertain by {50 * (high - low):.0f} points either way."
    if not ranked:
        yield f"Nothing here is ranked. A ranking needs an untargeted run of {STANDARD} on held-out images."
        return
    standard = load_attack(STANDARD)
    usual = standard.instance.default_queries(result.manifest.framing.pixels)
    if (fewest := min(each.result.row.queries for each in ranked)) < usual:
        yield f"Searches had as few as {fewest:,} passes for each image. The usual {usual:,} would leave less accuracy."
    if unconverged := sum(not each.known.row.converged for each in ranked):
        yield f"In {unconverged:,} of {len(ranked):,} ranked results the search had not converged, which ≤ marks."
    if any(each.result.row.attack_version != standard.identity.version for each in ranked):
        yield f"Some rows were made with another version of {STANDARD} than today's v{standard.identity.version}."
    if any(each.less_attacked for each in ranked):
        yield "Some rows were attacked more than others. Those that may owe their rank to it are flagged less-attacked."
