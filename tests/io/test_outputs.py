"""No command costs users a file, and no output is read as data."""

import shutil

import pytest

from tests.samples import TINY_RUN, colour_folders, settings_of
from vit_jax.data.datasets import open_dataset
from vit_jax.data.layouts import listing
from vit_jax.errors import UserError
from vit_jax.io import outputs, storage
from vit_jax.training import dry_run
from vit_jax.visualize import figures


@pytest.fixture(params=["disk", "bucket"])
def folder(request, tmp_path):
    if request.param == "disk":
        return tmp_path / "out"
    return storage.locate(f"{request.getfixturevalue('bucket')}/out")


def write(folder, files, claimed=(), writer="eval", **options):
    with outputs.writing_folder(folder, writer, **options) as output:
        output.claim(claimed)
        for name, text in files.items():
            (output.scratch / name).parent.mkdir(exist_ok=True)
            (output.scratch / name).write_text(text)


def put(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def contents(folder):
    return {x: (folder / x).read_bytes() for x in storage.files_under(folder)}


def test_only_a_commands_own_unchanged_files_are_replaced(folder):
    write(folder, {"a.csv": "1", "b/c.png": "1"})
    write(folder, {"a.csv": "2", "b/c.png": "2"})
    with pytest.raises(UserError, match="another command"):
        write(folder, {"a.csv": "3"}, writer="embed")
    put(folder / "b/c.png", "x")
    before = contents(folder)
    with pytest.raises(UserError, match=r"c\.png has changed.*--overwrite"):
        write(folder, {"a.csv": "3", "b/c.png": "3"})
    assert contents(folder) == before and before["a.csv"] == b"2"
    write(folder, {"b/c.png": "3"}, overwrite=True)
    write(folder, {"b/c.png": "4"})
    assert (folder / "b/c.png").read_text() == "4"


def test_only_own_files_are_removed_as_stale(folder):
    write(folder, {"stale": "1", "edited": "1", "unclaimed": "1"})
    put(folder / "edited", "mine")
    put(folder / "theirs", "mine")
    write(folder, {"new": "1"}, ["stale", "edited", "theirs"], overwrite=True)
    assert outputs.visible_names(folder) == {"edited", "theirs", "unclaimed", "new"}
    assert outputs.written_in(folder) == {"unclaimed", "new"}


def test_only_a_folder_of_outputs_gets_the_marker(folder):
    put(folder / "shared/notes.txt", "mine")
    write(folder, {"shared/a.png": "1", "own/a.png": "1"})
    with outputs.writing_file(folder / "models/a.npz", "export") as scratch:
        scratch.write_text("1")
    assert {x for x in contents(folder) if ".vit_jax" in x} == {
        f"own/{outputs.MARKER}",
        f"shared/{outputs.RECORD}",
        f"models/{outputs.RECORD}",
    }


@pytest.mark.parametrize("record", ["", "[]", '{"a": 3}', '{"a": {"writer": "eval"}}'])
def test_a_damaged_record_replaces_nothing(tmp_path, record):
    write(tmp_path, {"a": "1"})
    (tmp_path / outputs.MARKER).write_text(record)
    with pytest.raises(UserError, match="--overwrite"):
        write(tmp_path, {"a": "2"})
    write(tmp_path, {"a": "2"}, overwrite=True)
    assert outputs.written_in(tmp_path) == {"a"}


def test_a_command_that_was_killed_while_publishing_can_be_repeated(tmp_path):
    write(tmp_path, {"a": "1", "b": "1"})
    write(tmp_path, {"a": "2", "b": "2"})
    put(tmp_path / "b", "1")  # As if the record and `a` were new, and `b` was not yet.
    write(tmp_path, {"a": "2", "b": "2"})
    assert (tmp_path / "b").read_text() == "2"


def test_a_link_or_a_folder_in_a_files_place_is_kept(tmp_path):
    (tmp_path / "link").symlink_to("nowhere")
    put(tmp_path / "folder/mine", "mine")
    with pytest.raises(UserError, match="--overwrite"):
        write(tmp_path, {"link": "1"})
    with pytest.raises(UserError, match="is a folder"):
        write(tmp_path, {"folder": "1"}, overwrite=True)
    assert (tmp_path / "link").is_symlink() and contents(tmp_path) == {"folder/mine": b"mine"}


def test_outputs_go_among_the_inputs_only_in_a_folder_of_their_own(tmp_path):
    data = colour_folders(tmp_path / "data", 1)
    put(tmp_path / "elsewhere/0.png", "")
    (data / "linked").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "alias").symlink_to(data)
    for out in (data, data / "red", data / "linked", tmp_path / "alias/red"):
        with pytest.raises(UserError, match="read as data"):
            write(out, {"a.png": "1"}, inputs=[data], overwrite=True)
    with pytest.raises(UserError, match="read as data"):
        write(data / "red", {"a.png": "1"}, inputs=[data / "red/0.png"])
    for _ in range(2):
        write(data / "red/pictures", {"a.png": "1"}, inputs=[data])
    assert (data / "red/pictures" / outputs.MARKER).exists()


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ("eval --model={run} --dataset={data} --out={out}", "classes.csv"),
        (
            "predict --model={run} --attention --out={out} {data}/test/red/0.png",
            "0.png.attention.png",
        ),
        ("embed --model={run} --out={out}/a.npz {data}/test/red", "a.npz"),
        ("export --model={run} --format=npz --out={out}/a.npz", "a.npz"),
        ("export --model={run} --format=timm --out={out}", "config.json"),
        ("figures --model={run} --out={out}", "filters.png"),
        ("curves --out={out}/a.png {run}", "a.png"),
    ],
    ids=["eval", "predict", "embed", "npz", "timm", "figures", "curves"],
)
def test_each_command_keeps_a_users_file_and_replaces_its_own(
    command, trained, colours, tmp_path, monkeypatch, arguments, name
):
    monkeypatch.setattr(figures, "_BASELINES", ())
    arguments = [x.format(run=trained, data=colours, out=tmp_path) for x in arguments.split()]
    put(tmp_path / name, "mine")
    outcome = command(*arguments)
    assert name in outcome.refusal() and "--overwrite" in outcome.refusal() and not outcome.out
    assert [*tmp_path.iterdir()] == [tmp_path / name] and (tmp_path / name).read_text() == "mine"
    assert command(*arguments, "--overwrite").status == 0
    assert command(*arguments).status == 0
    assert name in outputs.written_in(tmp_path)


