import io
import json
import shutil
import unicodedata

import numpy as np
import pyarrow as pa
import pytest
import torch
from conftest import folder, labelled, photos, shared
from PIL import Image
from pyarrow import parquet
from torch.utils.data import ConcatDataset, IterableDataset, Subset, TensorDataset
from torchvision.datasets import ImageFolder

import derpll
from derpll.data import disk, open_dataset, reading
from derpll.data.reading import read
from derpll.data.sources import listing
from derpll.events import Notice, ignore
from derpll.lifecycle.inputs import list_images

COUNTS = {"ant": 5, "café": 6}


def contents(images, labels=None, known=(), skip=False, listen=ignore, split="train"):
    listed = list_images(images, labels, known, listen)[split]
    found = read([listed], (3, 8, 8), known, skip, listen)[0].images
    return found.classes, found.labels.tolist(), found.images[:].numpy().tobytes()


@pytest.fixture(scope="module")
def clean():
    return contents(*labelled(**COUNTS))


@pytest.fixture
def root(tmp_path):
    return folder(tmp_path / "photos", **COUNTS)


def move(path, to):
    to.parent.mkdir(parents=True, exist_ok=True)
    return path.rename(to)


def litter(root):
    for name in (".DS_Store", "ant/._0.png", "ant/Thumbs.db", "ant/notes.txt", "LICENSE.txt"):
        (root / name).write_bytes(b"litter")
    for name in ("__MACOSX/ant", "ant/@eaDir/0.png", ".ipynb_checkpoints", "ant/.thumbnails"):
        folder(root / name, other=1)
    (root / "empty").mkdir()


def by_date(root):
    for index, path in enumerate(sorted(root.glob("*/*"))):
        move(path, path.parent / f"2026-{index + 1:02}" / "roll" / path.name)


def by_setting(root):
    for index, path in enumerate(sorted(root.glob("*/*"))):
        move(path, path.parent / ("indoor", "outdoor")[index % 2] / path.name)


def links(root):
    (root / "ant").symlink_to(move(root / "ant", root.parent / "elsewhere"))
    (root / "café/0.png").symlink_to(move(root / "café/0.png", root.parent / "0.png"))
    (root / "café/loop").symlink_to(root)
    (root / "café/again.png").symlink_to(root / "café/1.png")


def decomposed(root):
    move(root / "café/0.png", root / unicodedata.normalize("NFD", "café") / "zero.PNG")


def splits(root):
    for name in COUNTS:
        move(root / name, root / "Train" / name)
    folder(root / "val", start=20, ant=2)
    folder(root, test=2)


@pytest.mark.parametrize("habit", [litter, by_date, by_setting, links, decomposed, splits])
def test_a_folder_habit_gives_the_same_images_as_a_clean_folder(habit, root, clean):
    habit(root)
    assert contents(root) == clean


def test_a_class_may_be_called_train(tmp_path):
    assert contents(folder(tmp_path, bus=2, train=2))[0] == ("bus", "train")


def test_a_folder_at_the_wrong_level_is_told_so(root, tmp_path):
    with pytest.raises(derpll.InputError, match="one level too low"):
        contents(root / "ant")
    with pytest.raises(derpll.InputError, match=r"one level too high.*such as .*photos"):
        contents(tmp_path)
    folder(tmp_path / "march", dog=2, eel=2)
    with pytest.raises(derpll.InputError, match="one level too high"):
        contents(tmp_path)
    by_date(root)
    with pytest.raises(derpll.InputError, match="one level too low"):
        contents(root / "ant")


def test_names_that_differ_only_in_case_are_refused(root):
    with pytest.raises(derpll.InputError, match=r"'ant', which differs only in case.*'Ant'"):
        contents(root, known=["Ant"])
    with pytest.raises(derpll.InputError, match="'Bee' and 'bee', which differ only in case"):
        contents(*labelled(bee=1, Bee=1))


