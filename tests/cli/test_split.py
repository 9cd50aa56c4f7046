import numpy as np
import onnxruntime as ort
import pytest


@pytest.fixture
def cnn(samples):
    model, data = samples / "digits_cnn.onnx", samples / "digits_cnn_test.npz"
    return "split", model, "--data", data, "--samples", 4, "--batch-size", 4


def test_the_table_fits_and_a_saved_result_shows_the_same(run, cnn, samples, tmp_path):
    saved, labels = tmp_path / "result.json", samples / "digits_test_labels.npy"
    outcome = run(*cnn, "--labels", labels, "--bandwidth", "1Mbps", "--json", saved)
    assert outcome.exit_code == 0
    assert "At 1 Mbit/s, on a device 10 times slower" in outcome.stdout
    assert "accuracy" in outcome.stdout
    assert max(map(len, outcome.stdout.splitlines())) <= 80
    assert run("show", saved).stdout == outcome.stdout


def test_the_written_halves_run_under_default_options(run, cnn, tmp_path):
    outcome = run(*cnn, "--codec", "none", "--at", "/Relu_1_output_0", "-o", tmp_path / "halves")
    assert "reproduce the model exactly" in outcome.stdout
    paths = (cnn[1], *sorted((tmp_path / "halves").iterdir()))
    whole, head, tail = (ort.InferenceSession(path) for path in paths)
    feed = {"image": np.load(cnn[3])["image"][:7]}
    sent = dict(zip([v.name for v in head.get_outputs()], head.run(None, feed), strict=True))
    assert len(sent) == 2
    np.testing.assert_allclose(tail.run(None, sent)[0], whole.run(None, feed)[0], atol=1e-4)


def test_exit_codes(run, cnn, tmp_path):
    assert run(*cnn, "--codec", "topk", "--at", "image", "--bandwidth", 1).exit_code == 1
    assert "one --at" in run(*cnn, "-o", tmp_path).stderr
    assert "matches 3 cuts" in run(*cnn, "--codec", "none", "--at", "/Relu*", "-o", tmp_path).stderr
    assert "it is a file" in run(*cnn, "--at", "image", "-o", cnn[1]).stderr
    assert not list(tmp_path.iterdir())
