"""The leaderboard's page in a real browser."""

import base64
import io
import re
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from browser import needs_browser, opened
from PIL import Image
from test_leaderboard import CLASSES, DATA, HOSTILE, named

import robustbench_clo as clo

pytestmark = needs_browser
MODELS = {"b": 0, HOSTILE: 0.02, "a": 0.2, "arm, seed 0": 0.4, "arm, seed 1": 0.6}
BOARD = """
title = "Our <board>"
notes = ["Toy models only."]
[models.a]
paper = "On <a>"
link = "https://example.org/a"
training = "By adding noise."
caveats = ["One model is noise."]
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    for name, wobble in MODELS.items():
        attacks = ["standard", "npixel-random"] if name == "a" else "standard"
        clo.evaluate(named(name, wobble), DATA, attacks, budget="1,2", queries=5, out=folder)
    clo.evaluate(named("b"), DATA, "standard", budget="2x2", queries=2, out=folder)
    (folder / "board.toml").write_text(BOARD)
    board = clo.leaderboard(folder, [folder / "board.html", folder / "board.csv"], gallery=2, dataset=DATA)
    with opened(folder / "board.html") as (page, trouble):
        yield page, folder, board.to_frame()
        assert (page.title(), trouble) == ("Our <board>", [])


@pytest.fixture
def page(site):
    site[0].evaluate("location.hash = ''; follow()")
    return site[0]


def table(page, selector=".board:visible table"):
    """The visible rows, each as a dictionary from the headings to the cells' text."""
    found = page.locator(selector)
    header = found.locator("th").all_text_contents()
    rows = found.locator("tbody tr:visible").evaluate_all(
        "rows => rows.map(row => [...row.cells].map(cell => cell.textContent))"
    )
    return [dict(zip(header, row, strict=True)) for row in rows]


def test_board_sort_and_filter_are_kept_in_the_link(page):
    page.locator(".tabs:visible").get_by_text("2 pixels").click()
    ranked = table(page)
    for descending in (True, False):
        page.locator(".board:visible").get_by_role("button", name="clean").click()
        values = [float(row["clean"].split()[0]) for row in table(page)]
        assert (values, len(set(values))) == (sorted(values, reverse=descending), 4)
    tested = [(row["p"], below["model"]) for row, below in pairwise(ranked) if row["p"]]
    assert [p.partition(" vs ")[2] for p, _ in tested] == [name for _, name in tested] != []
    page.fill("#filter", "A")
    before = table(page)
    page.reload()
    assert (table(page), page.input_value("#filter"), len(before)) == (before, "A", 3)
    assert "2 pixels" in page.inner_text(".board:visible p")
    page.fill("#filter", "ONERROR  img")
    assert (table(page)[0]["model"][:20], page.inner_text("#count")) == (
        HOSTILE[:20],
        "1 of 4 ranked, 0 of 1 not ranked",
    )
    page.select_option("#scenario", index=1)
    page.reload()
    assert "2×2 patch" in page.inner_text(".board:visible p")


def test_models_are_followed_across_budgets_and_seeds_are_one_row(page, site):
    ranked = site[2].dropna(subset="rank").query("threat == 'pixels'")
    means = ranked.pivot_table("best_known_acc", "arm", "pixels")
    overview = {row["model"]: row for row in table(page, "[data-kind=overview]")}
    for arm in ("a", "b", "arm"):
        shown = [float(overview[arm][title].lstrip("≤")) for title in ("1 pixel", "2 pixels")]
        assert shown == pytest.approx(100 * means.loc[arm], abs=0.051)
    assert ranked.query("arm == 'arm'").groupby("board")["rank"].nunique().tolist() == [1, 1]
    assert [row["seeds"][:1] for row in table(page) if row["model"] == "arm"] == ["2"]
    marks = "all => all.map(each => [each.parentNode.textContent, each.style.color])"
    colors = set(map(tuple, page.locator("td .marker, .legend .marker").evaluate_all(marks)))
    assert len(colors) == len(dict(colors)) == len({color for _, color in colors}) == 4
    patch_plot = page.locator(".scenario").nth(1).locator(".plots img").first.get_attribute("src")
    color = "#{:02x}{:02x}{:02x}".format(*map(int, re.findall(r"\d+", dict(colors)["b"])))
    assert color.encode() in base64.b64decode(patch_plot.partition(",")[2])


def test_details_explanations_and_the_csv(page, site):
    assert not page.locator(".unranked table").is_visible()
    assert "Toy models only." in page.inner_text("body")
    assert page.inner_text(".caveats:visible").startswith("One model is noise.\nWith 60 images")
    explained = set(page.locator("#terms dt").all_text_contents())
    assert set(table(page)[0]) - explained == {"rank", "model", "parameters"}
    page.locator(".board:visible").get_by_role("button", name="a", exact=True).click()
    page.reload()
    details = page.locator("dialog:visible")
    assert details.get_by_role("link", name="On <a>").get_attribute("href") == "https://example.org/a"
    assert "By adding noise." in details.inner_text()
    assert (details.locator(".repeat").count(), str(site[1].parent) in page.content()) == (2, False)
    page.keyboard.press("Escape")
    page.wait_for_url(lambda url: "row=" not in url)
    with page.expect_download() as download:
        page.get_by_text("Download CSV").click()
    assert Path(download.value.path()).read_bytes() == (site[1] / "board.csv").read_bytes()


def test_the_gallery_on_a_dark_phone(page):
    page.set_viewport_size({"width": 360, "height": 700})
    page.emulate_media(color_scheme="dark")
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    best = page.locator(".board:visible").get_by_role("button", name="best known").bounding_box()
    assert best["x"] + best["width"] < 360
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert page.locator(".gallery:visible img").count() == 4 * 2 * 2
    assert CLASSES[0] in page.locator(".classes").first.text_content()
    with Image.open(io.BytesIO(page.locator(".plots img").first.screenshot())) as plot:
        grey = np.asarray(plot.convert("L"))
    assert np.median(grey) < 40 < 150 < grey.max()
