import json
import shutil
from contextlib import ExitStack

import numpy as np
import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM

import flashstream
from flashstream.architecture import Router
from flashstream.calibration.calibrate import calibrate
from flashstream.calibration.corpus import build_corpus
from flashstream.calibration.evaluate import EvalRequest, evaluate
from flashstream.calibration.loading import create_scorer, open_store
from flashstream.calibration.scoring import Trial
from flashstream.calibration.simulated_cache import SimulatedCache
from flashstream.decoder.kv_cache import KvCache
from flashstream.decoder.probe import Probe
from flashstream.decoder.spans import Span
from flashstream.kernels.cpu.runtime.library import KernelLibrary
from flashstream.model import read_text
from flashstream.planning import planner
from flashstream.planning.expert_skipping import (
    EXACT_PREFIX_TOKENS,
    ExpertContributions,
    SkipRule,
    choose_tolerance,
)
from flashstream.planning.stored_model import StoredModel
from flashstream.store.roles import TableRole
from flashstream.systems import machine

TOKENS = tiny.make_tokens(90)
MIXED = "qwen3-moe-dense-layers"


@pytest.fixture(scope="module")
def calibrated_experts(store, build_once):
    def get_store(name):
        def build(directory):
            calibrate(shutil.copytree(store(name, "none"), directory / "store"), token_count=128)

        return build_once(("calibrated experts", name), build) / "store"

    return get_store


@pytest.fixture
def calibrated_mixture(calibrated_experts):
    return calibrated_experts("granitemoe")


def decode_tokens(model):
    """Decode `TOKENS` one at a time. Return the logits, and the bytes that missed the cache."""
    kv, stats = KvCache(model.decoder.pools), model.decoder.weights.prefetcher.stats
    initial_bytes = stats.missed_bytes
    rows = [
        model.decoder.forward([Span(kv, position, [t])], 1)[0].copy()
        for position, t in enumerate(TOKENS)
    ]
    return np.array(rows), stats.missed_bytes - initial_bytes


def test_a_cached_expert_is_preferred_only_within_the_margin():
    scores = np.array([[3, 0, 0]] * EXACT_PREFIX_TOKENS + [[1, 1.4, 0], [1, 1.6, 0]], np.float32)
    kernels = KernelLibrary(machine.get_kernel_directory(), [], print)
    router, rule = Router(expert_count=3, top_k=1), SkipRule(0.5, np.ones(3))
    cache = SimulatedCache(kernels, router, 1 / 3, rule)
    assert (scores + cache(scores).bonuses).argmax(1).tolist()[-3:] == [0, 0, 1]
    assert (cache.use_count, cache.miss_count) == (EXACT_PREFIX_TOKENS + 2, 2)


def test_large_outputs_lower_the_skip_threshold_and_the_margin():
    sizes = np.array([[4, 4, 4], [1, 2, 4], [2, 2, 1]])
    first, second, _ = ExpertContributions(sizes, np.array([0, 0.2, 1])).compute_skip_rules(0.25)
    assert second.min_weights == pytest.approx([0.1, 0.05, 0.025])
    assert first.margin == pytest.approx(second.margin / 4)


@pytest.mark.parametrize(
    ("name", "block", "layers"),
    [("granitemoe", "block_sparse_moe", [0, 1, 2]), (MIXED, "mlp", [1, 5])],
)
def test_output_norms_match_transformers(calibrated_experts, checkpoint, name, block, layers):
    """The output norms are stored for the routed `layers`, in order."""
    model = AutoModelForCausalLM.from_pretrained(checkpoint(name), dtype=torch.float32)
    stored, records = StoredModel.open(calibrated_experts(name)), {layer: [] for layer in layers}
    for layer, pairs in records.items():
        model.model.layers[layer].post_attention_layernorm.register_forward_hook(
            lambda _, x, y, pairs=pairs: pairs.append((x[0], y))
        )
    corpus = build_corpus(read_text(stored), None, 128, stored.architecture.max_context)
    with torch.no_grad():
        for tokens in corpus.moment_windows:
            model(torch.tensor([tokens]))
        for layer, sizes in zip(layers, stored.read_contributions().sizes, strict=True):
            ffn = getattr(model.model.layers[layer], block)
            states, inputs = (torch.cat(item, 1)[0] for item in zip(*records[layer], strict=True))
            experts, expected = (ffn.gate if name == MIXED else ffn.router)(inputs)[2], []
            for expert in range(len(sizes)):
                rows = (experts == expert).any(1)
                ones = torch.ones(int(rows.sum()), 1)
                outputs = ffn.experts(inputs[rows], ones.long() * expert, ones)
                ratios = outputs.norm(dim=1) / states[rows].norm(dim=1)
                expected.append(ratios.square().mean().sqrt())
            np.testing.assert_allclose(sizes, expected, rtol=0.05)


def test_the_dense_layers_of_a_mixture_stay_exact(calibrated_experts):
    root = calibrated_experts(MIXED)
    part = StoredModel.open(root).predictors
    assert [entry.table.role for entry in part.entries.values()] == [TableRole.CONTRIBUTIONS]
    assert part.info["levels"] == []
    assert all(case["kl_bound"] > 0 for case in part.info["leeways"])
    expected = flashstream.load(root).logits(TOKENS)
    model = tiny.load_streamed(root, 0.75, max_kl=0.3)
    assert (list(model.plan.skipping.experts), model.plan.skipping.neurons) == ([1, 5], {})
    assert 0 < tiny.compute_mean_kl(expected, decode_tokens(model)[0]) < 0.3


