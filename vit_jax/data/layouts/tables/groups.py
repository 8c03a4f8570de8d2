"""Finds the columns that may say which images belong together, such as one patient's."""

import re

import numpy as np
import pyarrow.compute as pc

from vit_jax.data.layouts.folder_names import words
from vit_jax.data.layouts.tables import labels
from vit_jax.data.layouts.tables.table import Text, hash_cells, is_missing
from vit_jax.names import fold

_GROUP = (
    "patient|pat|pt|pid|mrn|subject|subj|participant|person|individual|identity|donor|mouse|case"
    "|lesion|nodule|specimen|biopsy|slide|wsi|study|series|exam|examination|scan|volume|accession"
    "|visit|encounter|session|video|vid|clip|movie|recording|sequence|seq|track|burst|scene"
    "|site|location|hospital|clinic|center|centre|institution|station|camera|scanner|device"
    "|plate|well|plot|farm|user|owner|photographer|writer|speaker|signer|driver|actor"
    "|group|cluster|(source|src|original|orig|parent)(image|img|photo|file)"
)
_QUALIFIER = (
    "id|uid|uuid|identifier|no|nr|num|number|code|name|key|index|idx|ref|hash|instance|file|path"
    "|url|folder|of|capture|acquisition|collection|source|anon|anonymi[sz]ed|unique"
)
_GROUP_HEADING = re.compile(f"({_QUALIFIER}){{0,2}}(({_GROUP})s?){{1,2}}({_QUALIFIER}){{0,3}}")
_ID_WORDS = {"id", "ids", "uid", "uuid", "guid", "identifier", "key", "hash", "serial", "barcode"}
_NOT_IDS = re.compile(r".*(valid|grid|brid|[aou]id|acid|solid|rigid|humid|lipid|rapid)|mid|lid")
_ATTRIBUTES = {"age", "sex", "gender", "stage", "grade", "type", "size", "fold", "kfold", "license"}
_ATTRIBUTES |= {"label", "class", "category", "target", "split", "version", "color", "colour"}
# Values such as P017, HAM_0000118, a hexadecimal digest or a DICOM UID.
_CODE = r"^(\pL[\pL_ -]*\d[\w-]*|[0-9a-f-]*[a-f][0-9a-f-]{7,}|\d+(\.\d+){4,})$"
_LONGEST_HEADING = 100  # This bounds the time that `_GROUP_HEADING` takes.


def names_group(heading: str) -> bool:
    """Returns whether a heading names a group: `PatientID` does, and `patient_age` doesn't."""
    letters = "".join(words(heading.rpartition(".")[2]))
    whole = "".join(words(heading))
    return len(whole) < _LONGEST_HEADING and any(map(_GROUP_HEADING.fullmatch, (letters, whole)))


def names_id(heading: str) -> bool:
    """Returns whether a heading names an identifier of any kind, as `tree_id` and `treeid` do."""
    parts = words(heading)
    if not parts or not _ATTRIBUTES.isdisjoint(parts):
        return False
    is_joined = parts[-1].endswith("id") and not _NOT_IDS.fullmatch(parts[-1])
    return is_joined or parts[0] == "id" or parts[-1] in _ID_WORDS


def may_be_groups(heading: str, column: Text) -> bool:
    """Returns whether a column holds ids, to judge by its heading or by a sample of its values."""
    if names_group(heading) or names_id(heading):
        return True
    if not _ATTRIBUTES.isdisjoint(words(heading)):
        return False
    sample = column[:: len(column) // 1000 + 1]
    values = pc.utf8_lower(sample.filter(~is_missing(sample))).unique()
    return len(values) > 1 and pc.all(pc.match_substring_regex(values, _CODE)).as_py()


def group_numbers(heading: str, column: Text, classes: np.ndarray | None) -> np.ndarray | None:
    """Returns a number for each row's group, or None if the column doesn't look like groups.

    Args:
      heading: the column's heading.
      column: its cells. A blank one gets -1.
      classes: each row's class, if it has just one. An id that only restates it is no group.
    """
    if not may_be_groups(heading, column):
        return None
    numbers = number_values(column)
    filled = numbers >= 0
    num_groups = np.count_nonzero(numbers == np.arange(len(numbers)))
    # A column `lesion` of 0 and 1 says what is in the picture. A column `site` names two sites.
    may_be_flag = not names_id(heading) and fold(heading) not in ("site", "hospital", "center")
    if not 1 < num_groups < filled.sum() or (
        num_groups == 2 and may_be_flag and labels.is_binary(column)
    ):
        return None
    if not names_group(heading) and classes is not None:
        group_of_class = np.zeros(classes.max() + 1, np.int32)
        group_of_class[classes[filled]] = numbers[filled]
        if (group_of_class[classes[filled]] == numbers[filled]).all():
            return None
    return numbers


def number_values(column: Text) -> np.ndarray:
    """Returns, for each cell, the first row that has its value, or -1 if it is blank.

    Letter case is ignored, and so are the forms that spreadsheets give a number: 007, 7 and 7.0.
    """
    plain = pc.replace_substring_regex(pc.utf8_lower(column), r"^0*(\d+)(\.0+)?$", r"\1")
    _, first, which = np.unique(hash_cells(plain), return_index=True, return_inverse=True)
    return np.where(is_missing(column), -1, first[which]).astype(np.int32)
