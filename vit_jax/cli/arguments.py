"""Parsing one command's absl flags."""

from collections.abc import Sequence
from pathlib import Path

from absl import flags

from vit_jax.cli import imports
from vit_jax.errors import UserError, suggestion


class HelpRequestedError(Exception):
    """Ends a command early. The message is its help."""


def parse(
    values: flags.FlagValues,
    arguments: Sequence[str],
    usage: str | None,
    *,
    required: Sequence[str] = (),
    positional: bool = False,
) -> list[str]:
    """Fills in `values`, and returns the positional arguments."""
    flags.DEFINE_multi_string("import", [], imports.HELP, flag_values=values)
    if {"-h", "--help", "--helpfull"} & set(arguments):
        described = (f"  --{name}: {values[name].help}" for name in values if "." not in name)
        raise HelpRequestedError("\n".join([usage or "", *described]))
    if any(argument.startswith(("--jax_", "--nojax_")) for argument in arguments):
        import jax

        jax.config.config_with_absl()
    imports.run_all(
        arguments
    )  # A recipe, which is read with the flags, may name what they register.
    values.append_flag_values(flags.FLAGS)  # Those of absl and JAX.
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
    flags.FLAGS.mark_as_parsed()  # Libraries read their own flags.
    _apply_jax_flags(values)

    if rest and not positional:
        raise UserError(f"{rest[0]!r} was not expected; flags are written --name=value.")
    for name in required:
        if not values[name].value:
            raise UserError(f"--{name} is required: {values[name].help}")
    _check_tfds_flags(values)
    return rest


def _check_tfds_flags(values: flags.FlagValues) -> None:
    """TFDS's folders are searched only for a data set that is given by its name."""
    for name in ("tfds_data_dir", "tfds_manual_dir"):
        if name in values and values[name].value and Path(values.dataset).expanduser().exists():
            raise UserError(
                f"--{name} has no effect, because {values.dataset} is a path and not the name of a "
                "TFDS data set. Leave it out."
            )


def _apply_jax_flags(values: flags.FlagValues) -> None:
    for name in values:
        if name.startswith("jax_") and values[name].present:
            import jax

            jax.config.update(name, values[name].value)


def define_data_flags(values: flags.FlagValues) -> None:
    """The flags of the commands that score a model on a split."""
    for name, meaning in {
        "dataset": "a folder, a TFDS name, or a JSON file of COCO's.",
        "split": "a split or a slice; by default the labelled evaluation split.",
        "tfds_data_dir": "where TFDS keeps its data.",
        "tfds_manual_dir": "where TFDS finds files that were downloaded by hand.",
    }.items():
        flags.DEFINE_string(name, None, meaning, flag_values=values)
    flags.DEFINE_integer("batch", 64, "images at a time.", lower_bound=1, flag_values=values)


def define_source_flag(values: flags.FlagValues) -> None:
    """`--model`."""
    flags.DEFINE_string("model", None, "a name, address, path or workdir.", flag_values=values)


def define_merging_flag(values: flags.FlagValues) -> None:
    """`--merge_tokens`."""
    meaning = "how many tokens each of a ViT's blocks merges: faster, and less accurate."
    flags.DEFINE_integer("merge_tokens", None, meaning, lower_bound=0, flag_values=values)


def define_overwrite_flag(values: flags.FlagValues) -> None:
    """Adds `--overwrite` to a command that writes outputs."""
    meaning = "replace files even if they are not this command's own earlier output."
    flags.DEFINE_bool("overwrite", False, meaning, flag_values=values)


def require_out(values: flags.FlagValues) -> None:
    """Refuses `--overwrite` where an optional `--out` is not given."""
    if values.overwrite and not values.out:
        raise UserError("--overwrite has no effect without --out. Add --out=DIR, or leave it out.")


def define_model_flags(values: flags.FlagValues) -> None:
    """The flags of the commands that run a trained model."""
    define_source_flag(values)
    flags.DEFINE_enum(
        "precision",
        "auto",
        ["auto", "float32", "bfloat16"],
        "the type of matmul operands; auto is bfloat16 where the hardware has it.",
        flag_values=values,
    )
    flags.DEFINE_bool("json", False, "print JSON.", flag_values=values)
    flags.DEFINE_bool(
        "skip_unreadable", False, "leave out images that can't be read.", flag_values=values
    )
