import json

import nbclient
import nbformat
import pytest

from tests.paths import ROOT

pytestmark = pytest.mark.slow

NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))


def run(number, folder, **parameters):
    """Runs a notebook with other parameters. Returns its text and the number of its pictures."""
    notebook = nbformat.read(NOTEBOOKS[number - 1], as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells), "Clear the outputs."
    (cell,) = [cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ())]
    for name, value in parameters.items():
        assert f"{name} = " in cell.source
        cell.source += f"\n{name} = {value!r}"
    nbclient.execute(notebook, cwd=folder, timeout=600)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    text = "".join(x.get("text") or x.data.get("text/plain", "") for x in outputs)
    return text, sum("image/png" in x.get("data", ()) for x in outputs)


def test_load_and_predict(trained, tmp_path):
    text, pictures = run(1, tmp_path, MODEL=str(trained))
    assert "logits (2, 3)" in text and pictures == 2


def test_fine_tune(backbone, tmp_path):
    text, pictures = run(2, tmp_path, PRETRAINED=str(backbone), SIZE=16, STEPS=2)
    assert "'label': 'digit " in text and pictures == 3
    config = json.loads((tmp_path / "runs/fine_tune/timm/config.json").read_text())
    assert config["label_names"][9] == "digit 9"


def test_inside_vit_and_pvt(trained, tmp_path):
    text, pictures = run(3, tmp_path, VIT=str(trained))
    assert "3136 queries, 49 keys" in text and pictures == 7


def test_detection_and_segmentation(tmp_path):
    text, pictures = run(4, tmp_path, BACKBONE="testing", STEPS=2)
    assert "(96, 128)" in text and "'detections'" in text and pictures == 8


def test_an_idea(tmp_path):
    text, pictures = run(5, tmp_path, SEEDS="0", CHANGES={"total_steps": 2, "model.num_layers": 1})
    assert "| sigmoid_vit " in text and pictures == 2