def test_one_image_under_two_labels_is_named(root, clean):
    Image.open(root / "ant/2.png").save(root / "café/copy.bmp")
    with pytest.raises(derpll.InputError, match=r"two labels:\n.*2\.png is 'ant'.*copy\.bmp is"):
        contents(root)
    images, labels = labelled(**COUNTS)
    events, twice = [], photos("other", 1).repeat(2, axis=0)
    assert (
        contents(np.concatenate([images, twice]), [*labels, *COUNTS], listen=events.append) == clean
    )
    assert "images[11] is 'ant', and images[12] is 'café'" in events[-1].text


def test_unreadable_files_are_all_listed_and_stop_the_work_unless_skipped(root, clean):
    names = [f"bad-{index}.jpg" for index in range(30)]
    for name in names:
        (root / "ant" / name).write_bytes(b"<html>")
    (root / "ant/gone.png").symlink_to("nowhere")
    with pytest.raises(derpll.InputError, match=r"(?s)31 images.*--skip-unreadable") as stop:
        contents(root)
    events = []
    assert contents(root, skip=True, listen=events.append) == clean
    notices = "".join(event.text for event in events if isinstance(event, Notice))
    assert all(name in notices and name in str(stop.value) for name in [*names, "gone.png"])


def test_too_many_files_are_refused_before_any_is_opened(root, monkeypatch):
    monkeypatch.setattr(listing, "IMAGE_LIMIT", 10)
    monkeypatch.setattr(reading, "decode", None)
    with pytest.raises(derpll.InputError, match="more than 10 images"):
        contents(root)


ROWS = [(f"{name}/{index}.png", name) for name, count in COUNTS.items() for index in range(count)]


@pytest.mark.parametrize(
    ("head", "row", "encoding"),
    [
        ("path,label\n", "{0},{1}\n", "utf-8"),
        ("", "{0},{1}\r\n", "utf-8-sig"),
        ("sep=;\r\nFile Name;Class;Weight\r\n", "{0};{1};1,5\r\n;;\r\n", "cp1252"),
        ("Our photos\t\n\nlabel\tpath\n", '"{1} "\t{2}\n', "utf-16"),
        (",image, label\r", "7,./{0}, {1}\r", "utf-8"),
        ("foto,soort\n", "{3}/{0},{1}\n", "utf-8"),
    ],
)
def test_a_csv_as_spreadsheets_save_it(head, row, encoding, root, clean):
    lines = (row.format(path, name, path.replace("/", "\\"), root) for path, name in ROWS)
    (root / "labels.csv").write_bytes((head + "".join(lines)).encode(encoding))
    assert contents(root / "labels.csv") == clean


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,label\nant/0.png,ant\nant/1.png,\n", "line 3 has no label"),
        ("path,label\nant/0.png,#N/A\n", "line 2 has no label"),
        ("path,label\nant/0.png,1\nant/1.png,1.0\n", "differ only in a final .0"),
        ("path,label\nant/0.png,ant,red\n", "line 2 has more cells"),
        ("path,a,b\nant/0.png,ant,red\n", "which column"),
        ("path,label\nant/9.png,ant\n", r"9\.png \(labels.csv, line 2\) does not exist"),
        ("path,label,split\nant/0.png,ant,later\n", "split 'later'"),
        ("path,label\n", "lists no images"),
    ],
)
def test_a_csv_that_is_unclear_says_where(text, message, root):
    (root / "labels.csv").write_text(text)
    with pytest.raises(derpll.InputError, match=message):
        contents(root / "labels.csv")


def write_shard(path, images, labels, names):
    def png(image):
        Image.fromarray(image).save(stream := io.BytesIO(), "png")
        return {"bytes": stream.getvalue(), "path": None}

    about = {"info": {"features": {"image": {"_type": "Image"}, "label": {"names": names}}}}
    table = pa.table({"image": list(map(png, images)), "label": labels})
    path.parent.mkdir(exist_ok=True)
    parquet.write_table(table.replace_schema_metadata({"huggingface": json.dumps(about)}), path)


