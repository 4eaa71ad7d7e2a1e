import json
import shutil
from contextlib import ExitStack

import numpy as np
import pytest
import tiny
import torch
import zarr
from tiny import FAST_DISK, SLOW_DISK, load_with_predictors, patch_disk_profile

import flashstream
from flashstream.calibration.calibrate import calibrate
from flashstream.calibration.loading import create_scorer, open_store
from flashstream.calibration.scoring import Trial
from flashstream.decoder.kv_cache import KvCache
from flashstream.decoder.spans import Span
from flashstream.planning.stored_model import StoredModel
from flashstream.store.manifest import read_manifest, write_manifest

TOKENS = tiny.make_tokens(70)
CASES = [("opt", "none"), ("opt-post-norm", "q8"), ("llama-relu", "q4"), ("arcee", "q8")]


def decode_tokens(model):
    """Return the logits of `TOKENS`, from passes of random sizes."""
    kv, rows, rng = KvCache(model.decoder.pools), [], np.random.default_rng(0)
    while (start := len(kv.tokens)) < len(TOKENS):
        tokens = TOKENS[start : start + rng.choice([1, 1, 1, 2, 7])]
        rows.append(model.decoder.forward([Span(kv, start, tokens)], len(tokens)).copy())
    kv.trim(0)
    return np.concatenate(rows)


@pytest.mark.parametrize(("name", "quant"), CASES)
def test_exact_selection_gives_identical_logits(calibrated, name, quant):
    store = calibrated(name, quant)
    expected = flashstream.load(store.with_name("plain")).logits(TOKENS)
    np.testing.assert_array_equal(flashstream.load(store).logits(TOKENS), expected)
    np.testing.assert_array_equal(decode_tokens(tiny.load_streamed(store, exact=True)), expected)
    model = load_with_predictors(store, 50, 300, exact=True)
    assert model.mode == "exact, reading only neurons that fire"
    np.testing.assert_array_equal(decode_tokens(model), expected)
    np.testing.assert_array_equal(model.logits(TOKENS), expected)


@pytest.mark.parametrize(("name", "quant"), [*CASES, ("llama", "q8")])
@pytest.mark.parametrize(("hot_count", "slot_count"), [(0, 0), (100, 130), (40, 900)])
def test_decoding_matches_the_scored_logits(calibrated, name, quant, hot_count, slot_count):
    store = calibrated(name, quant)
    model = load_with_predictors(store, hot_count, slot_count, max_kl=9)
    assert model.mode.startswith("predicting")
    for selector in model.decoder.weights.neurons.values():
        selector.min_precision = 0  # mispredictions must not affect the logits
    stored, options = open_store(store, 1 << 30, None)
    predictors = Trial.from_level(stored, stored.find_calibration_level(9)).predictors
    layers = [
        n for n, choice in model.plan.skipping.neurons.items() if not choice.predictor.is_exact
    ]
    with ExitStack() as cleanup:
        scorer = create_scorer(stored, options, cleanup)
        expected = scorer.compute_logits(
            TOKENS, Trial({layer: predictors[layer] for layer in layers})
        )
    np.testing.assert_array_equal(decode_tokens(model), expected)
    np.testing.assert_array_equal(model.logits(TOKENS), expected)
    np.testing.assert_array_equal(decode_tokens(model), expected)


def test_prediction_reads_less_and_is_chosen_only_if_faster(calibrated):
    store, read_bytes = calibrated("opt", "none"), {}
    for profile in (SLOW_DISK, FAST_DISK):
        with patch_disk_profile(profile):
            model = tiny.load_streamed(store, 0.75, draft=False)
        reply = model.generate(TOKENS[:5], max_tokens=60, temperature=3, seed=0, ignore_eos=True)
        reply.read()
        read_bytes[model.mode.split()[0]] = reply.stats.read_bytes_per_token
    assert read_bytes["predicting"] < read_bytes["exact"] / 2


