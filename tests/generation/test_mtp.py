"""A model's multi-token prediction (MTP) layer as its drafter."""

import functools
import json

import numpy as np
import pytest
import tiny
import torch
from generation_helpers import generate, generate_uncached, patch_pass_time
from safetensors.torch import load, save_file
from tiny_mtp import align_with_embeddings, make_mtp, measure_mtp_kl, save_with_mtp

import flashstream
from flashstream.checkpoint.convert import convert

TOKENS = tiny.make_tokens(60)
FAMILIES = ["qwen3.5", "qwen4-moe", "glm4-moe", "deepseek-v3"]


@pytest.fixture(scope="module")
def build_mtp(tmp_path_factory):
    @functools.cache
    def build(name, is_aligned=False):
        directory, model = (
            tmp_path_factory.mktemp(name),
            tiny.make_model(name, 2, num_hidden_layers=4),
        )
        mtp = make_mtp(model)
        if is_aligned:
            with torch.no_grad():
                align_with_embeddings(model, mtp)
        save_with_mtp(model, mtp, directory / "model")
        assert convert(str(directory / "model"), directory / "store", "none").info["skipped"] == []
        return model, mtp, directory / "store"

    return build


@pytest.mark.parametrize("name", FAMILIES)
def test_mtp_logits_match_transformers(build_mtp, name):
    reference, mtp, store = build_mtp(name)
    model = flashstream.load(store)
    assert model.drafting == "multi-token prediction"
    assert measure_mtp_kl(reference, mtp, model) < 2e-5
    no_draft = flashstream.load(store, draft=False)
    assert no_draft.drafting == "off"
    assert no_draft.plan.kv_layout.page_bytes < model.plan.kv_layout.page_bytes
    np.testing.assert_array_equal(model.logits(TOKENS), no_draft.logits(TOKENS))


@pytest.mark.parametrize("name", ["qwen3.5", "deepseek-v3"])
@pytest.mark.parametrize("options", [{}, {"temperature": 0.8, "seed": 3}])
def test_mtp_saves_passes_and_changes_no_token(build_mtp, name, options):
    *_, store = build_mtp(name, is_aligned=True)
    no_draft = flashstream.load(store, draft=False)
    expected = generate_uncached(no_draft, TOKENS[:20], 50, **options)
    longer_prompt = [*TOKENS[:20], *expected[:25], 5]
    expected_continuation = generate_uncached(no_draft, longer_prompt, 50, **options)
    for model in (flashstream.load(store), tiny.load_streamed(store, 0.8, context=128)):
        assert model.drafting == "multi-token prediction"
        with patch_pass_time(1, 0.02):
            answer = generate(model, TOKENS[:20], 50, **options)
            assert generate(model, longer_prompt, 50, **options).token_ids == expected_continuation
        assert answer.token_ids == expected
        assert answer.stats.decode_passes < 30


def test_mtp_is_unused_at_the_minimum_budget(build_mtp):
    assert tiny.load_streamed(build_mtp("qwen3.5")[-1]).drafting == "n-grams"


def test_incomplete_mtp_layer_is_reported_and_skipped(build_mtp, tmp_path):
    reference, _, store = build_mtp("qwen3.5")
    tensors = load((store.parent / "model/model.safetensors").read_bytes())
    del tensors["mtp.fc.weight"]
    save_file(tensors, tiny.save_checkpoint(reference, tmp_path / "model") / "model.safetensors")
    skipped = convert(str(tmp_path / "model"), tmp_path / "store", "none").info["skipped"]
    assert skipped == ["mtp"]
    assert flashstream.load(tmp_path / "store").drafting == "n-grams"


def test_separate_mtp_shard_is_optional(build_mtp, tmp_path):
    reference, _, store = build_mtp("qwen3.5")
    tensors = load((store.parent / "model/model.safetensors").read_bytes())
    directory = tiny.save_checkpoint(reference, tmp_path / "model")
    (directory / "model.safetensors").unlink()
    weight_map = {n: f"model-0000{1 + n.startswith('mtp.')}-of-00002.safetensors" for n in tensors}
    for shard in set(weight_map.values()):
        save_file({n: t for n, t in tensors.items() if weight_map[n] == shard}, directory / shard)
    (directory / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    assert convert(str(directory), tmp_path / "complete", "none").info["skipped"] == []
    assert flashstream.load(tmp_path / "complete").drafting == "multi-token prediction"
    (directory / weight_map["mtp.fc.weight"]).unlink()
    assert convert(str(directory), tmp_path / "without", "none").info["skipped"] == ["mtp"]
