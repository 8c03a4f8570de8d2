"""What the source may know, and where."""

import ast
import re

import flax.linen as nn
import pytest

from tests.paths import ROOT
from tests.samples import tiny_pvt, tiny_resnet, tiny_vit
from vit_jax import models
from vit_jax.models.params.tree import param_shapes

PACKAGE = {x.relative_to(ROOT).as_posix(): x for x in sorted(ROOT.glob("vit_jax/**/*.py"))}
# Models, and the readers and writers of weights.
INSIDERS = ("vit_jax/models/", "vit_jax/checkpoints/", "vit_jax/weights/", "vit_jax/export/")
CLASSES = {"Classifier", "Network", "HEADS"}
CLASSES |= {type(x).__name__ for x in models.VARIANTS.values()}
CLASSES |= {x.__name__ for head in models.HEADS.values() for x in head.__mro__}
CLASSES -= {x.__name__ for x in nn.Module.__mro__}
# These layers' names are also words for other things: a key, a part of a batch, a result.
HOMONYMS = {"head", "backbone", "key", "query", "value", "out", "classes", "boxes", "mean", "norm"}
HOMONYMS |= {"cls"}  # WebDataset's ending for a label.


def outsiders():
    files = [x for name, x in PACKAGE.items() if not name.startswith(INSIDERS)]
    for path in (*files, *ROOT.glob("configs/*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            yield f"{path.relative_to(ROOT)}:{getattr(node, 'lineno', 0)}", node


def asks_class(node):
    is_test = isinstance(node, ast.Call) and ast.unparse(node.func) in ("isinstance", "issubclass")
    is_test |= isinstance(node, ast.Compare) and bool(
        re.search(r"type\(|__class__", ast.unparse(node))
    )
    is_test |= isinstance(node, ast.MatchClass)
    return is_test and not CLASSES.isdisjoint(re.findall(r"\w+", ast.unparse(node)))


def names_parameter(node, parts):
    if isinstance(node, ast.Subscript) and re.search(r"params('])?$", ast.unparse(node.value)):
        return isinstance(node.slice, ast.Constant)
    if not (isinstance(node, ast.Constant) and isinstance(node.value, str)):
        return False
    first, slash, _ = node.value.partition("/")
    return first in parts and (bool(slash) or first not in HOMONYMS)


@pytest.fixture(scope="module")
def parts():
    """Each layer's and each array's name, in any stock model."""
    modules = [tiny_vit(representation_size=2, stem_widths=(4,)), tiny_pvt("pvt_tiny")]
    modules.append(models.with_head(tiny_resnet(), "semantic_fpn"))
    return {part for x in modules for name in param_shapes(x) for part in name.split("/")}


def test_no_outsider_asks_a_models_class_or_names_its_parameters(parts):
    found = [
        place for place, x in outsiders() if asks_class(x) or names_parameter(x, parts - {"kernel"})
    ]
    assert not found


@pytest.mark.parametrize(
    "line",
    [
        "isinstance(x, models.Detector)",
        "type(x) is ResNet",
        "params['head']",
        "name.startswith('head/')",
        "leaf == 'pos_embedding'",
    ],
)
def test_that_check_finds_what_it_looks_for(parts, line):
    assert any(asks_class(x) or names_parameter(x, parts) for x in ast.walk(ast.parse(line)))
