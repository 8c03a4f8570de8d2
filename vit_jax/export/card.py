"""Writes the model card of an export to a folder, from the weights and the record of their run.

A card is meant to be published, so it names data and weights only if they are not local files.
"""

import re
from pathlib import Path
from typing import Any

from vit_jax.config.preprocessing import Preprocessing
from vit_jax.errors import UserError
from vit_jax.io import storage
from vit_jax.io.files import read_json
from vit_jax.models.backbone import is_dense
from vit_jax.models.summary import architecture
from vit_jax.names import as_markdown
from vit_jax.weights.catalogue import CATALOGUE
from vit_jax.weights.sources import hub_revision, locate_source, read_weights
from vit_jax.weights.weights import Weights, digest_of

CARD = "README.md"

_SCORES = ("top1", "top5", "balanced_accuracy", "mean_ap", "r2", "mae", "miou", "pixel_accuracy")
_TASKS = {
    "single_label": "classifies an image. Its outputs are logits for a softmax",
    "multi_label": "tags an image. Each output is the logit of a sigmoid",
    "regression": "estimates values from an image. Its outputs are in the targets' own units",
}
_LOAD_WITH_TIMM = """import timm
from PIL import Image, ImageOps

{open_image}
model = timm.create_model("local-dir:FOLDER", pretrained=True).eval()  # Or "hf-hub:OWNER/NAME".
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
outputs = model(transform(image)[None])"""
_LOAD_WITH_TRANSFORMERS = """from PIL import Image, ImageOps
from transformers import AutoImageProcessor, {auto}

{open_image}
model = {auto}.from_pretrained("FOLDER")  # Or "OWNER/NAME".
processor = AutoImageProcessor.from_pretrained("FOLDER", backend="pil")
outputs = model(**processor(image, return_tensors="pt"))"""


def write_card(
    folder: Path, weights: Weights, format: str, source: str | None, warnings: list[str]
) -> None:
    """Writes the card. `source` is what the weights were loaded from, if anything."""
    module, pp = weights.module, weights.preprocessing
    record, results = _run_of(weights, source)
    base, origin = _origin(record, source)
    task, tag, auto = _TASKS[weights.problem], "image-classification", "ForImageClassification"
    if is_dense(module):
        task, tag, auto = (
            "gives each pixel a class",
            "image-segmentation",
            "ForSemanticSegmentation",
        )
    elif not module.num_classes:
        task, tag, auto = "gives the features of an image", "image-feature-extraction", ""
    code = _LOAD_WITH_TIMM if format == "timm" else _LOAD_WITH_TRANSFORMERS
    code = code.format(auto=f"AutoModel{auto}", open_image=_code_to_open_image(pp))

    header = [f"library_name: {format}", f"pipeline_tag: {tag}", "tags: [vit_jax]"]
    header += [f"base_model: {base}"] if base else []
    parts = [
        "\n".join(["---", *header, "---"]),
        f"# {architecture(module, weights.params, pp.size)}",
        f"This model {task}. It was exported from vit_jax. {origin}",
        f"## Use\n\n```python\n{code}\n```",
        "\n".join(f"- {warning}" for warning in warnings),
        f"## Scores\n\n{_scores(results)}",
        _training(record),
        f"## Preprocessing\n\n{_preprocessing(weights)}",
    ]
    if weights.labels:
        names = ", ".join(map(as_markdown, weights.labels))
        parts.append(f"## Outputs\n\nIn order, they are: {names}.")
    (folder / CARD).write_text("\n\n".join(filter(None, parts)) + "\n", "utf-8", "backslashreplace")


def _code_to_open_image(pp: Preprocessing) -> str:
    """Returns lines that read a file as we do: turned upright, and laid on any background."""
    lines = ['image = ImageOps.exif_transpose(Image.open("photo.jpg"))']
    if pp.background is not None:
        lines.append(f'background = Image.new("RGBA", image.size, {(pp.background,) * 3})')
        lines.append('image = Image.alpha_composite(background, image.convert("RGBA"))')
    lines.append(f'image = image.convert("{"L" if pp.channels == 1 else "RGB"}")')
    return "\n".join(lines)


