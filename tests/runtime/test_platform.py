"""Locked files, long or undecodable file names, and the encoding of stdout."""

import io
import os
import sys
from pathlib import Path

import pytest
from helpers import FAST_OPTIONS, write_dataset

import omni_tf
from omni_tf.runtime.files import append_suffix, read_csv, write_atomically, write_csv, write_json
from omni_tf.runtime.logs import log_status
from omni_tf.storage import ModelDirectory
from omni_tf.storage.history import write_history


@pytest.fixture
def locked_names(monkeypatch):
    """Return a set of file names that cannot be replaced, as open files on Windows cannot."""
    names, replace = set(), os.replace

    def replace_unless_locked(source, destination):
        if Path(destination).name in names and Path(destination).exists():
            raise PermissionError(13, "Access is denied")
        replace(source, destination)

    monkeypatch.setattr(os, "replace", replace_unless_locked)
    return names


def test_a_locked_history_csv_is_skipped_and_commands_read_every_row(tmp_path, locked_names):
    model, rows = ModelDirectory("teacher", tmp_path), [{"step": n, "loss": 0.5} for n in (1, 2)]
    locked_names.add("history.csv")
    write_history(model, rows[:1])
    write_history(model, rows)
    assert model.read_history() == rows
    assert sorted(path.name for path in tmp_path.iterdir()) == ["history.csv", "history.json"]
    locked_names.clear()
    write_history(model, rows)
    assert len(read_csv(tmp_path / "history.csv")) == 2


def test_a_locked_result_gets_a_numbered_name(tmp_path, locked_names, capsys):
    locked_names.add("areas.csv")
    for area in 1, 2, 3:
        with write_atomically(tmp_path / "areas.csv") as temporary_path:
            write_csv(temporary_path, [{"area": area}])
    areas = {path.name: read_csv(path)[0]["area"] for path in tmp_path.iterdir()}
    assert areas == {"areas.csv": "1", "areas-2.csv": "2", "areas-3.csv": "3"}
    assert "the new version is areas-3.csv" in capsys.readouterr().out


def test_a_locked_file_that_commands_read_is_an_error(tmp_path, locked_names):
    locked_names.add("score.json")
    write_json(tmp_path / "score.json", 1)
    with pytest.raises(omni_tf.UserError, match=r"score\.json is open in another program"):
        write_json(tmp_path / "score.json", 2)


@pytest.mark.parametrize(("encoding", "expected"), [("utf-8", "猫"), ("cp1252", r"\u732b")])
def test_messages_escape_what_stdout_cannot_encode(monkeypatch, encoding, expected):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(buffer := io.BytesIO(), encoding))
    log_status("note", "caf\udce9 \ud800 猫")
    assert buffer.getvalue().decode(encoding).split() == ["note", r"caf\xe9", r"\ud800", expected]


@pytest.mark.parametrize("character", ["a", "猫"], ids=ascii)
def test_a_long_file_name_is_truncated_between_characters_and_stays_unique(character):
    names = {append_suffix(f"images/{character * 255}{index}", "_mask.png") for index in (1, 2)}
    assert len(names) == 2
    for path in map(Path, names):
        assert set(path.name.partition("-")[0]) == {character} and path.name.endswith("_mask.png")
        assert 253 <= len(os.fsencode(path.name)) <= 255 and path.parent.name == "images"


@pytest.mark.draws
@pytest.mark.usefixtures("fake_trainer")
@pytest.mark.skipif(sys.platform != "linux", reason="Other file systems reject such names.")
def test_file_names_that_are_not_utf8_reach_figures_tables_and_the_report(tmp_path, monkeypatch):
    data = write_dataset(tmp_path / "data", train=2, val=1, unlabeled=2)
    for path in list(data.rglob("*.png")):
        path.rename(path.with_name(f"caf\udce9{path.name}"))
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "utf-8"))
    run = tmp_path / "r\udce9n"
    omni_tf.train(data=data, run=run, tensorboard=True, **FAST_OPTIONS | {"steps": 1})
    assert omni_tf.evaluate(run=run).html.encode()
    assert r"caf\xe92" in (run / "report.html").read_text("utf-8")
    write_csv(tmp_path / "names.csv", [{"name": "caf\udce9"}, {"name": "caf\udce8"}])
    assert [row["name"] for row in read_csv(tmp_path / "names.csv")] == [r"caf\xe9", r"caf\xe8"]
