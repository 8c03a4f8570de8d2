"""Finds a recipe's file by its name, and reads its config."""

import inspect
import runpy
from pathlib import Path

from ml_collections import ConfigDict

from vit_jax.errors import UserError


def shipped() -> dict[str, Path]:
    """Returns the shipped recipes' files by name. A wheel has them inside the package."""
    package = Path(__file__).parents[1]
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.py"))}


def shipped_name(value: str) -> str | None:
    """Returns `RECIPE[:ARG]` with the recipe's bare name if it is shipped, and otherwise None."""
    path, colon, argument = locate(value).partition(":")
    names = [name for name, file in shipped().items() if file.samefile(path)]
    return f"{names[0]}{colon}{argument}" if names else None


def read_shipped(name: str) -> ConfigDict:
    """Returns the config of a `shipped_name`, whatever files the current folder has."""
    stem, colon, argument = name.partition(":")
    return read_recipe(f"{shipped()[stem]}{colon}{argument}")


def locate(value: str) -> str:
    """Returns `RECIPE[:ARG]` with a recipe's bare name replaced by its path."""
    name, colon, argument = value.partition(":")
    recipes, path = shipped(), Path(name).expanduser()
    if path.is_file():
        return f"{path}{colon}{argument}"
    if name.removesuffix(".py") in recipes:
        return f"{recipes[path.stem]}{colon}{argument}"
    raise UserError(f"There is no config file {name}; the recipes are {', '.join(recipes)}.")


def read_recipe(value: str) -> ConfigDict:
    """Runs the recipe `RECIPE[:ARG]`, and returns its config."""
    path, colon, argument = locate(value).partition(":")
    if "get_config" not in (names := runpy.run_path(path)):
        raise UserError(f"{path} is not a recipe, for it has no function get_config.")
    arguments = [argument] if colon else []
    try:
        inspect.signature(names["get_config"]).bind(*arguments)
    except TypeError as error:
        raise UserError(f"{value} does not fit that recipe's get_config: {error}.") from error
    return names["get_config"](*arguments)
