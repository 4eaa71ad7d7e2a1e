"""Source file selection, and conversion with memory budgets, drafts and older stores."""

import itertools
import json
import re
import shutil
import sys
import time
from contextlib import suppress

import gguf
import numpy as np
import psutil
import pytest
import tiny
import torch

import flashstream
from flashstream import CheckpointError
from flashstream.assembly import CPU_ONLY
from flashstream.checkpoint.convert import convert
from flashstream.checkpoint.footprint import PARENT_PROCESS_BYTES
from flashstream.checkpoint.resolve import locate_checkpoint, make_local_source
from flashstream.cli import conversion
from flashstream.generation.estimators import PassTimeEstimator
from flashstream.planning.options import PlanOptions
from flashstream.planning.planner import make_plan
from flashstream.planning.stored_model import StoredModel
from flashstream.store.manifest import DRAFT, WEIGHTS, read_manifest, write_manifest
from flashstream.store.writer import StoreWriter
from flashstream.utils.sizes import MIB


def write_gguf(path, padding=0, down="Q8_0", file_type="Q8_0", extra_tokens=()):
    """Write a one-layer model, whose other weights do not depend on `padding`."""
    model = json.loads(tiny.make_tokenizer().backend_tokenizer.to_str())["model"]
    tokens = [*sorted(model["vocab"], key=model["vocab"].get), *extra_tokens]
    token_count = len(tokens)
    tokens += [f"[PAD{n}]" for n in range(token_count, token_count + padding)]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{file_type}"])
    writer.add_block_count(1)
    writer.add_context_length(512)
    writer.add_embedding_length(32)
    writer.add_feed_forward_length(256)
    writer.add_head_count(2)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list(tokens)
    writer.add_token_merges([" ".join(pair) for pair in model["merges"]])
    rng = np.random.default_rng(0)
    shapes = {f"blk.0.attn_{name}": (32, 32) for name in ("q", "k", "v", "output")}
    shapes |= {"blk.0.ffn_gate": (256, 32), "blk.0.ffn_up": (256, 32), "blk.0.ffn_down": (32, 256)}
    for name, shape in {
        **shapes,
        "token_embd": (token_count, 32),
        "output": (token_count, 32),
    }.items():
        values = rng.normal(0, 0.2, shape).astype(np.float32)
        values = values if name in shapes else np.pad(values, ((0, padding), (0, 0)))
        kind = gguf.GGMLQuantizationType[down if "down" in name else "Q8_0"]
        writer.add_tensor(f"{name}.weight", gguf.quantize(values, kind), raw_dtype=kind)
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        writer.add_tensor(f"{name}.weight", np.ones(32, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(path)


def test_gguf_without_suffix_is_detected(tmp_path):
    convert(write_gguf(tmp_path / "sha256-0123"), tmp_path / "store")
    assert flashstream.load(tmp_path / "store").generate("the", max_tokens=3).read()
    (tmp_path / "sha256-4567").write_text("{}")
    with pytest.raises(CheckpointError, match="not a GGUF"):
        locate_checkpoint(str(tmp_path / "sha256-4567"))


def test_side_file_in_directory_is_ignored(tmp_path):
    for name in ("m-MTP-Q8_0.gguf", "mtp-m-Q8_0.gguf"):
        (tmp_path / name).touch()
    assert locate_checkpoint(str(tmp_path)).name == "m-MTP-Q8_0.gguf"


@pytest.mark.parametrize(("target_padding", "draft_padding"), [(128, 0), (0, 128)])
def test_draft_may_differ_in_vocabulary_padding(
    tmp_path, monkeypatch, target_padding, draft_padding
):
    target, draft = (
        write_gguf(tmp_path / "a.gguf", target_padding),
        write_gguf(tmp_path / "b.gguf", draft_padding),
    )
    convert(target, tmp_path / "store", draft=draft)
    monkeypatch.setattr(PassTimeEstimator, "estimate_seconds", lambda self, tokens: 1)
    plain, drafted = (
        flashstream.load(tmp_path / "store", draft=drafting).generate("the fox", max_tokens=40)
        for drafting in (False, True)
    )
    assert (drafted.read(), drafted.token_ids) == (plain.read(), plain.token_ids)
    assert drafted.stats.decode_passes < plain.stats.decode_passes / 2


def test_draft_with_other_tokens_is_rejected(tmp_path):
    target, draft = (write_gguf(tmp_path / f"{x}.gguf", extra_tokens=[f"<{x}>"]) for x in "ab")
    with pytest.raises(CheckpointError, match="another vocabulary"):
        convert(target, tmp_path / "store", draft=draft)


@pytest.mark.parametrize(
    ("down", "label", "expected_output"),
    [("Q8_0", "Q8_0", "Q8_0 as it came,"), ("TQ1_0", "TQ1_0 with 17% as q8", "with 17% as q8,")],
)
def test_quant_label_reports_reencoded_fraction(tmp_path, capsys, down, label, expected_output):
    conversion.convert(write_gguf(tmp_path / "m.gguf", 0, down, down), tmp_path / "store")
    assert expected_output in capsys.readouterr().out
    assert read_manifest(tmp_path / "store")[WEIGHTS].info["quant"] == label


def downgrade_manifest(store):
    parts = read_manifest(store)
    del parts[WEIGHTS].info["revision"], parts[WEIGHTS].info["text"]["chat_templates"]
    write_manifest(store, parts)


def test_older_store_updates_tokenizer_and_keeps_draft(checkpoint_copy, tmp_path):
    """Earlier releases stored tokenizer.json unmodified."""
    (checkpoint_copy / "added_tokens.json").write_text('{"<tool>": 307}')
    source, store = str(checkpoint_copy), tmp_path / "store"
    with pytest.MonkeyPatch.context() as patch:
        unmodified = (checkpoint_copy / "tokenizer.json").read_bytes(), {}
        patch.setattr(
            "flashstream.checkpoint.tokenizer.text_config.build_tokenizer",
            lambda directory: unmodified,
        )
        convert(source, store, draft=source)
    downgrade_manifest(store)
    before = read_manifest(store)
    convert(source, store)
    after = read_manifest(store)
    assert (after[DRAFT], after[WEIGHTS].directory) == (before[DRAFT], before[WEIGHTS].directory)
    assert after[WEIGHTS].info["text"]["special_tokens"]["bos_token"] == "<s>"
    assert flashstream.load(store).text.encode("<tool>", 9) == [0, 307]


def test_older_store_keeps_calibration(calibrated, tmp_path):
    store = shutil.copytree(calibrated(), tmp_path / "store")
    downgrade_manifest(store)
    convert(str(calibrated().with_name("model")), store)
    assert read_manifest(store) == read_manifest(calibrated())


def test_older_store_with_other_values_is_rewritten(checkpoint, store, store_copy):
    with StoreWriter(store_copy) as writer:
        table = writer.parts[WEIGHTS].entries["head"].table
        writer.replace_weights(
            [(table, [np.zeros((table.chunk_count, table.chunk_bytes), np.uint8)])]
        )
    downgrade_manifest(store_copy)
    convert(str(checkpoint()), store_copy)
    actual, expected = (flashstream.load(root).logits([5, 9]) for root in (store_copy, store()))
    np.testing.assert_array_equal(actual, expected)


def test_named_template_changes_library_key(checkpoint_copy):
    before = make_local_source(str(checkpoint_copy)).compute_library_keys("q8")
    (checkpoint_copy / "additional_chat_templates").mkdir()
    (checkpoint_copy / "additional_chat_templates/tool_use.jinja").write_text("tools")
    assert make_local_source(str(checkpoint_copy)).compute_library_keys("q8") != before


def measure_private_peak(*arguments):
    """Return the peak anonymous memory of a command and its children together."""
    command, peak = psutil.Popen([sys.executable, "-m", "flashstream", *map(str, arguments)]), 0
    while command.poll() is None:
        with suppress(psutil.Error):
            sizes = [
                process.memory_info() for process in (command, *command.children(recursive=True))
            ]
            peak = max(peak, sum(size.rss - size.shared for size in sizes))
        time.sleep(0.01)
    assert command.returncode == 0
    return peak


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux reports shared pages")
def test_large_vocabulary_converts_within_the_reported_minimum(run, tmp_path):
    """As many tokens as Gemma has, and nearly as many merges."""
    words = (itertools.product("abcdefghijklmnopqrstuvwxyz", repeat=n) for n in range(1, 5))
    tokens = list(itertools.islice(map("".join, itertools.chain(*words)), 262_000))
    merges = [
        [token[:split], token[split:]] for token in tokens for split in (1, 2) if token[split:]
    ]
    model = tiny.make_model("llama", vocab_size=262_144, hidden_size=12, num_hidden_layers=1)
    directory = tiny.save_checkpoint(model.to(torch.bfloat16), tmp_path / "model")
    document = json.loads((directory / "tokenizer.json").read_text("utf-8"))
    vocabulary = {token: number for number, token in enumerate(["<s>", "</s>", *tokens])}
    document["model"] |= {"vocab": vocabulary, "merges": merges}
    (directory / "tokenizer.json").write_text(json.dumps(document, indent=2))

    stderr = run("convert", directory, "store", "--memory", "220M").stderr
    reported = int(re.search(r"too small to convert.*works is (\d+)M", stderr)[1]) * MIB
    assert not (tmp_path / "store").exists()
    with pytest.raises(flashstream.BudgetError) as error_info:
        convert(str(directory), tmp_path / "store", memory=0)
    peak = measure_private_peak(
        "convert", directory, tmp_path / "store", "--memory", error_info.value.minimum
    )
    assert peak + PARENT_PROCESS_BYTES < error_info.value.minimum <= reported
    # Planning raises if given too small a budget.
    make_plan(StoredModel.open(tmp_path / "store"), PlanOptions(reported, threads=2), CPU_ONLY)
