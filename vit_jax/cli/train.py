"""vit-jax [train] --config=RECIPE[:ARG] --workdir=DIR [--config.KEY=VALUE ...] [--dry_run]

Trains or fine-tunes a model, or runs a sweep or VTAB. The same command resumes it.
docs/config.md lists the keys.
"""

import re
from collections.abc import Sequence
from pathlib import Path

from absl import flags
from ml_collections import ConfigDict, config_flags

import vit_jax
from vit_jax.cli import launch
from vit_jax.cli.arguments import HelpRequestedError, parse
from vit_jax.cli.compilation import use_cache
from vit_jax.config import sweep
from vit_jax.config.schema import default_config, flatten, read_config, unknown_key
from vit_jax.config.settings import Settings
from vit_jax.errors import UserError, abridged


def run(arguments: Sequence[str]) -> None:
    """Reads the config, and trains or plans."""
    values = _parse(arguments)
    settings = read_config(values.config)
    launch.connect(values)
    use_cache()
    if values.workdir and _recipes()["small_data"].samefile(_config_file(values)):
        settings = _as_it_began(settings, arguments, values.workdir)

    from vit_jax.transfer import run, vtab_report

    if values.dry_run:
        print(run.plan(settings, values.workdir))
        return
    results = run.train(settings, values.workdir)
    if settings.tasks:
        print(vtab_report.table(results))
        if failed := results["failed"]:
            first = next(iter(failed))
            raise UserError(f"No score for {abridged([*failed])}. {first}: {failed[first]}")
    elif not settings.is_one_run:
        print(run.table(results))


def parse_config(arguments: Sequence[str]) -> tuple[ConfigDict, str]:
    """The recipe's config with the flags' changes, and the workdir."""
    values = _parse(arguments)
    return values.config, values.workdir


def _as_it_began(settings: Settings, arguments: Sequence[str], workdir: str) -> Settings:
    """A run that began when `small_data` meant `small_data_plain` goes on under its command."""
    from vit_jax.training.workdir import holds_run

    plain = read_config(_parse(arguments, "small_data_plain").config)
    return plain if holds_run(Path(workdir).expanduser(), plain) else settings


def _config_file(values: flags.FlagValues) -> str:
    return str(config_flags.get_config_filename(values["config"])).partition(":")[0]


def _parse(arguments: Sequence[str], recipe: str | None = None) -> flags.FlagValues:
    """`recipe` takes the place of the one that the arguments name."""
    arguments = list(arguments)
    keys, given = flatten(default_config().to_dict()), set()
    for index, argument in enumerate(arguments):
        if argument.startswith("--config="):
            arguments[index] = f"--config={_locate(argument.removeprefix('--config='), recipe)}"
        elif index and arguments[index - 1] == "--config":
            arguments[index] = _locate(argument, recipe)
        elif key := re.match(r"--(?:no)?config\.([^=]*)", argument):
            if key[1] not in keys:
                raise unknown_key(key[1])
            given.add(key[1])

    values = flags.FlagValues()
    config_flags.DEFINE_config_file(
        "config",
        help_string=f"a config file, or one of the recipes {', '.join(_recipes())}.",
        flag_values=values,
        sys_argv=["vit-jax", *arguments],
    )
    flags.DEFINE_string("workdir", None, "the folder for the run's files.", flag_values=values)
    flags.DEFINE_bool(
        "dry_run", False, "check and size the run, and write nothing.", flag_values=values
    )
    launch.define_flags(values)
    try:
        parse(values, arguments, __doc__, required=["config"])
    except (HelpRequestedError, UserError):
        raise
    except Exception as error:  # The config file is a program, and may fail in any way.
        raise UserError(f"The config file failed: {type(error).__name__}: {error}") from error
    if not (values.workdir or values.dry_run):
        raise UserError(f"--workdir is required: {values['workdir'].help}")
    _pin_swept_keys(values.config, given)
    return values


def _pin_swept_keys(config: ConfigDict, given: set[str]) -> None:
    """A flag takes the place of the values that the recipe's sweep has for its key."""
    if not (both := sorted(given.intersection(sweep.swept_keys(config.get("sweep"))))):
        return
    if "sweep" in given:
        raise UserError(f"{both[0]} is both set and swept; leave it out of one of the two flags.")
    values = flatten(config.to_dict())
    config.sweep = sweep.pinned(config.sweep, {key: values[key] for key in both})


def _recipes() -> dict[str, Path]:
    """A wheel has the recipes inside the package, and a checkout has them beside it."""
    package = Path(vit_jax.__file__).parent
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.py"))}


def _locate(value: str, replacement: str | None) -> str:
    """Replaces a recipe's bare name by its path."""
    name, colon, argument = value.partition(":")
    recipes = _recipes()
    path = recipes[replacement] if replacement else Path(name).expanduser()
    if path.is_file():
        return f"{path}{colon}{argument}"
    if name.removesuffix(".py") in recipes:
        return f"{recipes[path.stem]}{colon}{argument}"
    raise UserError(f"There is no config file {name}; the recipes are {', '.join(recipes)}.")