def _run_of(weights: Weights, source: str | None) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the record of the weights' run, and its results if these weights scored them."""
    folder: storage.Location | None = locate_source(source) if source else None
    if not (source and folder and (folder / "checkpoints").is_dir()):
        return {}, {}
    record, results, resamples = (
        read_json(folder / name) if (folder / name).exists() else {}
        for name in ("run.json", "results.json", "resamples.json")
    )
    try:
        is_as_scored = digest_of(read_weights(str(folder), {})) == digest_of(weights)
    except UserError:
        is_as_scored = False
    return record, (resamples | results) if is_as_scored else {}  # Either may have the intervals.


def _origin(record: dict[str, Any], source: str | None) -> tuple[str | None, str]:
    """Returns the hub's id of the starting weights, if they have one, and a sentence on them."""
    start = record.get("weights", {})
    if start and not start["source"]:
        return None, "It was trained from scratch."
    name = start["source"] if start else source or ""
    on_hub = (start["hub_repository"], start["hub_revision"]) if start else hub_revision(name)
    if on_hub and on_hub[0]:
        return on_hub[0], f"It starts from {as_markdown(on_hub[0])}, at the commit {on_hub[1]}."
    if name in CATALOGUE:
        return None, f"It starts from {as_markdown(name)}."
    return None, "It starts from pretrained weights that are not named here." if start else ""


def _scores(results: dict[str, Any]) -> str:
    if not (names := [name for name in _SCORES if name in results]):
        return "No score was recorded for exactly these weights with this preprocessing."
    count, intervals = results["examples"], results.get("intervals", {})
    lines = ["| Score | Value | 95% interval |", "|---|---|---|"]
    for name in names:
        ends = " to ".join(f"{end:.4f}" for end in intervals.get(name, ()))
        lines.append(f"| {name} | {results[name]:.4f} | {ends} |")
    images = f"{count:,} images that the model was not trained on"
    if seen := results.get("examples_seen_in_training"):
        images = f"{count:,} images, **of which the model was trained on {seen:,}**"
    if results.get("labels_from_teacher"):
        images += ". **Their labels are a teacher model's**, so this is the agreement with it"
    return "\n".join([f"These are vit_jax's scores on {images}.", "", *lines])


def _training(record: dict[str, Any]) -> str:
    if "data" not in record:
        return ""
    keys, code = record["resolved"], record["code"]["vit_jax"]
    is_public = record["data"]["is_named"] and re.fullmatch(r"[\w/:.*]+", keys["dataset"])
    data = f" of {as_markdown(keys['dataset'])}" if is_public else ""
    commit = f", at the commit {code['commit']}{' with changes' * code['modified']}" if code else ""
    return (
        f"## Training\n\nIt took {record['steps']:,} steps of {keys['batch']} images, from "
        f"{record['data']['train']['images']:,} images{data}, with "
        f"{as_markdown(keys['optimizer'])} at a learning rate of {keys['base_lr']:g} and the "
        f"method {keys['method']}. The code was vit_jax "
        f"{record['versions'].get('vit_jax', '')}{commit}."
    )


def _preprocessing(weights: Weights) -> str:
    pp = weights.preprocessing
    size = f"{pp.size[0]}x{pp.size[1]} px"
    if is_dense(weights.module) and not pp.exact_size:
        resizing = f"keeps its shape, and is resized to fit within {size}"
    elif pp.squash and pp.crop_fraction == 1:
        resizing = f"is squashed to {size}"
    else:
        how = "is squashed" if pp.squash else "keeps its shape"
        resizing = f"{how}, and its central {pp.crop_fraction:.1%} is cut out at {size}"
    return (
        f"An image {resizing}, with the filter {pp.filter}. Its values are scaled from 0 to 1, and "
        f"normalised with the mean {pp.mean} and the deviation {pp.std}."
    )
