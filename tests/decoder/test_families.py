"""The newer families: with several sequences, with trees of drafted tokens, and quantised."""

import json
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import tiny
import transformers

import flashstream
from flashstream.assembly import CPU_ONLY
from flashstream.calibration.calibrate import calibrate
from flashstream.checkpoint.convert import convert
from flashstream.checkpoint.dry_run import predict_store_part
from flashstream.checkpoint.resolve import make_local_source
from flashstream.decoder.kv_cache import KvCache
from flashstream.decoder.spans import Span
from flashstream.generation.drafters import NgramDrafter
from flashstream.generation.estimators import PassTimeEstimator
from flashstream.generation.inputs import build_tree_spans
from flashstream.kernels.cuda.capabilities import CAPABILITIES
from flashstream.planning.options import PlanOptions
from flashstream.planning.planner import make_plan
from flashstream.planning.stored_model import StoredModel
from flashstream.store.roles import TableKey, TableRole
from flashstream.systems.hardware import Gpu

TOKENS = tiny.make_tokens(75)


@pytest.mark.parametrize("name", tiny.NEWER_MODELS)
def test_two_sequences_and_drafted_tokens_share_a_pass(store, name):
    model = flashstream.load(store(name, "none"), sequences=2, threads=3)
    first, second = KvCache(model.decoder.pools), KvCache(model.decoder.pools)
    model.decoder.forward([Span(first, 0, TOKENS[:57]), Span(second, 0, TOKENS[40:70])], 0)
    # The branches diverge inside a group of pooled tokens, and each continues past its end.
    nodes = [(7,), (7, 8), (7, 8, 9), (7, 1), (7, 1, 5), (7, 1, 5, 6)]
    nodes = nodes[:3] if model.decoder.architecture.has_shared_kv else nodes
    spans = [Span(second, 30, TOKENS[70:]), Span(first, 57, TOKENS[57:61])]
    spans += build_tree_spans(first, 61, nodes)
    logits = model.decoder.forward(spans, 9 + len(nodes)).copy()

    reference_model = flashstream.load(store(name, "none"), threads=1)
    np.testing.assert_array_equal(logits[:5], reference_model.logits(TOKENS[40:])[-5:])
    np.testing.assert_array_equal(logits[5:9], reference_model.logits(TOKENS[:61])[-4:])
    for node, row in zip(nodes, logits[9:], strict=True):
        np.testing.assert_array_equal(row, reference_model.logits([*TOKENS[:61], *node])[-1])


@pytest.mark.parametrize("name", ["qwen4-exp", "gemma4-e", "glm5", "deepseek-v4", "nemotron-h"])
def test_accepted_and_rejected_drafts_change_no_token(store, name, monkeypatch):
    prompt, proposed = TOKENS[:69], []

    def generate(draft):
        model = flashstream.load(store(name, "none"), draft=draft)
        answer = model.generate(prompt, max_tokens=24, ignore_eos=True)
        answer.read()
        return answer

    def propose_tokens(self, paths):
        """Propose the right token first, but a wrong one at every third position."""
        indices = [len(self._history) - len(prompt) + len(path) for path in paths]
        tokens = [expected[min(index, len(expected) - 1)] ^ (index % 3 == 2) for index in indices]
        proposed.extend(tokens)
        return [[(token, 0.55), (token ^ 2, 0.35)] for token in tokens]

    expected = generate(draft=False).token_ids
    monkeypatch.setattr(PassTimeEstimator, "estimate_seconds", lambda _, count: 1 + 0.02 * count)
    monkeypatch.setattr(NgramDrafter, "propose_tokens", propose_tokens)
    answer = generate(draft=True)
    assert answer.token_ids == expected
    assert proposed
    # Some drafts were accepted, and every third token had to be sampled without one.
    assert len(expected) // 3 <= answer.stats.decode_passes < 0.75 * len(expected)


@pytest.mark.parametrize("name", ["qwen4-moe", "gemma4-e", "glm5", "deepseek-v4", "granite4"])
def test_q8_logits_are_close_and_identical_when_streamed(checkpoint, store, name):
    logits = flashstream.load(store(name)).logits(TOKENS)
    expected = tiny.compute_reference_logits(checkpoint(name), TOKENS)
    assert tiny.compute_median_kl(expected, logits) < 0.03
    np.testing.assert_array_equal(tiny.load_streamed(store(name), 0.2).logits(TOKENS), logits)


