import pytest
from toys import tinted, write_parquet


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    for split, count in (("train", 120), ("test", 30)):
        images, labels = tinted(count, seed=count)
        write_parquet(tmp_path / f"data/{split}.parquet", images, labels.tolist(), ["red", "green", "blue"], group=200)


@pytest.fixture
def _no_plot(monkeypatch):
    monkeypatch.setattr("robustbench_clo.training.folders.history_figure", lambda *_: b"")
