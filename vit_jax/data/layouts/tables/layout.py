"""Whether an address is a table, a list or tar shards, or a folder of them with their images."""

import logging
from pathlib import Path

from vit_jax.data.damage import UnreachableError
from vit_jax.data.layouts.class_folders.folder_checks import ADVICE
from vit_jax.data.layouts.folder_names import IMAGE_WORDS, SPLIT_NAMES, is_packaging, words
from vit_jax.data.layouts.tables import finding
from vit_jax.data.layouts.tables.finding import NoLabelsError
from vit_jax.data.source import Address, Dataset
from vit_jax.errors import UserError, abridged
from vit_jax.names import fold

_LOG = logging.getLogger(__name__)


class _OverrulingError(UserError):
    """A fault in a table that is known to hold the labels."""


def open_layout(address: Address) -> Dataset | None:
    """Class folders with a table among them stay class folders, unless it overrules them."""
    path = address.path
    is_table = path.name.lower().endswith((*finding.TABLES, *finding.TARS, *finding.LISTS))
    if path.is_file() and is_table:
        if "submission" in path.stem.lower():
            raise UserError(f"{path} is a form for answers, and its labels are not true ones.")
        return _read(address, path.parent, [path], [])
    if is_table and not path.exists():
        raise UserError(f"There is no file {path}; for several, name their folder.")
    if address.is_tfds or not path.is_dir() or not (found := finding.label_files(path)):
        return None

    folders = finding.class_folders(path)
    tars = [file for file in found if file.name.lower().endswith(finding.TARS)]
    tables = [file for file in found if file not in tars]
    failure = None
    # An archive may lie beside what came out of it, and an index beside shards.
    for files in filter(None, (tables, tars if len(folders) < 2 else [])):
        try:
            return _read(address, path, files, folders)
        except UnreachableError:
            raise
        except UserError as error:
            failure = error if failure is None or isinstance(failure, NoLabelsError) else failure
    if failure is None:
        return None
    if not _may_be_classes(folders):
        if isinstance(failure, NoLabelsError) and any(
            fold(x.name) not in SPLIT_NAMES for x in folders
        ):
            names = abridged(sorted({folder.name for folder in folders}))
            raise NoLabelsError(f"{failure} And the folders ({names}) can't be classes. {ADVICE}")
        raise failure
    is_meant = _is_asked_for(address) or isinstance(failure, _OverrulingError)
    if len(folders) > 1 or (is_meant and not isinstance(failure, NoLabelsError)):
        raise failure
    _LOG.warning("The folders are taken as the classes, and no table is read. %s", failure)
    return None


def _read(address: Address, root: Path, files: list[Path], folders: list[Path]) -> Dataset | None:
    """Returns None if the folders are the classes, and the tables add nothing to them."""
    # Class folders need no Arrow, which is slow to import.
    from vit_jax.data.layouts.tables import assembly, lists, precedence, side_tables, survey

    tables = survey.read_tables(root, files, address)
    may_be_classes = _may_be_classes(folders)
    is_column = any(part.sheet.heading(lists.FOLDER) for part in tables.parts)
    if folders and fold(address.label_column or "") == lists.FOLDER and not is_column:
        return side_tables.class_folders_with(tables, address)
    try:
        seen = survey.survey(tables, address)
    except UserError as error:
        is_meant = _is_asked_for(address) and not isinstance(error, NoLabelsError)
        if (
            is_meant
            or len(folders) < 2
            or not may_be_classes
            or isinstance(error, UnreachableError)
        ):
            raise
        survey.pass_over_failures(tables)
        _LOG.info("The folders are taken as the classes, and no table gives labels. %s", error)
        return side_tables.class_folders_with(tables, address)
    has_keys = bool(address.split_column or address.group_column)
    if _is_asked_for(address) or precedence.overrules(seen, folders, may_be_classes, has_keys):
        try:
            seen = side_tables.joined(precedence.with_folders(seen, folders, address), address)
            return assembly.assemble(seen, address)
        except UnreachableError:
            raise
        except UserError as error:
            raise _OverrulingError(str(error)) from error
    _LOG.warning(
        "The folders are taken as the classes; to take the labels from %s, set label_column=%s.",
        seen.parts[0].sheet.path,
        ",".join(seen.columns.labels),
    )
    return side_tables.class_folders_with(tables, address)


def _is_asked_for(address: Address) -> bool:
    """Returns whether a key says that the labels are in a table."""
    keys = address.image_column, address.label_column, address.image_folder
    return any(keys) or address.problem not in (None, "single_label")


def _may_be_classes(folders: list[Path]) -> bool:
    names = {tuple(words(folder.name)) for folder in folders}
    are_parts = len(names) == 1 and IMAGE_WORDS & {*min(names)}  # As `skin_images_part_2` is.
    return not (are_parts or all(is_packaging(folder.name) for folder in folders))
