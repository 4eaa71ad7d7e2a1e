"""Every family on the GPU, with weights in VRAM, in RAM and on disk, against the CPU.

The simulated GPU reorders its streams by a seed, which varies with the family and the tier.
"""

from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest
import tiny
import torch
from generation_helpers import generate, patch_pass_time
from gpu_drivers import open_driver
from gpu_loading import TIERS, load_on_gpu
from tiny_configs import MODELS
from tiny_mtp import align_with_embeddings, make_mtp, save_with_mtp

import flashstream
from flashstream.checkpoint.convert import convert
from flashstream.decoder.kv_cache import KvCache
from flashstream.decoder.spans import Span
from flashstream.generation.inputs import build_tree_spans

pytest.importorskip("triton")


class Tolerance(NamedTuple):
    """Rounding can flip a near-tied choice of experts or of attended tokens. That changes one
    token's logits greatly, where a fault changes those of many."""

    max_kl: float  # the mean over the other tokens
    max_flipped_fraction: float  # of the tokens, if the model makes such choices


DEFAULT = Tolerance(1e-3, 1 / 6)
# The backends round a quantised matrix's inputs differently: a KL of 0.002 in these models.
QUANTIZED = Tolerance(0.01, 1 / 3)
TOKENS = tiny.make_tokens(40)
PASSES = [(0, 31), (31, 32), (32, 33)]  # the last begins a KV page
QUICK_CASES = {("llama", "ram"), ("qwen3-next", "ssd"), ("deepseek-v4", "vram")}


def run_passes(decoder):
    """Return the logits of a prefill's last tokens, and of each decoded token."""
    kv = KvCache(decoder.pools)
    spans = [Span(kv, start, TOKENS[start:end]) for start, end in PASSES]
    return np.vstack([decoder.forward([s], min(len(s.tokens), 12)).copy() for s in spans])


def run_shared_passes(decoder):
    """Return the logits of two sequences in one pass, and of two trees of one shape."""
    first, second = KvCache(decoder.pools), KvCache(decoder.pools)
    decoder.forward([Span(first, 0, TOKENS[:29]), Span(second, 0, TOKENS[30:35])], 0)
    logits = []
    for nodes in ([(7,), (7, 8), (7, 8, 9), (7, 1)], [(3,), (3, 4), (5,), (5, 6)]):
        spans = [Span(kv, len(kv.tokens), TOKENS[35:36]) for kv in (second, first)]
        position = len(first.tokens) + 1
        logits.append(decoder.forward(spans + build_tree_spans(first, position, nodes), 6).copy())
        first.trim(position)
    return np.vstack(logits)


def check_logits(architecture, expected, actual, tolerance):
    has_indexer = any(getattr(layer.mixer, "indexer", None) for layer in architecture.layers)
    can_flip = has_indexer or bool(architecture.routed_ffns)
    divergences = [*map(tiny.compute_mean_kl, expected, actual)]
    kept_count = len(divergences) - can_flip * int(
        tolerance.max_flipped_fraction * len(divergences)
    )
    assert np.mean(sorted(divergences)[:kept_count]) < tolerance.max_kl, divergences
    assert min(divergences[-2:]) < tolerance.max_kl, divergences  # those of the last passes


def compare_with_cpu(store, tier, run=run_passes, seed=0, tolerance=DEFAULT, **options):
    """Compare `run`'s logits, and check that `tier` is the slowest one that the GPU used."""
    with flashstream.load(store, context=96, threads=1, **options) as model:
        expected = run(model.decoder)
    driver = open_driver(seed)
    with load_on_gpu(store, tier, driver=driver, **options) as model:
        stats, vram = model.decoder.weights.prefetcher.stats, model.plan.vram
        with mock.patch.object(driver, "launch_graph", wraps=driver.launch_graph) as launch_graph:
            missed_bytes, actual = stats.missed_bytes, run(model.decoder)
        assert vram.has_all_weights == (tier == "vram")
        assert (stats.missed_bytes > missed_bytes) == (tier == "ssd")
        assert launch_graph.called or not vram.has_all_dense
        check_logits(model.decoder.architecture, expected, actual, tolerance)