def test_an_interrupted_calibration_resumes_to_the_same_metrics(
    calibrated_mixture, store, tmp_path
):
    root, records = shutil.copytree(store("granitemoe", "none"), tmp_path / "store"), []

    def interrupt(label, completed, total):
        if (label, completed) == ("Measuring quality", 2):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        calibrate(root, token_count=128, progress=interrupt)
    part = calibrate(root, token_count=128, progress=lambda *step: records.append(step[:2]))
    assert [completed for label, completed in records if label == "Measuring quality"] == [2, 3]
    expected = StoredModel.open(calibrated_mixture).predictors
    assert (part.content_hash, part.info) == (expected.content_hash, expected.info)
    assert not list(root.rglob("journal.json"))


def test_substitution_and_skipping_match_transformers(store, checkpoint):
    model = flashstream.load(store("granitemoe", "none"))
    cached, rule = tiny.force_expert_skipping(model)

    def apply_skipping(router, inputs, outputs):
        scores, is_inexact = outputs[0], torch.arange(len(TOKENS))[:, None] >= EXACT_PREFIX_TOKENS
        experts = (
            (scores + is_inexact * torch.tensor(cached) * rule.margin).topk(router.top_k).indices
        )
        weights = scores.gather(1, experts).softmax(1)
        is_skipped = (
            is_inexact
            & ~torch.tensor(cached)[experts]
            & (weights < torch.tensor(rule.min_weights)[experts])
        )
        is_skipped[:, 0] = False
        assert is_skipped.any()
        return scores, weights * ~is_skipped, experts

    reference = AutoModelForCausalLM.from_pretrained(checkpoint("granitemoe"), dtype=torch.float32)
    for layer in reference.model.layers:
        layer.block_sparse_moe.router.register_forward_hook(apply_skipping)
    assert (
        tiny.compute_mean_kl(tiny.compute_logits(reference, TOKENS), decode_tokens(model)[0]) < 1e-5
    )


def test_the_tolerance_is_interpolated_and_never_extrapolated():
    table = [
        {"share": fraction, "leeway": tolerance, "kl_bound": fraction * tolerance**2}
        for fraction in (0.2, 0.6)
        for tolerance in (0.1, 1)
    ]
    assert choose_tolerance(table, 0.4, 0.1) == pytest.approx(0.5)
    cases = (0.4, 9), (0.4, 0.001), (1, 9)
    assert [choose_tolerance(table, *case) for case in cases] == [1, 0, 0]


def test_simulation_in_one_pass_matches_single_tokens(calibrated_mixture):
    with ExitStack() as cleanup:
        stored, options = open_store(calibrated_mixture, 1 << 30, None)
        scorer = create_scorer(stored, options, cleanup)
        rules = dict(enumerate(stored.read_contributions().compute_skip_rules(0.5)))
        trial = Trial(expert_rules=rules, cached_fraction=0.5)
        kv = KvCache(scorer.decoder.pools)
        probe = Probe(router_biases=scorer.create_simulated_caches(trial))
        token_logits = [
            scorer.decoder.forward([Span(kv, position, [token])], 1, probe=probe)[0].copy()
            for position, token in enumerate(TOKENS)
        ]
        kv.trim(0)
        np.testing.assert_array_equal(token_logits, scorer.compute_logits(TOKENS, trial))
        assert (token_logits != scorer.compute_logits(TOKENS)).any()


def test_skipping_is_opt_in_reads_less_and_stays_within_max_kl(calibrated_mixture):
    expected = flashstream.load(calibrated_mixture, max_kl=9).logits(
        TOKENS
    )  # it fits, so it is exact
    exact, exact_bytes = decode_tokens(default := tiny.load_streamed(calibrated_mixture, 0.75))
    assert default.mode == "exact"
    np.testing.assert_array_equal(exact, expected)
    model = tiny.load_streamed(calibrated_mixture, 0.75, max_kl=0.3)
    assert model.mode.startswith("favouring cached experts")
    logits, read = decode_tokens(model)
    np.testing.assert_array_equal(logits[:EXACT_PREFIX_TOKENS], exact[:EXACT_PREFIX_TOKENS])
    assert 0 < tiny.compute_mean_kl(exact, logits) < 0.3
    assert read < 0.8 * exact_bytes


def test_eval_reports_the_cost_of_skipping(calibrated_mixture, monkeypatch):
    monkeypatch.setattr(planner._Planner, "_compute_cached_fraction", lambda *_: 0.4)
    text = json.dumps(tiny.MODELS)
    metrics = evaluate(
        calibrated_mixture, EvalRequest(text, max_kl=0.3, max_tokens=300, budget=1 << 30)
    )
    assert (metrics["mode"], metrics["share"]) == ("cache-aware", 0.4)
    assert 0 < metrics["kl"] < 0.3
    kinds = evaluate(calibrated_mixture, EvalRequest(max_kl=0.3, max_tokens=100, budget=1 << 30))
    assert {"prose", "code", "languages"} < kinds["kinds"].keys()
    assert kinds["kl"] == pytest.approx(np.mean([item["kl"] for item in kinds["kinds"].values()]))
