"""Users' names and addresses on the terminal, in the log and on pictures."""

import io
import logging
import os
import subprocess
import warnings

import numpy as np
import pytest

from tests.samples import colour_folders, model_of, tiny_vit
from vit_jax.errors import UserError, abridged
from vit_jax.io import console
from vit_jax.io.spreadsheets import write_rows
from vit_jax.names import quoted, without_secrets
from vit_jax.visualize import mistakes, overlays, sheets

NAME = "a\x1b[2J\x9b\r\x07\u202eb"
SHOWN = r"a\x1b[2J\x9b\r\x07\u202eb"


def test_no_route_passes_a_control_character(caplog):
    logging.getLogger("vit_jax.data").warning("Ignored: %s, 100%%.", NAME)
    assert caplog.messages == [f"Ignored: {SHOWN}, 100%."]
    assert str(UserError(NAME)) == SHOWN
    assert console.columns([[NAME + "\n"]]) == abridged([NAME + "\n"]) == SHOWN + r"\n"
    write_rows(table := io.StringIO(), [[NAME, "é"]])
    assert table.getvalue() == f"{SHOWN},é\r\n"
    with console.progress_bar("{a} [/b]", 1) as advance:
        advance()


def test_commands_print_a_class_name_with_escapes(command, tmp_path):
    labels = (NAME, "b", "c")
    model_of(tiny_vit(), labels=labels).export(tmp_path / "a.npz", "npz")
    data = colour_folders(tmp_path / "data", 1, colours=dict.fromkeys(labels, (99, 99, 99)))
    model = f"--model={tmp_path}/a.npz"
    for arguments in (
        ["eval", model, f"--dataset={data}"],
        ["predict", model, data],
        ["predict", model, "--csv", data],
        ["predict", model, data / NAME / "missing.png"],
    ):
        _, out, err = command(*arguments)
        assert SHOWN in out + err and "".join((out + err).splitlines()).isprintable()


@pytest.mark.parametrize(
    "path", ["runs/a", "my runs/it's $HOME; é*", NAME + "'\\\n1", os.fsdecode(b"caf\xe9")]
)
def test_a_shell_reads_a_quoted_path_back(path):
    assert quoted(path).isprintable()
    echoed = subprocess.check_output(["bash", "-c", f"printf %s --model={quoted(path)}"])
    assert echoed == b"--model=" + os.fsencode(path)


@pytest.mark.parametrize(
    ("message", "public"),
    [
        ("https://token@host/a.pth", "https://***@host/a.pth"),
        ("http://me:p@ss@host:80/a", "http://***@host:80/a"),
        ("https://me:a/b@host/a", "https://***@host/a"),
        ("Got https://host/a.npz?sig=1&t=2#depth=2 now", "Got https://host/a.npz?***#depth=2 now"),
        ("exceeded with url: /a.npz?sig=1 (Caused", "exceeded with url: /a.npz?*** (Caused"),
        ("hf://model@v1 hf://me/model@v1 gs://b/a@2x.png what?.png", None),
    ],
)
def test_the_secrets_of_an_address_are_hidden(message, public, caplog):
    logging.getLogger("vit_jax.checkpoints").warning("%s", message)
    shown = {without_secrets(message), str(UserError(message)), *caplog.messages}
    assert shown == {public or message}


def test_different_names_look_different_on_pictures():
    pixels, names = np.zeros((64, 200, 3), np.uint8), "éüжλ猫犬"
    found = {"index": 0, "score": 1, "box": [0, 0, 9, 9]}
    drawn = [sheets.contact_sheet([(x, pixels)], 1) for x in names]
    drawn += [overlays.draw_detections(pixels, [found | {"label": x}]) for x in names]
    assert len({picture.tobytes() for picture in drawn}) == 2 * len(names)
    assert sheets.drawable("e\u0301ж猫\x1b") == r"éж\u732b\x1b"


def test_a_figure_with_missing_characters_raises_no_warning(tmp_path):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        mistakes.write_confusion(np.eye(2, dtype=int), ["猫", NAME], tmp_path)
    assert "猫" in (tmp_path / "confusion.csv").read_text()
