"""Values beyond float16's range give the right answer or an error, never a wrong answer."""

from functools import cache
from unittest import mock

import numpy as np
import pytest
import tiny
import torch

import flashstream
from flashstream import FlashStreamError
from flashstream.checkpoint.convert import convert
from flashstream.checkpoint.precision import PrecisionAudit
from flashstream.decoder.kv_cache import KvCache
from flashstream.decoder.spans import Span
from flashstream.store.manifest import read_manifest
from flashstream.store.roles import TableRole
from flashstream.store.writer import StoreWriter

TOKENS = tiny.make_tokens(75)
LAYER = "model.layers.1."
Q, K, V, OUT = (f"{LAYER}self_attn.{name}_proj.weight" for name in "qkvo")
UP, DOWN = f"{LAYER}mlp.up_proj.weight", f"{LAYER}mlp.down_proj.weight"
ALL_ELEMENTS = np.s_[:]
LAST_KV_HEAD, LAST_QUERY_HEADS = np.s_[12:], np.s_[36:]


def make_scaled_model(name, factors, **settings):
    """`factors` maps a tensor's name to a factor, or to a factor and the slice that it scales."""
    model = tiny.make_model(name, **settings)
    for key, factor in factors.items():
        factor, part = factor if isinstance(factor, tuple) else (factor, ALL_ELEMENTS)
        model.get_parameter(key).data[part] *= factor
    return model


def convert_model(model, directory, quant="none"):
    model.save_pretrained(directory / "model")
    convert(str(directory / "model"), directory / "store", quant)
    return directory / "store"


def measure_kl(model, store, **options):
    expected = tiny.compute_logits(model, TOKENS)
    return tiny.compute_mean_kl(expected, flashstream.load(store, **options).logits(TOKENS))


@cache
def measure_baseline_kl(name, store):
    return measure_kl(tiny.make_model(name), store)


@pytest.mark.parametrize(
    ("name", "factors"),
    [
        ("llama", {V: 1e6, OUT: 1e-6}),
        ("llama", {V: 1e-9, OUT: 1e9}),
        ("llama", {K: 1e6, Q: 1e-6}),
        ("llama", {K: 1e-9, Q: 1e9}),
        ("llama", {V: (1e-8, LAST_KV_HEAD), OUT: (1e8, np.s_[:, LAST_QUERY_HEADS])}),
        ("llama", {V: (1e7, LAST_KV_HEAD), OUT: (1e-7, np.s_[:, LAST_QUERY_HEADS])}),
        ("llama", {K: (1e-8, LAST_KV_HEAD), Q: (1e8, LAST_QUERY_HEADS)}),
        ("llama", {K: (1e7, LAST_KV_HEAD), Q: (1e-7, LAST_QUERY_HEADS)}),
        ("qwen2", {V: 1e6, V.replace("weight", "bias"): 1e6, OUT: 1e-6}),
        (
            "qwen3",
            {f"{LAYER}self_attn.k_norm.weight": 1e6, f"{LAYER}self_attn.q_norm.weight": 1e-6},
        ),
        ("qwen3.5", {V: 1e6, OUT: 1e-6}),
        ("phi3", {f"{LAYER}self_attn.qkv_proj.weight": (1e6, np.s_[96:]), OUT: 1e-6}),
        (
            "gpt2",
            {
                "transformer.h.1.attn.c_attn.weight": (1e6, np.s_[:, 160:]),
                "transformer.h.1.attn.c_attn.bias": (1e6, np.s_[160:]),
                "transformer.h.1.attn.c_proj.weight": 1e-6,
            },
        ),
    ],
)
def test_keys_and_values_are_rescaled_into_range(tmp_path, name, factors):
    model = make_scaled_model(name, factors)
    assert measure_kl(model, convert_model(model, tmp_path)) < 2e-5


