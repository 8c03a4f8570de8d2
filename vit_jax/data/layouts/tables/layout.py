"""Opens a table, a list or tar shards, or a folder of them with their images."""

import logging
from pathlib import Path

from vit_jax.data.damage import UnreachableError
from vit_jax.data.layouts.class_folders.folder_checks import ADVICE
from vit_jax.data.layouts.folder_names import SPLIT_NAMES
from vit_jax.data.layouts.tables import finding
from vit_jax.data.layouts.tables.finding import NoLabelsError
from vit_jax.data.source import Address, Dataset
from vit_jax.errors import UserError, abridged
from vit_jax.names import fold

_LOG = logging.getLogger(__name__)


class _BadLabelsError(UserError):
    """A fault in a table that is known to hold the labels."""


def open_layout(address: Address) -> Dataset | None:
    """Returns the data set, or None if there are no tables or they add nothing to class folders."""
    path = address.path
    if path.is_dir():
        files = [] if address.is_tfds else finding.label_files(path)
        return _open_folder(address, files) if files else None
    if not path.name.lower().endswith(finding.CSV + finding.PARQUET + finding.LISTS + finding.TARS):
        return None
    if not path.exists():
        raise UserError(f"There is no file {path}; for several, name their folder.")
    if "submission" in path.stem.lower():
        raise UserError(f"{path} is a form for answers, and its labels are not true ones.")
    trains_on_purpose = address.label_column and not address.model_classes
    if finding.holds_predictions(path) and not trains_on_purpose:
        raise UserError(finding.PREDICTIONS % path)
    return _open_tables(address, path.parent, [path], [])


def _open_folder(address: Address, files: list[Path]) -> Dataset | None:
    """Tries a folder's tables, then its tars, and then leaves it to be read as class folders."""
    folders = finding.class_folders(address.path)
    tars = [file for file in files if file.name.lower().endswith(finding.TARS)]
    tables = [file for file in files if file not in tars]
    failure = None
    # An archive may lie beside what came out of it, and an index beside shards.
    for attempt in filter(None, (tables, tars if len(folders) < 2 else [])):
        try:
            return _open_tables(address, address.path, attempt, folders)
        except UnreachableError:
            raise
        except UserError as error:
            failure = error if failure is None or isinstance(failure, NoLabelsError) else failure
    if failure is None:
        return None
    if not finding.may_be_classes(folders):
        names = sorted({folder.name for folder in folders})
        if isinstance(failure, NoLabelsError) and any(fold(x) not in SPLIT_NAMES for x in names):
            raise NoLabelsError(
                f"{failure} And the folders ({abridged(names)}) can't be classes. {ADVICE}"
            )
        raise failure
    if len(folders) > 1 or _must_be_reported(failure, address):
        raise failure
    _LOG.warning("The folders are taken as the classes, and no table is read. %s", failure)
    return None


def _open_tables(
    address: Address, root: Path, files: list[Path], folders: list[Path]
) -> Dataset | None:
    """Reads the labels from `files` or from the class `folders`, whichever has precedence."""
    # These import Arrow, which is slow, and which plain class folders don't need.
    from vit_jax.data.layouts.tables import assembly, precedence, selection, side_tables
    from vit_jax.data.layouts.tables.table import FOLDER

    tables = selection.read_tables(root, files, address)
    has_folder_column = any(table.heading(FOLDER) for table in tables.with_images)
    if folders and fold(address.label_column or "") == FOLDER and not has_folder_column:
        return side_tables.open_class_folders(tables, address)
    try:
        selected = selection.select_tables(tables, address)
    except UserError as error:
        has_classes = len(folders) > 1 and finding.may_be_classes(folders)
        if not has_classes or _must_be_reported(error, address):
            raise
        selection.report_failures(tables)
        _LOG.info("The folders are taken as the classes, and no table gives labels. %s", error)
        return side_tables.open_class_folders(tables, address)
    if not (_asks_for_table(address) or precedence.prefers_table(selected, folders, address)):
        _LOG.warning(
            "The folders are taken as the classes; to take the labels from %s, set "
            "label_column=%s.",
            selected.labelled[0].path,
            ",".join(selected.roles.labels),
        )
        return side_tables.open_class_folders(tables, address)
    try:
        selected = precedence.add_class_folders(selected, folders, address)
        return assembly.assemble(side_tables.add_side_columns(selected, address), address)
    except UnreachableError:
        raise
    except UserError as error:
        raise _BadLabelsError(str(error)) from error


def _asks_for_table(address: Address) -> bool:
    """Returns whether a key says that the labels are in a table."""
    keys = address.image_column, address.label_column, address.image_folder
    return any(keys) or address.problem not in (None, "single_label")


def _must_be_reported(error: UserError, address: Address) -> bool:
    """Returns whether an error stops the run, even though class folders could give the labels."""
    if isinstance(error, UnreachableError | _BadLabelsError):
        return True
    return _asks_for_table(address) and not isinstance(error, NoLabelsError)
