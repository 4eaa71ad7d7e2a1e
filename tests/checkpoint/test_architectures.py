"""Layers that differ from each other, and how a store's manifest holds them."""

import json
import shutil
from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch

import flashstream
from flashstream import CheckpointError
from flashstream.architecture.serialization import (
    OVERRIDES_KEY,
    deserialize_architecture,
    serialize_architecture,
)
from flashstream.checkpoint.convert import convert
from flashstream.checkpoint.dry_run import predict_store_part
from flashstream.checkpoint.families import FAMILIES, create_family
from flashstream.checkpoint.families.llama import Llama
from flashstream.checkpoint.resolve import make_local_source
from flashstream.store.manifest import WEIGHTS, read_manifest, write_manifest

TOKENS = tiny.make_tokens(40)
WITH_DENSE_LAYERS = ["qwen3-moe-dense-layers", "qwen3-next-dense-layers"]
# The first reader of format 2 refuses any other field.
FIRST_FIELDS = """
    family layers vocabulary hidden neurons heads kv_heads head_size max_context attention_scale
    norm_epsilon tied activation gated norm norm_first final_norm rope position_offset
    embedding_size experts experts_per_token embedding_scale residual_scale logit_scale layer_kinds
    window sliding_rope rotated attention_gate recurrence softmax_among_all shared_neurons
"""


def read_architecture(name, **changes):
    return create_family(tiny.make_config(name).to_dict() | changes).architecture


@pytest.mark.parametrize("name", tiny.MODELS)
def test_architecture_round_trips_through_json(name):
    architecture = read_architecture(name)
    fields = json.loads(json.dumps(serialize_architecture(architecture)))
    assert deserialize_architecture(fields) == architecture
    if name not in tiny.NEWER_MODELS:
        overrides = [OVERRIDES_KEY] * (name in WITH_DENSE_LAYERS)
        assert fields.keys() == {*FIRST_FIELDS.split(), *overrides}


@pytest.mark.parametrize("name", ["qwen3-moe", "qwen3-next"])
@pytest.mark.parametrize(
    "changes",
    [
        {"decoder_sparse_step": 3},
        {"decoder_sparse_step": 2, "mlp_only_layers": [0, 1]},
        {"mlp_only_layers": [2, 2, -1, 9]},
        {"mlp_only_layers": None},
    ],
)
def test_dense_layers_match_transformers(name, changes):
    layers = tiny.make_model(name, **changes).model.layers
    expected = {
        n: layer.mlp.up_proj.out_features for n, layer in enumerate(layers) if is_dense(layer)
    }
    ffns = read_architecture(name, **changes).dense_ffns
    assert {index: ffn.neuron_count for index, ffn in ffns.items()} == expected


def is_dense(layer):
    return not hasattr(layer.mlp, "experts")


@pytest.mark.parametrize(
    ("name", "setting", "value"),
    [
        ("qwen3-moe", "decoder_sparse_step", 0),
        ("qwen3-moe", "mlp_only_layers", 1),
        ("qwen3-next", "mlp_only_layers", ["1"]),
        # transformers gives these experts in every layer, whatever the config says.
        ("qwen3.5-moe", "mlp_only_layers", [1]),
        ("mixtral", "decoder_sparse_step", 2),
    ],
)
def test_unsupported_dense_layer_setting_is_rejected(name, setting, value):
    with pytest.raises(CheckpointError, match=f"{setting} (=|must be) "):
        read_architecture(name, **{setting: value})


@pytest.mark.parametrize("name", WITH_DENSE_LAYERS)
@pytest.mark.parametrize(("quant", "limit"), [("q8", 0.02), ("q4", 0.3)])
def test_quantized_mixture_with_dense_layers_matches_transformers(
    checkpoint, store, name, quant, limit
):
    logits = flashstream.load(store(name, quant)).logits(TOKENS)
    assert (
        tiny.compute_mean_kl(tiny.compute_reference_logits(checkpoint(name), TOKENS), logits)
        < limit
    )
    np.testing.assert_array_equal(tiny.load_streamed(store(name, quant)).logits(TOKENS), logits)

    planned, written = (
        predict_store_part(make_local_source(str(checkpoint(name))), quant),
        read_manifest(store(name, quant)),
    )
    for table in planned.entries.keys() - {"tokenizer"}:
        assert planned.entries[table].table == written[WEIGHTS].entries[table].table


class UnevenLlama(Llama):
    """Its middle layer has other heads and a narrower FFN."""

    def _read_mixers(self, s, attention):
        rope = replace(attention.rope, rotary_dim=20)
        other = replace(
            attention, head_count=3, kv_head_count=1, head_dim=20, scale=20**-0.5, rope=rope
        )
        return [attention, other, attention]

    def _read_ffns(self, s):
        ffn = self._read_dense_ffn(s)
        return [ffn, replace(ffn, neuron_count=100, activation="relu"), ffn]


def test_adapter_can_give_each_layer_a_different_shape(tmp_path, monkeypatch):
    heads = {"num_attention_heads": 3, "num_key_value_heads": 1, "head_dim": 20}
    donor = tiny.make_model("llama", 1, **heads, intermediate_size=100, hidden_act="relu").model
    model = tiny.make_model("llama")
    model.model.layers[1] = deepcopy(donor.layers[1])
    model.model.layers[1].register_forward_pre_hook(
        lambda _, inputs, kwargs: (
            inputs,
            kwargs | {"position_embeddings": donor.rotary_emb(inputs[0], kwargs["position_ids"])},
        ),
        with_kwargs=True,
    )
    with torch.no_grad():
        expected = model(torch.tensor([TOKENS])).logits[0].numpy()

    monkeypatch.setitem(FAMILIES, "llama", UnevenLlama)
    convert(str(tiny.save_checkpoint(model, tmp_path / "model")), tmp_path / "store", "none")
    logits = flashstream.load(tmp_path / "store").logits(TOKENS)
    assert tiny.compute_mean_kl(expected, logits) < 2e-5
    np.testing.assert_array_equal(tiny.load_streamed(tmp_path / "store").logits(TOKENS), logits)


@pytest.mark.parametrize(
    ("name", "legacy_fields"),
    [("llama", {"layer_kinds": [], "rotated": 0}), ("mistral", {"sliding_rope": {}})],
)
@pytest.mark.parametrize("revision", [{}, {"revision": None}])
def test_equivalent_serialization_keeps_weights(
    checkpoint, store, tmp_path, name, legacy_fields, revision
):
    store_copy = shutil.copytree(store(name), tmp_path / "store")
    parts = read_manifest(store_copy)
    parts[WEIGHTS].info |= {"model": parts[WEIGHTS].info["model"] | legacy_fields, **revision}
    write_manifest(store_copy, parts)
    assert read_manifest(store_copy) != read_manifest(store(name))
    convert(str(checkpoint(name)), store_copy)  # rewritten weights would get a new directory
    assert read_manifest(store_copy) == read_manifest(store(name))


def test_changed_architecture_rewrites_weights(checkpoint, store_copy):
    parts = read_manifest(store_copy)
    parts[WEIGHTS].info["model"]["norm_epsilon"] *= 2
    write_manifest(store_copy, parts)
    assert convert(str(checkpoint()), store_copy).directory != parts[WEIGHTS].directory
