"""vit-jax [train] --config=RECIPE[:ARG] --workdir=DIR [--config.KEY=VALUE ...] [--dry_run]

Trains or fine-tunes a model, or runs a sweep or VTAB. The same command resumes it.
docs/config.md lists the keys.
"""

import contextlib
import json
import re
from collections.abc import Sequence
from typing import Any

from absl import flags
from ml_collections import ConfigDict, config_flags

from vit_jax.cli import launch
from vit_jax.cli.arguments import HelpRequestedError, parse, shared_flags
from vit_jax.cli.compilation import use_cache
from vit_jax.cli.config_keys import split_off_keys
from vit_jax.config.schema import flatten, is_module_field, kind_of
from vit_jax.config.settings import Settings
from vit_jax.devices import determinism
from vit_jax.errors import UserError, abridged
from vit_jax.io.storage import locate
from vit_jax.names import safe_message
from vit_jax.recipes import changes, files


def run(arguments: Sequence[str]) -> None:
    """Reads the config and trains, or with `--dry_run` prints the plan."""
    values, given = _parse(arguments)
    settings = _build_settings(values, given)
    if settings.deterministic:
        determinism.set_flag()
    if values.dry_run:
        _dry_run(settings, values)
        return
    launch.connect(values)
    use_cache()

    from vit_jax.training import provenance
    from vit_jax.transfer import run, vtab_report

    with provenance.started_by(arguments):
        results = run.train(settings, values.workdir)
    if settings.tasks:
        print(safe_message(vtab_report.table(results)))
        if failed := results["failed"]:
            first = next(iter(failed))
            raise UserError(f"No score for {abridged([*failed])}. {first}: {failed[first]}")
    elif not (settings.is_one_run or settings.ablate):
        print(safe_message(run.table(results)))


def _dry_run(settings: Settings, values: flags.FlagValues) -> None:
    """Prints the plan, for this machine's devices or for the GPUs that `--target` names."""
    from vit_jax.devices.target import Target

    target = None if values.target is None else Target.named(values.target)
    with target.standing_in() if target else contextlib.nullcontext():
        launch.connect(values)
        use_cache()

        from vit_jax.transfer.run import plan

        sheet = values.sheet and locate(values.sheet)
        report = plan(settings, values.workdir, sheet, overwrite=values.overwrite, target=target)
    print(json.dumps(report.figures) if values.json else safe_message("\n".join(report.lines)))


def parse_config(arguments: Sequence[str]) -> tuple[ConfigDict, str]:
    """Returns the recipe's config with the flags' changes, and the workdir."""
    values, given = _parse(arguments)
    return ConfigDict(changes.apply_changes(values.config.to_dict(), given)), values.workdir


def read_settings(arguments: Sequence[str]) -> Settings:
    """Returns the settings that a run with these `--config` flags would have."""
    return _build_settings(*_parse([*arguments, "--dry_run"]))


def _build_settings(values: flags.FlagValues, given: dict[str, Any]) -> Settings:
    file = str(config_flags.get_config_filename(values["config"]))
    name = files.shipped_name(file)
    as_written = None if name or not given else files.read_recipe(file).to_dict()
    return changes.settings_for(values.config.to_dict(), given, name, values.workdir, as_written)


def _parse(arguments: Sequence[str]) -> tuple[flags.FlagValues, dict[str, Any]]:
    """Returns the parsed flags, and the config keys that they set, with their values."""
    # ml_collections takes flags only for the keys that a config has, and a module may have any.
    arguments, fields = split_off_keys(arguments, is_module_field)
    keys = set()
    for index, argument in enumerate(arguments):
        if argument.startswith("--config="):
            arguments[index] = f"--config={files.locate(argument.removeprefix('--config='))}"
        elif index and arguments[index - 1] == "--config":
            arguments[index] = files.locate(argument)
        elif key := re.match(r"--(?:no)?config\.([^=]*)", argument):
            kind_of(key[1])  # Raises if there is no such key.
            keys.add(key[1])
    values = shared_flags("overwrite")
    config_flags.DEFINE_config_file(
        "config",
        help_string=f"a config file, or one of the recipes {', '.join(files.shipped())}.",
        flag_values=values,
        sys_argv=["vit-jax", *arguments],
    )
    flags.DEFINE_string("workdir", None, "the folder for the run's files.", flag_values=values)
    flags.DEFINE_bool("dry_run", False, "only check and size the run.", flag_values=values)
    flags.DEFINE_string("sheet", None, "a PNG file for the dry run's examples.", flag_values=values)
    meaning = "GPUs to size the dry run for, such as h100:8, which this machine need not have."
    flags.DEFINE_string("target", None, meaning, flag_values=values)
    flags.DEFINE_bool("json", False, "print the dry run's figures as JSON.", flag_values=values)
    launch.define_flags(values)
    try:
        parse(values, arguments, __doc__, required=["config"])
    except (HelpRequestedError, UserError):
        raise
    except Exception as error:  # The config file is a program, and may fail in any way.
        raise UserError(f"The config file failed: {type(error).__name__}: {error}") from error
    if not (values.workdir or values.dry_run):
        raise UserError(f"--workdir is required: {values['workdir'].help}")
    if values.sheet and not (values.dry_run and values.sheet.lower().endswith(".png")):
        raise UserError("--sheet goes with --dry_run, and names a .png file.")
    if (values.target is not None or values.json) and not values.dry_run:
        raise UserError("--target and --json go with --dry_run.")
    if values.overwrite and not values.sheet:
        raise UserError("--overwrite is only for --sheet. A workdir is never written over.")
    config = flatten(values.config.to_dict())
    return values, {key: config[key] for key in sorted(keys)} | fields