@pytest.mark.parametrize(
    ("name", "factors"),
    [
        ("llama", {UP: 1e-5, DOWN: 1e5}),
        ("llama", {UP: 1e12, DOWN: 1e-12}),
        ("llama", {UP: (1e-6, np.s_[:150]), DOWN: (1e6, np.s_[:, :150])}),
        ("llama", {"lm_head.weight": 1e-5, "model.norm.weight": 1e5}),
        ("llama", {f"{LAYER}input_layernorm.weight": 1e5, Q: 1e-5, K: 1e-5, V: 1e-5}),
        (
            "olmoe",
            {
                f"{LAYER}mlp.experts.gate_up_proj": (1e-6, np.s_[2, 44:]),
                f"{LAYER}mlp.experts.down_proj": (1e6, np.s_[2]),
            },
        ),
    ],
)
@pytest.mark.parametrize("quant", ["q8", "q4"])
def test_weights_outside_the_range_of_scales_keep_their_accuracy(
    tmp_path, store, name, factors, quant
):
    baseline_kl = measure_baseline_kl(name, store(name, quant, torch.float32))
    model = make_scaled_model(name, factors)
    assert measure_kl(model, convert_model(model, tmp_path, quant)) < 1.2 * baseline_kl


def test_dead_rows_and_experts_are_still_quantized(tmp_path):
    dead = {Q: (1e-7, np.s_[::2]), f"{LAYER}mlp.experts.down_proj": (1e-35, np.s_[:3]), OUT: 0}
    model = make_scaled_model("olmoe", dead)
    store = convert_model(model, tmp_path, "q8")
    tables = (entry.table for entry in flashstream.load(store).stored.weights.entries.values())
    weights = [table for table in tables if not table.name.endswith("vectors")]
    assert {m.encoding for table in weights for m in table.matrices.values()} == {"q8"}
    assert measure_kl(model, store) < 0.02


def get_float_layers(store):
    tables = (entry.table for entry in read_manifest(store)["weights"].entries.values())
    outputs = (table for table in tables if table.role is TableRole.OUT)
    return [table.layer for table in outputs if not table.matrices["rows"].is_quantized]


@pytest.fixture
def without_sampling(monkeypatch):
    """As if the extreme weights were outside the sampled rows, as they are in a large model."""
    monkeypatch.setattr("flashstream.checkpoint.magnitudes.can_quantize", lambda sources: True)


def scale_expert(factor):
    return {
        f"{LAYER}mlp.experts.gate_up_proj": (1 / factor, np.s_[2, 44:]),
        f"{LAYER}mlp.experts.down_proj": (factor, np.s_[2]),
    }


@pytest.mark.parametrize(
    ("name", "factors"),
    [
        *(("olmoe", scale_expert(factor)) for factor in (1e12, 1e5, 1e4, 1e-4, 1e-6)),
        ("llama", {UP: (1e-4, np.s_[64:128]), DOWN: (1e4, np.s_[:, 64:128])}),
        ("llama", {UP: (1e10, np.s_[0, 0]), DOWN: (1e-10, np.s_[:, 0])}),
    ],
)
@pytest.mark.parametrize("quant", ["q8", "q4"])
def test_extreme_weights_are_detected_as_they_are_written(
    tmp_path, store, without_sampling, name, factors, quant
):
    baseline_kl = measure_baseline_kl(name, store(name, quant, torch.float32))
    model = make_scaled_model(name, factors)
    assert measure_kl(model, actual := convert_model(model, tmp_path, quant)) < 1.2 * baseline_kl
    assert get_float_layers(actual) == [1]


def test_converting_again_keeps_a_layer_of_floats(tmp_path, without_sampling, monkeypatch):
    store = convert_model(make_scaled_model("olmoe", scale_expert(1e5)), tmp_path, "q8")
    monkeypatch.setattr(StoreWriter, "write_table", lambda *_: pytest.fail("a table was rewritten"))
    convert(str(tmp_path / "model"), store)
    assert get_float_layers(store) == [1]


def test_converting_again_repairs_a_store_that_lost_precision(tmp_path, without_sampling):
    with mock.patch("flashstream.checkpoint.precision._loses_precision", return_value=False):
        store = convert_model(make_scaled_model("olmoe", scale_expert(1e5)), tmp_path, "q8")
    assert get_float_layers(store) == []
    convert(str(tmp_path / "model"), store)
    assert get_float_layers(store) == [1]


