"""Defines the flags that commands share, and parses a command's arguments."""

import importlib
import itertools
import runpy
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from absl import flags

from vit_jax.config.class_lists import class_names
from vit_jax.errors import UserError, suggestion


class HelpRequestedError(Exception):
    """Ends a command early. The message is the command's help."""


def shared_flags(*names: str) -> flags.FlagValues:
    """Returns a new set of flags for a command, with the named ones of those that several take."""
    every = flags.FlagValues()
    for name, meaning in {
        "model": "a model's name, an address, a file or folder of weights, or a workdir.",
        "classes": "for CLIP or SigLIP, names with commas between, or a .txt file of one a line.",
        "dataset": "the data set's folder or file, or its name in TFDS.",
        "split": "the split or slice to score; by default the labelled evaluation split.",
        "tfds_data_dir": "where TFDS keeps its data sets.",
        "tfds_manual_dir": "where TFDS finds files that were downloaded by hand.",
    }.items():
        flags.DEFINE_string(name, None, meaning, flag_values=every)
    for name, meaning in {
        "json": "print JSON.",
        "skip_unreadable": "leave out images that can't be read.",
        "overwrite": "replace files even if they are not this command's own earlier output.",
    }.items():
        flags.DEFINE_bool(name, False, meaning, flag_values=every)
    meaning = "for CLIP or SigLIP, a text with {} for the class's name. Several are averaged."
    flags.DEFINE_multi_string("prompt", None, meaning, flag_values=every)
    flags.DEFINE_integer("batch", 64, "the batch size.", lower_bound=1, flag_values=every)
    meaning = "how many tokens each of a ViT's blocks merges: faster, and less accurate."
    flags.DEFINE_integer("merge_tokens", None, meaning, lower_bound=0, flag_values=every)
    meaning = "the type of matmul operands; auto is bfloat16 where the hardware has it."
    precisions = ["auto", "float32", "bfloat16"]
    flags.DEFINE_enum("precision", "auto", precisions, meaning, flag_values=every)

    values = flags.FlagValues()
    for name in names:
        values[name] = every[name]
    return values


def text_options(values: flags.FlagValues) -> dict[str, Any]:
    """Returns `--classes` and `--prompt` as the keywords of `vit_jax.load`."""
    classes = None if values.classes is None else class_names(values.classes)
    return {"classes": classes, "prompt": values.prompt and "|".join(values.prompt)}


def parse(
    values: flags.FlagValues,
    arguments: Sequence[str],
    usage: str | None,
    *,
    required: Sequence[str] = (),
    positional: bool = False,
) -> list[str]:
    """Runs each `--import`, sets the flags in `values`, and returns the positional arguments."""
    meaning = "a Python file or module that calls vit_jax.register; it may be given several times."
    flags.DEFINE_multi_string("import", [], meaning, flag_values=values)
    if {"-h", "--help", "--helpfull"} & set(arguments):
        described = (f"  --{name}: {values[name].help}" for name in values if "." not in name)
        raise HelpRequestedError("\n".join([usage or "", *described]))
    if any(argument.startswith(("--jax_", "--nojax_")) for argument in arguments):
        import jax

        jax.config.config_with_absl()
    # Imports come first, because parsing reads the recipe, which may name what they register.
    for previous, argument in itertools.pairwise(["", *arguments]):
        if previous == "--import" or argument.startswith("--import="):
            _run_import(argument.removeprefix("--import="))

    values.append_flag_values(flags.FLAGS)  # These are the flags of absl and JAX.
    try:
        rest = values(["vit-jax", *arguments])[1:]
    except flags.UnrecognizedFlagError as error:
        hint = suggestion(f"--{error.flagname}", [f"--{name}" for name in values])
        raise UserError(f"There is no flag --{error.flagname}.{hint}") from error
    except flags.Error as error:
        # ml_collections wraps a recipe's own error in another, whose message is a traceback.
        cause: BaseException = error
        while "Traceback" in str(cause) and cause.__context__:
            cause = cause.__context__
        raise UserError(str(cause).partition("\n")[0]) from error
    flags.FLAGS.mark_as_parsed()  # Libraries read their own flags from there.
    for name in values:
        if name.startswith("jax_") and values[name].present:
            import jax

            jax.config.update(name, values[name].value)

    if rest and not positional:
        raise UserError(f"{rest[0]!r} was not expected; flags are written --name=value.")
    for name in required:
        if not values[name].value:
            raise UserError(f"--{name} is required: {values[name].help}")
    _refuse_unused_flags(values)
    return rest


def _refuse_unused_flags(values: flags.FlagValues) -> None:
    """Raises an error for a shared flag that would have no effect."""
    if "out" in values and values.overwrite and not values.out:
        raise UserError("--overwrite has no effect without --out. Add --out=DIR, or leave it out.")
    for name in ("tfds_data_dir", "tfds_manual_dir"):
        if name in values and values[name].value and Path(values.dataset).expanduser().exists():
            raise UserError(
                f"--{name} has no effect, because {values.dataset} is a path and not the name of a "
                "TFDS data set. Leave it out."
            )


def _run_import(name: str) -> None:
    """Runs a user's Python file or imports their module, so that it registers what it defines."""
    path = Path(name).expanduser()
    is_module = all(part.isidentifier() for part in name.split(".")) and path.suffix != ".py"
    if not (path.is_file() or is_module):
        raise UserError(f"There is no file {name!r} to --import.")
    folder = str((path.parent if path.is_file() else Path()).resolve())
    sys.path.insert(0, folder)  # Like a script, it can import the modules beside it.
    try:
        if path.is_file():
            runpy.run_path(str(path), run_name=path.stem)
        else:
            importlib.import_module(name)
    except UserError:
        raise
    except Exception as error:  # A user's program may fail in any way.
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(path)]
        place = f"--import={name}, line {lines[-1]}," if lines else f"--import={name}"
        raise UserError(f"{place} failed: {type(error).__name__}: {error}") from error
    finally:
        sys.path.remove(folder)
