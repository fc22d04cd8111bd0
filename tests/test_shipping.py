import csv
import io
import json
from itertools import count, islice
from pathlib import Path

import onnx
import onnxruntime
import pytest
import torch
from conftest import folder, images_in, labelled, photos
from PIL import Image
from torch.utils.data import TensorDataset

import derpll
from derpll.cli import main


@pytest.fixture
def inbox(tmp_path):
    root = folder(tmp_path / "inbox", start=50, ant=2, eel=1)
    (root / "eel/50.png").rename(root / "eel/a, \x1b[2J.png")
    return root


def test_predict_gives_the_models_own_answers_in_order(model, inbox, capsys):
    main(["predict", str(model), str(inbox), str(inbox / "ant/50.png"), "--json"])
    answers = json.loads(capsys.readouterr().out)
    images, labels = labelled(start=50, ant=2, eel=1)
    chances = derpll.load(model)(torch.from_numpy(images).permute(0, 3, 1, 2) / 255).softmax(1)
    assert [list(answer) for answer in answers] == [["file", "class", "probability"]] * 4
    assert [answer["class"] for answer in answers] == [*labels, "ant"]
    assert [a["probability"] for a in answers[:3]] == pytest.approx(
        chances.amax(1).tolist(), abs=1e-5
    )
    main(["predict", str(model), str(inbox), "--csv"])
    rows = csv.DictReader(io.StringIO(capsys.readouterr().out))
    assert [row | {"probability": float(row["probability"])} for row in rows] == answers[:3]
    main(["predict", str(model), str(inbox)])
    assert "\x1b" not in capsys.readouterr().out


def test_an_unreadable_file_stops_no_other_and_the_json_stays_whole(model, inbox, capsys):
    (inbox / "ant/0.jpg").touch()
    with pytest.raises(SystemExit) as stop:
        main(["predict", str(model), str(inbox), "--json"])
    out, err = capsys.readouterr()
    assert (stop.value.code, len(json.loads(out)), "0.jpg is empty" in err) == (2, 3, True)
    main(["predict", str(model), str(inbox), "--json", "--skip-unreadable"])
    assert capsys.readouterr().out == out


def test_predict_takes_any_form_and_reads_no_further_than_it_must(model):
    photo = photos("cat", 1, start=50)
    tensor = torch.from_numpy(photo).permute(0, 3, 1, 2) / 255
    forms = (photo, photo[0], tensor, Image.fromarray(photo[0]), TensorDataset(tensor, tensor))
    assert [[a["class"] for a in derpll.predict(model, form)] for form in forms] == [["cat"]] * 5
    endless = derpll.predict(derpll.load(model), (photo[0] for _ in count()))
    assert len(list(islice(endless, 5))) == 5


def test_evaluate_scores_the_test_split_and_says_what_it_leaves_out(model, tmp_path, capsys):
    folder(tmp_path / "set/train", ant=9)
    folder(tmp_path / "set/test", start=50, ant=3, eel=4, fox=2)
    main(["evaluate", str(model), str(tmp_path / "set"), "--eps=0.4"])
    out, err = capsys.readouterr()
    assert "ε = 0.4, on 7 test images" in out
    assert "Leaving out 'fox'" in err
    scores = derpll.evaluate(model, tmp_path / "set", eps=0.4, quiet=True)
    assert (scores["class_incremental"]["clean"], scores["class_incremental"]["pgd20"]) == (100, 0)


def test_export_writes_onnx_that_stands_alone(model, tmp_path):
    path = tmp_path / "model.onnx"
    main(["export", str(model), str(path)])
    graph, content = onnx.load(path), path.read_bytes()
    onnx.checker.check_model(graph)
    session = onnxruntime.InferenceSession(content)
    assert [each.shape for each in (*session.get_inputs(), *session.get_outputs())] == [
        ["N", 3, 8, 8],
        ["N", 5],
    ]
    images = torch.rand(7, 3, 8, 8)
    logits = torch.from_numpy(session.run(None, {"images": images.numpy()})[0])
    torch.testing.assert_close(logits, derpll.load(model)(images), atol=1e-4, rtol=1e-4)
    metadata = {entry.key: json.loads(entry.value) for entry in graph.metadata_props}
    assert metadata["classes"] == ["ant", "bee", "cat", "dog", "eel"]
    assert (metadata["preprocessing"]["height"], metadata["preprocessing"]["range"]) == (8, [0, 1])
    assert not any(image in content for image in images_in(model))
    assert str(Path(derpll.__file__).parent).encode() not in content
    assert sorted(item.name for item in tmp_path.iterdir()) == ["model", "model.onnx"]


def test_an_export_that_disagrees_is_not_written(model, tmp_path, monkeypatch):
    run = onnxruntime.InferenceSession.run
    monkeypatch.setattr(onnxruntime.InferenceSession, "run", lambda *a: [run(*a)[0] + 0.5])
    with pytest.raises(derpll.InputError, match=r"differ from PyTorch's by 0\.5"):
        derpll.export(model, tmp_path / "model.onnx")
    with pytest.raises(derpll.InputError, match=r"ends in \.onnx"):
        derpll.export(model, model / "model.json")
    assert not (tmp_path / "model.onnx").exists()
