"""An editable install finds any folder, but a wheel has only those that pyproject.toml lists."""

import tomllib

from tests.paths import ROOT


def test_the_wheel_has_every_folder_of_the_package():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = {".".join(x.parent.relative_to(ROOT).parts) for x in ROOT.glob("vit_jax/**/*.py")}
    assert set(listed) == folders | {"vit_jax.configs"}
