"""The columns of a table that may say which images belong together."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.data.layouts.test_tables import table
from tests.tabular import contents, opened, png, shard


def column(root, heading, pattern="{}", **keys):
    """Opens 24 images of two classes, with a column that has one value for every four."""
    values = [f"{'ab'[x % 2]},{pattern.format(x // 4 + 10)}" for x in range(24)]
    return table(root, f"label,{heading}", values, **keys)


def partition(dataset, heading, spec="all"):
    """Returns the images' numbers, group by group."""
    numbers = dataset.possible_groups(spec)[heading].tolist()
    pairs = [*zip(contents(dataset, spec), numbers, strict=True)]
    return sorted(sorted(x for x, n in pairs if n == number) for number in {*numbers})


FOURS = [[*range(x, x + 4)] for x in range(0, 24, 4)]


@pytest.mark.parametrize(
    "heading",
    [
        *("patient_id", "PatientID", "patientid", "Patient No.", "SUBJECT", "lesion", "case"),
        *("StudyInstanceUID", "video_name", "site", "capture_site", "source_image", "pid"),
        *("tree_id", "treeid", "id_paciente", "id"),
    ],
)
def test_headings_that_name_groups(tmp_path, heading):
    assert partition(column(tmp_path, heading), heading) == FOURS


def test_codes_are_groups_under_any_heading(tmp_path):
    assert partition(column(tmp_path, "paciente", "P0{}"), "paciente") == FOURS
    few = table(tmp_path, "label,paciente", ["a,P1", "b,P1", "a,P2", "b,P2"])
    assert partition(few, "paciente") == [[0, 1], [2, 3]]


@pytest.mark.parametrize(
    "heading", ["age", "sex", "patient_age", "lesion_type", "anatom_site", "width", "grid"]
)
def test_attributes_are_not_groups(tmp_path, heading):
    assert column(tmp_path, heading).possible_groups("all") == {}


def test_ids_that_tie_no_images_together(tmp_path):
    rows = [
        f"{'ab'[x % 2]},{x % 2 + 5},{x},7,{x % 4},{('train', 'test')[x // 4]}" for x in range(8)
    ]
    dataset = table(tmp_path, "label,species_id,patient,site,id,split", rows)
    assert dataset.possible_groups("train") == {}


@pytest.mark.parametrize("key", ["patient", "none", "None"])
def test_the_key_settles_it(tmp_path, key):
    dataset = column(tmp_path, "patient", group_column=key)
    assert dataset.possible_groups("all") == {}
    assert (dataset.split("all").groups is None) == (key != "patient")


def test_groups_compare_across_splits_in_any_spelling(tmp_path):
    rows = ["a,007,train", "b,,train", "b,NA,test", "a,7.0,test", "a,8,test"]
    dataset = table(tmp_path, "label,patient,split", rows)
    numbers = dataset.possible_groups("train+test")["patient"]
    of = dict(zip(contents(dataset, "train+test"), numbers, strict=True))
    assert of[0] == of[3] != of[4]
    assert of[1] == of[2] == -1
    given = opened(tmp_path, group_column="patient")
    assert len({*given.split("train").groups} & {*given.split("test").groups}) == 1


@pytest.mark.parametrize("heading", ["patient_id", "meta.patient_id"])
@pytest.mark.parametrize("ending", ["parquet", "tar"])
def test_fields_of_shards(tmp_path, ending, heading):
    fields = [{"patient_id": x // 4} for x in range(24)]
    fields = [{"meta": x} for x in fields] if "." in heading else fields
    path = tmp_path / f"train.{ending}"
    if ending == "tar":
        files = {}
        for x in range(24):
            files |= {f"{x}.png": x, f"{x}.cls": str(x % 2), f"{x}.json": json.dumps(fields[x])}
        shard(path, files)
    else:
        rows = [{"image": png(x), "label": x % 2, **fields[x]} for x in range(24)]
        pq.write_table(pa.Table.from_pylist(rows), path)
    assert partition(opened(path), heading) == FOURS
