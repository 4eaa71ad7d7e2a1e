import json
import shutil

import pytest
import tiny
import torch
import transformers

import flashstream
from flashstream.checkpoint.convert import convert
from flashstream.relufy.convert import RelufyOptions, relufy

OPTIONS = RelufyOptions(sparsity=0.7, steps=120, tokens=1024)
TOKENS = tiny.make_tokens(200)


@pytest.mark.parametrize(("name", "sparsity"), [("granite", 0.5), ("qwen2", 0.62)])
def test_the_result_is_sparse_loadable_and_better_than_untrained_relu(
    checkpoint, tmp_path, name, sparsity
):
    metrics = relufy(str(checkpoint(name)), tmp_path / "out", RelufyOptions(sparsity, 200, 4096))
    assert metrics.keys() == {"prose", "code", "languages", "tool calls"}
    model, zeros = (
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", dtype=torch.float32),
        [],
    )
    for layer in model.model.layers:
        layer.mlp.down_proj.register_forward_pre_hook(
            lambda _, x: zeros.append((x[0] == 0).float().mean())
        )
    logits = model(torch.tensor([TOKENS])).logits[0].detach().numpy()
    assert float(sum(zeros)) / len(zeros) == pytest.approx(sparsity, abs=0.04)
    assert metrics["prose"]["sparsity"] == pytest.approx(sparsity, abs=0.04)

    swapped = shutil.copytree(checkpoint(name), tmp_path / "swapped")
    settings = json.loads((swapped / "config.json").read_text())
    (swapped / "config.json").write_text(json.dumps({**settings, "hidden_act": "relu"}))
    original = tiny.compute_reference_logits(checkpoint(name), TOKENS)
    plain = tiny.compute_mean_kl(original, tiny.compute_reference_logits(swapped, TOKENS))
    assert tiny.compute_mean_kl(original, logits) < plain

    convert(str(tmp_path / "out"), tmp_path / "store", "none")
    loaded = flashstream.load(tmp_path / "store")
    assert loaded.decoder.architecture.has_exact_zeros
    assert tiny.compute_mean_kl(logits, loaded.logits(TOKENS)) < 2e-5


def test_it_resumes_to_the_same_checkpoint(checkpoint, tmp_path):
    def interrupt(label, done, total):
        if (label, done) == ("Distilling", 2):
            raise KeyboardInterrupt

    source, steps = str(checkpoint()), []
    expected = relufy(source, tmp_path / "whole", OPTIONS)
    with pytest.raises(KeyboardInterrupt):
        relufy(source, tmp_path / "out", OPTIONS, interrupt)
    assert not (tmp_path / "out/config.json").exists()
    with pytest.raises(flashstream.FlashStreamError, match="other files or options"):
        relufy(source, tmp_path / "out", RelufyOptions(0.5, 120, 1024))
    assert relufy(source, tmp_path / "out", OPTIONS, lambda *step: steps.append(step)) == expected
    assert steps == [("Distilling", 2, 3)]
    uninterrupted, resumed = (
        {p.name: p.read_bytes() for p in (tmp_path / n).iterdir()} for n in ("whole", "out")
    )
    assert uninterrupted == resumed


@pytest.mark.parametrize(
    ("name", "sparsity", "expected"),
    [
        ("mixtral", 0.7, "mixtral"),
        ("llama-relu", 0.7, "converts SiLU"),
        ("llama", 80, "between"),
        ("llama", 0.7, "not empty"),
    ],
)
def test_a_refusal_modifies_nothing(checkpoint, tmp_path, name, sparsity, expected):
    (tmp_path / "mine.txt").write_text("mine")
    with pytest.raises(flashstream.FlashStreamError, match=expected):
        relufy(str(checkpoint(name)), tmp_path, RelufyOptions(sparsity, 10, 256))
    assert [path.name for path in tmp_path.iterdir()] == ["mine.txt"]