def test_eval_refuses_before_it_scores(command, trained, colours, tmp_path, monkeypatch):
    monkeypatch.delattr("vit_jax.training.scoring.Evaluator")
    data = shutil.copytree(colours, tmp_path / "data")
    put(tmp_path / "mistakes.png", "mine")
    flags = ["eval", f"--model={trained}", f"--dataset={data}"]
    assert "mistakes.png exists" in command(*flags, f"--out={tmp_path}").refusal()
    assert "read as data" in command(*flags, f"--out={data}/test/red").refusal()
    assert "without --out" in command(*flags, "--overwrite").refusal()


def test_prepare_keeps_a_description_that_a_user_changed(command, colours, tmp_path):
    flags = ["prepare", f"--dataset={colours}", f"--out={tmp_path}"]
    assert command(*flags).status == command(*flags).status == 0
    put(tmp_path / "label.labels.txt", "a\nb\nc\n")
    assert "label.labels.txt has changed" in command(*flags).refusal()
    assert command(*flags, "--overwrite").status == 0
    assert not (tmp_path / outputs.MARKER).exists()


def test_a_sheet_is_refused_before_the_data_is_read(colours, tmp_path, monkeypatch):
    monkeypatch.delattr(dry_run, "open_data")
    settings = settings_of(*TINY_RUN, f"--config.dataset={colours}")
    put(tmp_path / "mine.png", "mine")
    with pytest.raises(UserError, match="--overwrite"):
        dry_run.plan(settings, sheet=tmp_path / "mine.png")
    with pytest.raises(UserError, match="read as data"):
        dry_run.plan(settings, sheet=colours / "train/red/sheet.png")


def test_flags_with_no_effect_are_errors(command, trained, colours):
    model = f"--model={trained}"
    assert "no effect" in command("predict", model, "--min_score=0.5", colours).refusal()
    flags = [model, f"--dataset={colours}", "--tfds_data_dir=elsewhere"]
    assert "no effect" in command("eval", *flags).refusal()


def test_pictures_inside_the_data_become_no_class_and_no_input(command, trained, tmp_path):
    data = colour_folders(tmp_path / "data", 1, seed=5)
    images, model = listing.expand([data]), f"--model={trained}"
    for _ in range(2):
        outcome = command("predict", model, "--attention", "--json", f"--out={data}/looks", data)
        assert len(outcome.out.splitlines()) == 3
        assert command("eval", model, f"--dataset={data}", f"--out={data}/a/review").status == 0
    assert listing.expand([data]) == images and len([*data.glob("looks/*/*.png")]) == 3
    assert open_dataset(str(data)).classes == ("blue", "green", "red")
