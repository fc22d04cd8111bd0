import gzip
import hashlib
import os
import pickle
import shutil
import struct
import subprocess
import sys
import threading
from dataclasses import replace
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import platformdirs
import pytest
import torch
from conftest import SHARED, blobs

from derpll import InputError
from derpll.data import open_dataset
from derpll.data.catalog import CATALOG
from derpll.data.idx import FILE_NAMES
from derpll.events import Progressed

PIXELS = np.random.default_rng(0).integers(0, 256, (60, 3072), dtype=np.uint8)
LABELS = np.arange(60, dtype=np.uint8) % 10
DIGITS = PIXELS[:, :784].reshape(-1, 28, 28)
CIFAR10_BATCHES = [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]


def write_cifar(root, name, binary):
    """Fifty training and ten test images in the published layout; returns their folder."""
    is_100 = name == "cifar100"
    names = [f"class{n}" for n in range(100 if is_100 else 10)]
    batches = (
        {"train": slice(0, 50), "test": slice(50, 60)}
        if is_100
        else {batch: slice(10 * n, 10 * n + 10) for n, batch in enumerate(CIFAR10_BATCHES)}
    )
    folders = [
        "cifar-10-batches-py",
        "cifar-10-batches-bin",
        "cifar-100-python",
        "cifar-100-binary",
    ]
    folder, fine = root / folders[2 * is_100 + binary], "fine_" if is_100 else ""
    folder.mkdir(parents=True)
    if binary:
        text = "fine_label_names.txt" if is_100 else "batches.meta.txt"
        (folder / text).write_text("\r\n".join(names) + "\r\n\r\n", encoding="utf-8-sig")
    else:
        meta = pickle.dumps({f"{fine}label_names": names}, protocol=4)
        (folder / ("meta" if is_100 else "batches.meta")).write_bytes(meta)
    for batch, rows in batches.items():
        if binary:
            coarse = [LABELS[rows] // 5] if is_100 else []
            np.column_stack([*coarse, LABELS[rows], PIXELS[rows]]).tofile(folder / f"{batch}.bin")
        else:
            content = {"data": PIXELS[rows], f"{fine}labels": LABELS[rows].tolist()}
            (folder / batch).write_bytes(pickle.dumps(content, protocol=4))
    return folder


def write_idx(folder, suffix="", labels=LABELS):
    folder.mkdir(parents=True, exist_ok=True)
    for name, array in zip(
        FILE_NAMES, [DIGITS[:50], labels[:50], DIGITS[50:], labels[50:]], strict=True
    ):
        header = struct.pack(f">{array.ndim + 1}I", 2048 + array.ndim, *array.shape)
        content = header + array.tobytes()
        (folder / (name + suffix)).write_bytes(gzip.compress(content) if suffix else content)
    return folder


def assert_holds(dataset, images):
    assert np.array_equal(torch.cat([dataset.train.images, dataset.test.images]), images)
    assert np.array_equal(torch.cat([dataset.train.labels, dataset.test.labels]), LABELS)
    assert len(dataset.test) == 10


def pack(folder, form, stem):
    archive = shutil.make_archive(folder.parent / stem, form, folder.parent, folder.name)
    shutil.rmtree(folder)
    return archive


@pytest.mark.parametrize("kept_as", ["folder", "parent", "gztar", "zip", "beside archive"])
@pytest.mark.parametrize("binary", [False, True], ids=["pickles", "records"])
@pytest.mark.parametrize("name", ["cifar10", "cifar100"])
def test_cifar_reads_alike_however_it_is_kept(name, binary, kept_as, tmp_path):
    folder = write_cifar(tmp_path, name, binary)
    published = f"cifar-{name[5:]}-{'binary' if binary else 'python'}"
    place = folder if kept_as == "folder" else tmp_path
    if kept_as in ("gztar", "zip"):
        place = pack(folder, kept_as, "renamed")
    elif kept_as == "beside archive":
        pack(folder, "gztar", published)
    dataset = open_dataset(name, str(place))
    assert_holds(dataset, PIXELS.reshape(-1, 3, 32, 32))
    assert dataset.train.classes[:2] == ("class0", "class1")


@pytest.mark.parametrize("suffix", ["", ".gz"])
@pytest.mark.parametrize(
    ("name", "inside"),
    [("mnist", ""), ("mnist", "MNIST/raw"), ("fashion-mnist", "FashionMNIST/raw")],
)
def test_idx_reads_alike_however_it_is_kept(name, inside, suffix, tmp_path):
    write_idx(tmp_path / inside, suffix)
    assert_holds(open_dataset(name, str(tmp_path)), DIGITS[:, None])


def test_idx_files_may_be_named_with_a_dot(tmp_path):
    for path in list(write_idx(tmp_path).iterdir()):
        path.rename(path.with_name(path.name.replace("-idx", ".idx")))
    assert_holds(open_dataset("mnist", str(tmp_path)), DIGITS[:, None])


def test_digits_are_not_taken_for_clothes(tmp_path):
    write_idx(
        tmp_path, labels=np.concatenate([np.uint8([5, 0, 4, 1, 9, 2, 1, 3, 1, 4]), LABELS[10:]])
    )
    with pytest.raises(InputError, match="Use --dataset mnist"):
        open_dataset("fashion-mnist", str(tmp_path))


@pytest.mark.parametrize("harm", ["missing", "empty", "cut short", "a web page"])
@pytest.mark.parametrize("layout", ["pickles", "records", "idx", "idx.gz"])
def test_every_missing_or_damaged_file_is_named(layout, harm, tmp_path):
    is_idx = layout.startswith("idx")
    folder = (
        write_idx(tmp_path, layout[3:])
        if is_idx
        else write_cifar(tmp_path, "cifar10", layout == "records")
    )
    for path in sorted(folder.iterdir()):
        content = path.read_bytes()
        path.write_bytes(
            {"cut short": content[: len(content) // 2 - 1], "a web page": b"<html>"}.get(harm, b"")
        )
        if harm == "missing":
            path.unlink()
        with pytest.raises(InputError, match=path.name.removesuffix(".gz")):
            open_dataset("mnist" if is_idx else "cifar10", str(tmp_path))
        path.write_bytes(content)


@pytest.mark.parametrize("form", ["gztar", "zip"])
@pytest.mark.parametrize("harm", ["cut short", "one bit"])
def test_a_damaged_archive_is_named(form, harm, tmp_path):
    archive = tmp_path / pack(write_cifar(tmp_path, "cifar10", True), form, "cifar")
    content = bytearray(archive.read_bytes())
    content[50_000] ^= 1
    archive.write_bytes(content[:40_000] if harm == "cut short" else content)
    with pytest.raises(InputError, match=f"{archive.name} is damaged"):
        open_dataset("cifar10", str(archive))


def test_no_code_in_a_pickle_or_an_npz_runs(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    (write_cifar(tmp_path, "cifar10", False) / "test_batch").write_bytes(pickle.dumps(Trap()))
    np.savez(tmp_path / "trap.npz", **blobs() | {"y_test": np.array([Trap()])})
    with pytest.raises(InputError, match=r"test_batch.*mkdir"):
        open_dataset("cifar10", str(tmp_path))
    with pytest.raises(InputError, match=r"trap\.npz"):
        open_dataset(str(tmp_path / "trap.npz"))
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize(
    ("save", "classes"),
    [
        (lambda y: y.astype(np.uint8)[:, None], (3, 17, 40)),
        (lambda y: y.astype(np.float32), (3, 17, 40)),
        (lambda y: np.char.add("é", y.astype(str)), ("é17", "é3", "é40")),
        (lambda y: y.astype("S"), ("17", "3", "40")),
    ],
    ids=["column", "floats", "text", "bytes"],
)
def test_npz_labels_come_back_as_given(save, classes, tmp_path):
    arrays = blobs(labels=(40, 3, 17))
    np.savez(
        tmp_path / "a.npz", **arrays | {key: save(arrays[key]) for key in ("y_train", "y_test")}
    )
    test = open_dataset(str(tmp_path / "a.npz")).test
    assert test.classes == classes
    assert [str(classes[label]).lstrip("é") for label in test.labels[:3]] == ["40", "3", "17"]
    assert np.array_equal(test.images.permute(0, 2, 3, 1), arrays["x_test"])


@pytest.mark.parametrize(
    ("key", "spoil", "message"),
    [
        ("x_train", lambda x: x / 255, "x_train is float64.*uint8"),
        ("x_train", lambda x: x.transpose(0, 3, 1, 2), "channels last"),
        ("x_test", lambda x: x[:, :4], "one size"),
        ("x_test", lambda x: x[:0], "at least one image"),
        ("y_train", lambda y: np.eye(4)[y], "argmax"),
        ("y_train", lambda y: y + 0.5, "not class labels"),
        ("y_test", lambda y: y + 1, "y_train lacks, such as 4"),
        ("y_test", None, "lacks y_test"),
    ],
)
def test_a_wrong_npz_gets_its_remedy(key, spoil, message, tmp_path):
    arrays = blobs()
    spoilt = {key: spoil(arrays[key])} if spoil else {}
    del arrays[key]
    np.savez(tmp_path / "a.npz", **arrays, **spoilt)
    with pytest.raises(InputError, match=rf"a\.npz.*{message}"):
        open_dataset(str(tmp_path / "a.npz"))


@pytest.mark.parametrize(
    ("name", "data_dir", "message"),
    [
        ("cifar-10", None, "Did you mean 'cifar10'"),
        ("absent.npz", None, "no file absent.npz"),
        (".", None, "holds no images"),
        ("cifar10", "absent", "absent does not exist"),
        ("cifar10", ".", "does not hold this data set"),
        ("fashion-sample", ".", "add --dataset"),
    ],
)
def test_data_that_is_not_there_gets_its_remedy(name, data_dir, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=message):
        open_dataset(name, data_dir)


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """Serves CIFAR-10 and MNIST on loopback; gives the folder served and the requests made."""
    served, requests = write_idx(tmp_path / "served", ".gz"), []
    pack(write_cifar(served, "cifar10", True), "gztar", "cifar-10-binary")

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requests.append(self.path)

    with HTTPServer(("127.0.0.1", 0), partial(Handler, directory=served)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        for name in ("cifar10", "mnist"):
            checksums = {
                file: hashlib.sha256((served / file).read_bytes()).hexdigest()
                for file in CATALOG[name].checksums
            }
            url = f"http://127.0.0.1:{server.server_port}/"
            monkeypatch.setitem(
                CATALOG, name, replace(CATALOG[name], base_url=url, checksums=checksums)
            )
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(platformdirs, "user_cache_path", lambda name: tmp_path / "cache")
        yield served, requests
        server.shutdown()


@pytest.mark.parametrize(
    ("name", "images"), [("cifar10", PIXELS.reshape(-1, 3, 32, 32)), ("mnist", DIGITS[:, None])]
)
def test_a_download_is_made_once_and_again_only_if_damaged(name, images, mirror, tmp_path):
    _, requests = mirror
    events, files = [], len(CATALOG[name].checksums)
    assert_holds(open_dataset(name, listen=events.append), images)
    assert any(isinstance(event, Progressed) and event.done == event.total for event in events)
    open_dataset(name)
    assert len(requests) == files
    next((tmp_path / "cache" / name).iterdir()).write_bytes(b"damaged")
    assert_holds(open_dataset(name), images)
    assert len(requests) == files + 1


@pytest.mark.parametrize(("harm", "message"), [("altered", "checksum"), ("gone", "404")])
def test_a_bad_download_is_named_and_not_kept(harm, message, mirror, tmp_path):
    archive = mirror[0] / "cifar-10-binary.tar.gz"
    archive.write_bytes(b"altered")
    if harm == "gone":
        archive.unlink()
    with pytest.raises(InputError, match=rf"{archive.name}.*{message}.*--data-dir"):
        open_dataset("cifar10")
    assert not list((tmp_path / "cache" / "cifar10").iterdir())


def test_the_bundled_sample_is_balanced_and_its_splits_are_distinct(sample):
    assert sample.train.class_sizes().tolist() == [350] * 10
    assert sample.test.class_sizes().tolist() == [100] * 10
    assert len(torch.cat([sample.train.images, sample.test.images]).unique(dim=0)) == 4500


@pytest.mark.skipif(not (SHARED / "data/cifar-10").exists(), reason="needs ../shared/data/cifar-10")
def test_the_published_cifar10_files_read_as_torchvision_reads_them(tmp_path):
    peer = pytest.importorskip("torchvision").datasets.CIFAR10
    subprocess.run([sys.executable, SHARED / "tools/unpack-cifar10", tmp_path], check=True)
    pickles, records = (
        open_dataset("cifar10", str(tmp_path / f"cifar-10-batches-{form}"))
        for form in ("py", "bin")
    )
    assert pickles.fingerprint() == records.fingerprint()
    expected = peer(tmp_path, train=True)
    assert np.array_equal(pickles.train.images.permute(0, 2, 3, 1), expected.data)
    assert pickles.train.labels.tolist() == expected.targets
    assert list(pickles.train.classes) == expected.classes
    shutil.rmtree(tmp_path)