def list_cases():
    """Each family has an 8-bit KV cache in one of its tiers."""
    for family_index, name in enumerate(MODELS):
        for tier_index, tier in enumerate(TIERS):
            kv_bits = 8 if (family_index // 3 + tier_index) % 3 == 2 else 16
            marks = () if (name, tier) in QUICK_CASES else pytest.mark.slow
            seed = family_index + tier_index
            yield pytest.param(name, tier, seed, kv_bits, id=f"{name}-{tier}", marks=marks)


@pytest.mark.parametrize(("name", "tier", "seed", "kv_bits"), [*list_cases()])
def test_family_matches_the_cpu(store, name, tier, seed, kv_bits):
    compare_with_cpu(store(name, "none"), tier, seed=seed, kv_bits=kv_bits)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "quant", "tier"),
    [
        ("llama", "q4", "ssd"),
        ("opt", "q8", "ram"),
        ("qwen3-next", "q8", "ram"),
        ("gpt-oss", "q4", "ssd"),
        ("deepseek-v3", "q8", "vram"),
        ("gemma4-e", "q8", "ssd"),
    ],
)
def test_quantized_store_is_close_to_the_cpu(store, name, quant, tier):
    compare_with_cpu(store(name, quant), tier, seed=1, tolerance=QUANTIZED)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "tier"),
    [
        ("mistral", "vram"),
        ("qwen4-exp", "ram"),
        ("deepseek-v4", "vram"),
        ("glm5", "ssd"),
        ("nemotron-h", "vram"),
    ],
)
def test_two_sequences_and_a_tree_of_drafts_share_a_replayed_pass(store, name, tier):
    compare_with_cpu(store(name, "none"), tier, run_shared_passes, seed=2, sequences=2)


def check_drafted_tokens(store, model):
    """Check that `model` generates the CPU's tokens, and accepts some of its drafts."""
    with flashstream.load(store, draft=False) as reference:
        expected = generate(reference, TOKENS[:10], 8).token_ids
    with patch_pass_time(1, 0.05):
        answer = generate(model, TOKENS[:10], 8)
    assert answer.token_ids == expected
    assert answer.stats.decode_passes < len(expected) - 1


@pytest.mark.slow
@pytest.mark.parametrize("tier", ["vram", "ssd"])
def test_draft_model_saves_passes_and_changes_no_token(checkpoint, tmp_path, tier):
    convert(str(checkpoint()), tmp_path, "none", draft=str(checkpoint()))
    with load_on_gpu(tmp_path, tier, ram_fraction=0.3) as model:
        assert model.drafting == "model"
        check_drafted_tokens(tmp_path, model)


def build_mtp_store(name, directory, is_aligned=False):
    reference = tiny.make_model(name, 2, num_hidden_layers=4)
    mtp = make_mtp(reference)
    if is_aligned:
        with torch.no_grad():
            align_with_embeddings(reference, mtp)
    convert(str(save_with_mtp(reference, mtp, directory / "model")), directory / "store", "none")
    return directory / "store"


def run_mtp_passes(decoder):
    """Return the logits of multi-token prediction, after a prefill and after each decode."""
    kv, logits = KvCache(decoder.pools), []
    for start, end in PASSES:
        decoder.forward([Span(kv, start, TOKENS[start:end])], 1)
        hidden = kv.hidden_states[end - 1, TOKENS[end - 1]]
        logits.append(decoder.forward_mtp([Span(kv, end, [TOKENS[end]])], [hidden], 1)[0].copy())
    return np.vstack(logits)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "tier"), [("qwen3.5", "ram"), ("qwen4-moe", "vram"), ("deepseek-v3", "ssd")]
)
def test_multi_token_prediction_matches_the_cpu(tmp_path, name, tier):
    compare_with_cpu(build_mtp_store(name, tmp_path), tier, run_mtp_passes, seed=1)


@pytest.mark.slow
def test_multi_token_prediction_saves_passes_and_changes_no_token(tmp_path):
    store = build_mtp_store("deepseek-v3", tmp_path, is_aligned=True)
    with load_on_gpu(store, "ram") as model:
        assert model.drafting == "multi-token prediction"
        check_drafted_tokens(store, model)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen4-moe", "deepseek-v4", "nemotron-h"])
def test_repeatable_logits_do_not_depend_on_the_passes(store, name):
    with load_on_gpu(store(name, "none")) as model:
        decoder = model.decoder
        decoder.device.set_repeatable(True)
        first, second = KvCache(decoder.pools), KvCache(decoder.pools)
        expected = decoder.forward([Span(first, 0, TOKENS[:10])], 1).copy()
        decoder.forward([Span(second, 0, TOKENS[:9])], 0)
        np.testing.assert_array_equal(decoder.forward([Span(second, 9, TOKENS[9:10])], 1), expected)
