"""vit-jax [train] --config=RECIPE[:ARG] --workdir=DIR [--config.KEY=VALUE ...]

Trains or fine-tunes a model. The same command resumes it. docs/config.md lists the keys.
"""

import re
from collections.abc import Sequence
from pathlib import Path

from absl import flags
from ml_collections import ConfigDict, config_flags

import vit_jax
from vit_jax.cli.arguments import HelpRequestedError, parse
from vit_jax.cli.compilation import use_cache
from vit_jax.config.schema import default_config, flatten, read_config, unknown_key
from vit_jax.errors import UserError


def run(arguments: Sequence[str]) -> None:
    """Reads the config, and trains."""
    config, workdir = parse_config(arguments)
    settings = read_config(config)

    from vit_jax.training.run import train

    use_cache()
    train(settings, workdir)


def parse_config(arguments: Sequence[str]) -> tuple[ConfigDict, str]:
    """The recipe's config with the flags' changes, and the workdir."""
    arguments = list(arguments)
    keys = flatten(default_config().to_dict())
    for index, argument in enumerate(arguments):
        if argument.startswith("--config="):
            arguments[index] = f"--config={_locate(argument.removeprefix('--config='))}"
        elif index and arguments[index - 1] == "--config":
            arguments[index] = _locate(argument)
        elif (key := re.match(r"--(?:no)?config\.([^=]*)", argument)) and key[1] not in keys:
            raise unknown_key(key[1])

    values = flags.FlagValues()
    config_flags.DEFINE_config_file(
        "config",
        help_string=f"a config file, or one of the recipes {', '.join(_recipes())}.",
        flag_values=values,
        sys_argv=["vit-jax", *arguments],
    )
    flags.DEFINE_string("workdir", None, "the folder for the run's files.", flag_values=values)
    try:
        parse(values, arguments, __doc__, required=["config", "workdir"])
    except (HelpRequestedError, UserError):
        raise
    except Exception as error:  # The config file is a program, and may fail in any way.
        raise UserError(f"The config file failed: {type(error).__name__}: {error}") from error
    return values.config, values.workdir


def _recipes() -> dict[str, Path]:
    """A wheel has the recipes inside the package, and a checkout has them beside it."""
    package = Path(vit_jax.__file__).parent
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.py"))}


def _locate(value: str) -> str:
    """Replaces a recipe's bare name by its path."""
    name, colon, argument = value.partition(":")
    path, recipes = Path(name).expanduser(), _recipes()
    if path.is_file():
        return f"{path}{colon}{argument}"
    if name.removesuffix(".py") in recipes:
        return f"{recipes[path.stem]}{colon}{argument}"
    raise UserError(f"There is no config file {name}; the recipes are {', '.join(recipes)}.")