def test_a_lossy_model_is_exact_by_default(calibrated):
    assert load_with_predictors(calibrated("llama"), 0, 0).mode == "exact"


def test_reordered_neurons_are_found_through_the_recorded_order(calibrated):
    def read_array(root, name):
        return zarr.open_array(root / read_manifest(root)["weights"].entries[name].path)[:]

    store = calibrated()
    rows = read_array(store, "layers/1/ffn_order")[0, : 4 * 1100].view("<i4")
    assert (rows != np.arange(1100)).any()
    plain = read_array(store.with_name("plain"), "layers/1/ffn")
    np.testing.assert_array_equal(read_array(store, "layers/1/ffn")[rows], plain)


def test_stale_predictors_are_not_used(calibrated, tmp_path):
    store = shutil.copytree(calibrated(), tmp_path / "store")
    parts = read_manifest(store)
    assert StoredModel.open(store).find_calibration_level(9)
    parts["weights"].content_hash = "other weights"
    write_manifest(store, parts)
    assert StoredModel.open(store).predictors is None


def test_an_interrupted_calibration_leaves_a_usable_store_and_resumes(calibrated, tmp_path):
    store = shutil.copytree(calibrated().with_name("plain"), tmp_path / "store")
    expected, steps = flashstream.load(store).logits(TOKENS), []
    interruptions = [("Fitting predictors", 2), ("Measuring quality", 2)]

    def interrupt_once(label, completed, total):
        steps.append(step := (label, completed))
        if step in interruptions and steps.count(step) == 1:
            raise KeyboardInterrupt

    for _ in interruptions:
        with pytest.raises(KeyboardInterrupt):
            calibrate(store, token_count=256, progress=interrupt_once)
        np.testing.assert_array_equal(flashstream.load(store).logits(TOKENS), expected)
    part = calibrate(store, token_count=256, progress=interrupt_once)
    assert [step for step in dict.fromkeys(steps) if steps.count(step) > 1] == interruptions
    assert part.info == read_manifest(calibrated())["predictors"].info


def test_eval_matches_transformers(run, calibrated, tmp_path):
    store, text = calibrated("opt", "none"), "The dog asks the fox.\nThen the user jumps! " * 4
    (tmp_path / "text").write_text(text, "utf-8-sig", newline="\r\n")
    command = ["eval", store, "--text", "text", "--json"]
    metrics = json.loads(run(*command, "--reference", store.with_name("model")).stdout)
    tokens = tiny.make_tokenizer().encode(text)
    logits = torch.tensor(tiny.compute_reference_logits(store.with_name("model"), tokens))
    perplexity = torch.nn.functional.cross_entropy(logits[:-1], torch.tensor(tokens[1:])).exp()
    assert metrics["reference_perplexity"] == pytest.approx(float(perplexity), 1e-4)
    assert metrics["perplexity"] == pytest.approx(float(perplexity), 0.01)
    assert (metrics["mode"], len(metrics["layers"])) == ("predicted", 3)
    assert metrics["kl"] < 0.005
    for layer in metrics["layers"]:
        assert layer["recall"] > 0.97
        assert layer["density"] < 0.5
    assert json.loads(run(*command, "--exact").stdout)["kl"] == 0


def test_convert_calibrates_a_relu_model_and_calibrate_takes_a_text(run, checkpoint, tmp_path):
    assert "needs --max-kl" in run("convert", checkpoint("opt"), "store").stdout
    (tmp_path / "user.txt").write_text("a few words of my own, and then some more. " * 40)
    assert "your text" in run("calibrate", "store", "--text", "user.txt", "--tokens", 64).stdout
    assert run("verify", "store").returncode == 0
    assert "smallest that works" in run("calibrate", "store", "--memory", "230M").stderr
    (tmp_path / "user.txt").write_text("wide", "utf-16")
    assert "not UTF-8" in run("calibrate", "store", "--text", "user.txt").stderr