def test_resumed_conversion_audits_the_tables_of_its_first_run(tmp_path, without_sampling):
    make_scaled_model("olmoe", scale_expert(1e5)).save_pretrained(tmp_path / "model")
    interrupt = mock.patch.object(PrecisionAudit, "revise_specs", side_effect=KeyboardInterrupt)
    with interrupt, pytest.raises(KeyboardInterrupt):
        convert(str(tmp_path / "model"), tmp_path / "store")
    convert(str(tmp_path / "model"), tmp_path / "store")
    assert get_float_layers(tmp_path / "store") == [1]


@pytest.mark.parametrize(
    ("name", "factors", "cause"),
    [
        ("llama", {K: 1e6}, "KV cache"),
        ("qwen2", {K.replace("weight", "bias"): (1e7, np.s_[5])}, "KV cache"),
        ("olmoe", {V: (1e7, np.s_[1])}, "KV cache"),
        ("llama", {DOWN: 1e25}, "float32"),
        ("llama-relu", {UP: 1e30, DOWN: 1e30}, "float32"),
    ],
)
def test_overflow_raises_an_error_with_its_cause(tmp_path, name, factors, cause):
    model = flashstream.load(convert_model(make_scaled_model(name, factors), tmp_path, "q8"))
    for run in (model.logits, lambda tokens: list(model.generate(tokens, max_tokens=2))):
        with pytest.raises(FlashStreamError, match=cause):
            run(TOKENS)


def test_model_is_usable_after_an_overflow(tmp_path):
    model = make_scaled_model("llama", {"model.embed_tokens.weight": (1e25, np.s_[0])})
    model = flashstream.load(convert_model(model, tmp_path))
    expected = model.logits(TOKENS[:5])
    with pytest.raises(FlashStreamError, match="not finite"):
        model.logits([0, *TOKENS])
    np.testing.assert_array_equal(model.logits(TOKENS[:5]), expected)


def measure_rounding_kl(model):
    """Measure in transformers the KL of rounding keys and values before their bias is added."""
    size = getattr(
        model.config, "head_dim", model.config.hidden_size // model.config.num_attention_heads
    )

    def round_output(linear, inputs, output):
        heads = (output - linear.bias).unflatten(-1, (-1, size))
        steps = heads.abs().amax(-1, keepdim=True) / 127
        return ((heads / steps).round() * steps).flatten(-2) + linear.bias

    with torch.no_grad():
        exact = model(torch.tensor([TOKENS])).logits[0].numpy()
        for name, module in model.named_modules():
            if name.endswith(("k_proj", "v_proj")):
                module.register_forward_hook(round_output)
        return tiny.compute_mean_kl(exact, model(torch.tensor([TOKENS])).logits[0].numpy())


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("qwen2", {}),
        ("qwen2", {"rope_parameters": tiny.MODELS["qwen3"][1]["rope_parameters"]}),
        ("gpt-oss", {"num_experts_per_tok": 6}),  # all, so that no near tie changes the route
        ("opt", {}),
    ],
)
def test_large_biases_do_not_degrade_an_8_bit_cache(tmp_path, name, settings):
    model = tiny.make_model(name, **settings)
    for key, bias in model.named_parameters():
        if key.endswith("k_proj.bias"):
            bias.data[1::3] *= 100
    store = convert_model(model, tmp_path)
    actual_kl = measure_kl(model, store, kv_bits=8)
    assert actual_kl < 2 * measure_rounding_kl(model)

    expected = flashstream.load(store, kv_bits=8, threads=1).logits(TOKENS)
    decoder = (streamed := tiny.load_streamed(store, threads=3, kv_bits=8)).decoder
    kv = KvCache(decoder.pools)
    for start in range(0, len(TOKENS), 5):
        logits = decoder.forward([Span(kv, start, TOKENS[start : start + 5])], 5)
        np.testing.assert_array_equal(logits, expected[start : start + 5])
    streamed.close()


def test_8_bit_cache_preserves_values_beside_a_huge_bias(tmp_path):
    model = tiny.make_model("llama-biased")
    baseline_kl = measure_kl(model, convert_model(model, tmp_path / "baseline"), kv_bits=8)
    for layer in model.model.layers:
        attention = layer.self_attn
        attention.v_proj.bias.data[::12] += 200
        attention.o_proj.bias.data -= 200 * attention.o_proj.weight.data[:, ::12].sum(1)
    assert (
        measure_kl(model, convert_model(model, tmp_path / "biased"), kv_bits=8) < 1.5 * baseline_kl
    )