@pytest.mark.parametrize("name", ["qwen4-moe", "gemma4-e", "glm5", "deepseek-v4", "nemotron-h"])
def test_dry_run_predicts_the_table_sizes(checkpoint, store, name):
    def get_table_sizes(part):
        tables = (entry.table for entry in part.entries.values())
        return {t.name: t.nbytes for t in tables if t.role is not TableRole.TOKENIZER}

    assert (
        get_table_sizes(StoredModel.open(store(name)).weights).items()
        <= get_table_sizes(
            predict_store_part(make_local_source(str(checkpoint(name))), "q8")
        ).items()
    )


def test_ngrams_stop_at_a_document_boundary_and_read_only_their_rows(checkpoint, store):
    changes = {"ngram_vocab_size_base": 40_000}
    model = flashstream.load(store("qwen4-moe", "none", **changes), draft=False)
    table = model.stored.entries[TableKey(TableRole.NGRAMS, 2)].table
    assert model.read_bytes < model.weight_bytes - table.nbytes

    tokens, before = [1, 5, 6, 1, 1, 7, 8, 9, 1, 10], model.read_bytes
    logits = model.logits(tokens)
    assert model.read_bytes - before < len(tokens) * 4 * table.chunk_bytes + 2 * 307 * 96
    expected = tiny.compute_reference_logits(checkpoint("qwen4-moe", **changes), tokens)
    assert tiny.compute_mean_kl(expected, logits) < 2e-5


@pytest.mark.parametrize(
    ("name", "settings", "formula"),
    [
        (
            "llama",
            {"model_type": "sparsellama", "hidden_act": "fatrelu", "hidden_act_param": 0.4},
            lambda gate, up: gate * (gate >= 0.4) * up,
        ),
        (
            "mistral",
            {"model_type": "bamboo", "hidden_act": "relu"},
            lambda gate, up: gate.relu() * up.relu(),
        ),
    ],
)
def test_sparse_activations_match_their_published_formulas(tmp_path, name, settings, formula):
    reference = tiny.make_model(name)
    directory = tiny.save_checkpoint(reference, tmp_path / "model")
    code = {"architectures": [], "auto_map": {"AutoModelForCausalLM": "absent.Model"}}
    config = json.loads((directory / "config.json").read_text()) | settings | code
    (directory / "config.json").write_text(json.dumps(config))
    convert(str(directory), tmp_path / "store", "none")

    def forward(self, x):
        return self.down_proj(formula(self.gate_proj(x), self.up_proj(x)))

    with mock.patch.object(type(reference.model.layers[0].mlp), "forward", forward):
        expected = tiny.compute_logits(reference, TOKENS)
    logits = flashstream.load(tmp_path / "store").logits(TOKENS)
    assert tiny.compute_mean_kl(expected, logits) < 1e-3  # a gate at the threshold may flip

    calibrate(tmp_path / "store", token_count=256)
    sparse = tiny.load_with_predictors(tmp_path / "store", hot_count=8, slot_count=64, exact=True)
    assert sparse.mode == "exact, reading only neurons that fire"
    np.testing.assert_allclose(sparse.logits(TOKENS), logits, atol=0.02)


@pytest.mark.parametrize("text", ["mistral", "ministral3"])
def test_mistral3_runs_its_text_model(tmp_path, text):
    vision = {
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    config = transformers.Mistral3Config(
        text_config=tiny.make_config(text), vision_config=vision, tie_word_embeddings=False
    )
    reference = tiny.randomize_weights(transformers.Mistral3ForConditionalGeneration(config).eval())
    part = convert(
        str(tiny.save_checkpoint(reference, tmp_path / "model")), tmp_path / "store", "none"
    )
    assert part.info["skipped"] == ["multi_modal_projector", "vision_tower"]
    logits = flashstream.load(tmp_path / "store").logits(TOKENS)
    assert tiny.compute_mean_kl(tiny.compute_logits(reference, TOKENS), logits) < 2e-5


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("deepseek-v3", "latent, compressed or indexed attention"),
        ("lfm2", "Mamba-2 layers or short convolutions"),
        ("gemma4-e", "embeddings for each layer"),
    ],
)
def test_planner_reports_why_the_gpu_is_rejected(store, name, reason):
    capabilities = replace(CAPABILITIES, operations=frozenset())
    hardware = replace(CPU_ONLY, gpu=Gpu("test", 4 << 30, capabilities))
    plan = make_plan(StoredModel.open(store(name, "none")), PlanOptions(4 << 30, 1), hardware)
    assert (plan.gpu, plan.gpu_rejection_reason) == (None, f"it has no kernel for {reason}")


@pytest.mark.parametrize("name", ["glm4-moe", "gemma4-e"])
def test_calibration_rejects_unsupported_families(store, name):
    with pytest.raises(flashstream.FlashStreamError, match="cannot be calibrated"):
        calibrate(store(name, "none"), token_count=256)
