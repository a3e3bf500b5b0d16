import re
from pathlib import Path

from PIL import Image
from toys import noise, picture
from typer.testing import CliRunner

import robustbench_clo as clo
from robustbench_clo.cli import app


def test_draw():
    image = noise(1, 30)[0]
    picture(image).save("photo.png")
    result = CliRunner().invoke(app, ["draw", "photo.png", "--defense", "prosis3d:patch=8,measure=kl"])
    order = [int(number) for number in re.search(r"order: ([\d ]+)", result.stdout)[1].split()]
    assert order == clo.Prosis(8, "kl").rank(image[None])[0].tolist()
    assert Image.open("prosis.png").size == (1400, 420)
    assert sorted(clo.draw(dataset="shapes", row=3, defense="prosis2d:10", out="a/b.png")) == list(range(9))
    assert Path("a/b.png").exists()
    for arguments in (["photo.png", "--out", "photo.png"], ["photo.png", "--defense", "volumizer"], [], ["no.png"]):
        assert CliRunner().invoke(app, ["draw", *arguments]).exit_code == 2
