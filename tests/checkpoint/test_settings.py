"""Each setting of config.json is applied as transformers applies it, or rejected by name."""

import json
import shutil

import pytest
import tiny

import flashstream
from flashstream import CheckpointError
from flashstream.checkpoint.convert import Conversion, convert
from flashstream.checkpoint.resolve import make_local_source

TOKENS = tiny.make_tokens(50)
FULL, SLIDING = "full_attention", "sliding_attention"
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


@pytest.fixture
def edit_config(checkpoint, tmp_path):
    def make_checkpoint(name, changes):
        config = shutil.copytree(checkpoint(name), tmp_path / "model") / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | changes))
        return config.parent

    return make_checkpoint


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("gpt2", {"num_attention_heads": 2}),
        ("gpt-oss", {"rope_parameters": None, "num_experts_per_tok": 6}),
        ("granitemoe", {"attention_multiplier": None, "num_experts_per_tok": 10}),
        ("llama", {"rope_scaling": {**YARN, "truncate": None}}),
        ("qwen3", {"attention_factor": 2.0, "beta_slow": 4, "truncate": False}),
        ("mistral", {"attention_bias": True, "mlp_bias": True}),
        ("mistral", {"layer_types": [FULL, SLIDING, FULL], "head_dim": 12}),
    ],
)
def test_setting_matches_transformers(edit_config, tmp_path, name, changes):
    convert(str(directory := edit_config(name, changes)), tmp_path / "store", "none")
    logits = flashstream.load(tmp_path / "store").logits(TOKENS)
    assert tiny.compute_mean_kl(tiny.compute_reference_logits(directory, TOKENS), logits) < 2e-5


@pytest.mark.parametrize(
    ("name", "setting", "value"),
    [
        *[(name, "is_causal", False) for name in ("llama", "gpt2", "opt", "qwen3-next")],
        *[(name, "partial_rotary_factor", 0.5) for name in ("llama", "qwen2", "gemma3", "gpt-oss")],
        *[(name, "sliding_window", 8) for name in ("arcee", "granite", "granitemoe", "olmoe")],
        *[(name, "layer_types", [FULL, SLIDING, FULL]) for name in ("mixtral", "qwen3", "llama")],
        ("llama", "is_causal", None),
        ("llama", "per_layer_config", {"1": {"rms_norm_eps": 0.5}}),
        ("llama", "transformers_weights", "other.safetensors"),
        ("llama", "configuration_files", ["config.4.0.0.json"]),
        ("mistral", "sliding_window", 0),
        ("gemma3", "rope_scaling", {"type": "linear", "factor": 2.0}),
    ],
)
def test_unsupported_setting_is_rejected_by_name(edit_config, name, setting, value):
    with pytest.raises(CheckpointError, match=f"{setting} (=|must be) "):
        Conversion(make_local_source(str(edit_config(name, {setting: value}))), "q8")