def test_parquet_shards_and_npz_files(tmp_path, clean):
    images, labels = labelled(**COUNTS)
    names = ["café", "unused", "ant"]
    numbers = [names.index(label) for label in labels]
    write_shard(tmp_path / "data/train-00000-of-00002.parquet", images[:7], numbers[:7], names)
    write_shard(tmp_path / "data/train-00001-of-00002.parquet", images[7:], numbers[7:], names)
    write_shard(tmp_path / "data/test-00000-of-00001.parquet", images[:2], [-1, -1], names)
    assert contents(tmp_path) == clean
    assert list(list_images(tmp_path, None, (), ignore)) == ["train"]
    for keys in (("x", "y"), ("images", "labels"), ("x_train", "y_train")):
        np.savez(tmp_path / "set.npz", **dict(zip(keys, (images, labels), strict=True)))
        assert contents(tmp_path / "set.npz") == clean
    (tmp_path / "cut.parquet").write_bytes(b"PAR1 and no more")
    with pytest.raises(derpll.InputError, match=r"cut\.parquet is damaged"):
        contents(tmp_path / "cut.parquet")


def test_a_published_parquet_set():
    dataset = open_dataset(str(shared("data/cifar-100-part")))
    assert (dataset.train.image_shape, dataset.train.classes[0]) == ((3, 32, 32), "aquarium_fish")
    assert dataset.test.class_sizes().tolist() == [40] * 30
    assert 4750 < len(dataset.train) <= 4800


def test_torch_data_sets_bring_their_own_class_names(root, tmp_path, clean):
    class Stream(IterableDataset):
        def __iter__(self):
            return ({"image": x, "label": y} for x, y in zip(*labelled(**COUNTS), strict=True))

    assert contents(ImageFolder(root)) == contents(Stream()) == clean
    move(root / "café", tmp_path / "second/café")
    parts = ConcatDataset([ImageFolder(root), ImageFolder(tmp_path / "second")])
    assert contents(Subset(parts, range(10, -1, -1))) == clean
    pixels = torch.from_numpy(labelled(**COUNTS)[0]).permute(0, 3, 1, 2) / 255
    numbered = contents(TensorDataset(pixels, torch.tensor([3] * 5 + [17] * 6)))
    assert numbered == ((3, 17), *clean[1:])


def test_images_that_go_to_disk_are_the_same(root, clean, monkeypatch):
    for module in (disk, reading):
        monkeypatch.setattr(module, "BYTES_IN_MEMORY", 500)
    assert contents(root) == clean
    assert isinstance(open_dataset(str(root)).train.images, disk.DiskImages)


def test_a_run_scores_a_test_split_that_lacks_a_class_and_never_trains_on_it(tmp_path):
    folder(tmp_path / "set/train", ant=9, bee=9, cat=9, dog=9)
    folder(tmp_path / "set/test", start=9, ant=2, cat=2, dog=2)
    shutil.copy(tmp_path / "set/test/ant/9.png", tmp_path / "set/train/ant")
    Image.fromarray(photos("cat", 1, start=9)[0] + 1).save(tmp_path / "set/train/cat/resaved.png")
    assert open_dataset(str(tmp_path / "set")).train.class_sizes().tolist() == [9] * 4
    results = derpll.run(dataset=tmp_path / "set", out=tmp_path / "run", epochs=1, quiet=True)
    assert (results["final"]["task_aware"]["images"], results["config"]["preset"]) == (6, "photos")


def test_a_run_on_a_folder_without_splits_sets_a_fifth_aside(tmp_path):
    dataset = open_dataset(str(folder(tmp_path, ant=10, bee=20)), image_size=12)
    assert dataset.train.class_sizes().tolist() == [8, 16]
    assert (dataset.test.class_sizes().tolist(), dataset.test.image_shape) == ([2, 4], (3, 12, 12))
