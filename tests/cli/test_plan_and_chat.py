"""plan, inspect, and chat's commands."""

import io
import json
import shutil
import sys
from dataclasses import replace
from html.parser import HTMLParser
from unittest import mock

import pytest
import tiny

import flashstream
from flashstream.checkpoint.convert import convert
from flashstream.checkpoint.dry_run import predict_store_part
from flashstream.checkpoint.resolve import make_local_source
from flashstream.checkpoint.source import CheckpointSource
from flashstream.cli import inspection
from flashstream.cli.chat import TerminalChat
from flashstream.cli.conversation import read_messages
from flashstream.cli.options import GenerationFlags
from flashstream.library.conversion import make_weightless_model
from flashstream.measure import bandwidth
from flashstream.measure.forecast import make_forecast
from flashstream.measure.performance_model import WASTED_PREFETCH_FRACTION, HardwareRates
from flashstream.planning.miss_rates import MeasuredMissRate
from flashstream.planning.options import PlanOptions
from flashstream.planning.stored_model import StoredModel
from flashstream.store.manifest import read_manifest
from flashstream.streaming.usage import load_usage_counts
from flashstream.systems.hardware import DiskProfile
from flashstream.utils.sizes import MIB


def write_config(directory, settings):
    (directory / "config.json").write_text(json.dumps(settings))
    return str(directory)


@pytest.mark.parametrize(
    ("name", "quant"), [("opt", "none"), ("gpt-oss", "q8"), ("qwen3-next", "q4")]
)
def test_the_config_alone_gives_the_stores_tables(checkpoint, store, tmp_path, name, quant):
    shutil.copy(checkpoint(name) / "config.json", tmp_path)
    expected, actual = (
        {name: entry.table for name, entry in part.entries.items() if name != "tokenizer"}
        for part in (
            read_manifest(store(name, quant))["weights"],
            predict_store_part(make_local_source(str(tmp_path)), quant),
        )
    )
    assert actual == expected


def test_a_forecast_follows_the_budget_and_the_disk(tmp_path):
    stored = make_weightless_model(
        make_local_source(str(write_config(tmp_path, {"model_type": "mistral"}))), "q8"
    )

    def forecast_at(mib, disk=1e9):
        return make_forecast(
            stored, PlanOptions(mib * MIB, 4), HardwareRates(DiskProfile(disk, 1e-5), 40e9)
        )

    half = forecast_at(4000)
    assert half["disk_bytes"] == pytest.approx(7.24e9 * 8.5 / 8, rel=0.05)
    assert half["decode_tok_s"] == pytest.approx(1e9 / half["streamed_bytes"], rel=0.05)
    assert (
        half["decode_tok_s"]
        < forecast_at(4000, 3e9)["decode_tok_s"]
        < forecast_at(9000)["decode_tok_s"]
    )
    assert forecast_at(9000)["streamed_bytes"] == 0
    smallest = half["smallest_budget_bytes"] // MIB
    assert (forecast_at(smallest)["runs"], forecast_at(smallest - 1)["runs"]) == (True, False)


def test_a_forecast_tells_a_mixtures_dense_layers_from_its_routed_ones(tmp_path):
    def forecast(mib, **overrides):
        shape = {"num_hidden_layers": 24, "hidden_size": 2048, "intermediate_size": 6144}
        experts = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
        directory = write_config(
            tmp_path, {"model_type": "qwen3_moe", **shape, **experts, **overrides}
        )
        measured = HardwareRates(DiskProfile(1e9, 1e-5), 40e9)
        return make_forecast(
            make_weightless_model(make_local_source(str(directory)), "q8"),
            PlanOptions(mib * MIB, 4),
            measured,
        )

    dense, expert = (3 * 2048 * neurons * 8.5 / 8 for neurons in (6144, 768))
    routed, mixed = forecast(1500), forecast(1500, decoder_sparse_step=3)  # 8 routed, and 16 dense
    assert mixed["pinned_bytes"] - routed["pinned_bytes"] == pytest.approx(16 * dense, rel=0.05)
    experts_bytes = mixed["cached_bytes"] + mixed["streamed_bytes"]
    assert experts_bytes == pytest.approx(8 * 128 * expert, rel=0.01)
    # So few are cached that most uses miss.
    assert 0.7 < mixed["read_bytes_per_token"] / (8 * 8 * expert) < 1


def test_a_forecast_of_reuse_follows_the_models_shape_and_then_its_own_runs(tmp_path):
    def forecast(experts, measured_rate=None):
        shape = {"num_hidden_layers": 24, "hidden_size": 2048, "num_experts_per_tok": 8}
        sizes = {"num_experts": experts, "moe_intermediate_size": 768 * 128 // experts}
        directory = write_config(tmp_path, {"model_type": "qwen3_moe", **shape, **sizes})
        stored = replace(
            make_weightless_model(make_local_source(str(directory)), "q8"),
            measured_miss_rate=measured_rate,
        )
        actual = make_forecast(
            stored, PlanOptions(4400 * MIB, 4), HardwareRates(DiskProfile(1e9, 1e-5), 40e9)
        )
        total = actual["cached_bytes"] + actual["streamed_bytes"]
        miss_rate = (
            actual["read_bytes_per_token"] / (total * 8 / experts) / (1 + WASTED_PREFETCH_FRACTION)
        )
        return actual["cached_bytes"] / total, miss_rate, actual["prompt_s"], total

    fraction, miss_rate, prompt_s, total = forecast(128)
    assert fraction == pytest.approx(0.25, abs=0.03)
    assert 0.14 < miss_rate < 0.25  # as Qwen3-30B's trace and Kimi-Linear's
    assert forecast(32)[1] == pytest.approx(0.52, abs=0.05)  # as Granite's
    assert forecast(128, MeasuredMissRate(fraction, 0.4))[1] == pytest.approx(0.4, rel=0.01)
    assert miss_rate < forecast(128, MeasuredMissRate(0.5, 0.15))[1] < 0.5
    assert total / 1e9 < prompt_s < 1.3 * total / 1e9  # the experts are read once


def test_a_run_that_streams_experts_leaves_its_miss_rate_for_plan(store, monkeypatch, tmp_path):
    monkeypatch.setattr("flashstream.systems.machine.get_usage_directory", lambda: tmp_path)
    with tiny.load_streamed(store("granitemoe"), 0.4, draft=False) as model:
        answer = model.generate([5], max_tokens=90, ignore_eos=True, temperature=2, seed=0)
        answer.read()
        cached = (model.decoder.weights.cache.experts.slot_of >= 0).mean()
    measured_rate = load_usage_counts(StoredModel.open(store("granitemoe"))).measured_miss_rate
    assert 0 < measured_rate.cached_fraction == cached < 1
    assert 0 < measured_rate.miss_rate < 1


def test_plan_states_its_assumption_about_experts(run, tmp_path):
    result = run(
        "plan", write_config(tmp_path, {"model_type": "olmoe"}), "--memory", "4G", "--json"
    )
    forecast = json.loads(result.stdout)
    assert forecast["decode_tok_s"] > 0
    assert "experts are reused" in " ".join(forecast["assumptions"])


class ParsedPage(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def quick_rates(monkeypatch):
    monkeypatch.setattr(bandwidth, "measure_disk_profile", lambda *_, **__: tiny.SLOW_DISK)
    monkeypatch.setattr(bandwidth, "RAM_SECONDS", 0.01)


def test_inspect_writes_a_self_contained_page(
    calibrated, checkpoint, tmp_path, capsys, quick_rates
):
    inspection.inspect(calibrated(), tmp_path / "neurons.html")
    assert "layers/*/ffn" in capsys.readouterr().out
    assert all(
        title in ParsedPage(tmp_path / "neurons.html").text
        for title in ("Neuron heat", "Predictor recall")
    )

    convert(CheckpointSource(checkpoint("olmoe"), "<img src=x> & co"), tmp_path / "store")
    with flashstream.load(tmp_path / "store") as model:
        model.logits([1, 2, 3])
    inspection.inspect(tmp_path / "store", tmp_path / "experts.html", memory="300M")
    page = ParsedPage(tmp_path / "experts.html")
    assert all(
        text in page.text for text in ("<img src=x> & co", "Expert heat", "plan for 300 MiB")
    )
    assert not page.tags & {"img", "script", "link"}
    assert not page.attributes & {"src", "href"}


def test_inspect_shows_a_mixtures_dense_layers_and_keeps_its_layers_numbers(
    tmp_path, capsys, quick_rates
):
    mixed = tiny.make_model("qwen3-moe", mlp_only_layers=[1], intermediate_size=96)
    convert(str(tiny.save_checkpoint(mixed, tmp_path / "mixed")), tmp_path / "store")
    with flashstream.load(tmp_path / "store") as model:
        model.logits([1, 2, 3])
    inspection.inspect(tmp_path / "store", tmp_path / "page.html", memory="300M")
    text = ParsedPage(tmp_path / "page.html").text
    for output in (capsys.readouterr().out, text):
        assert "of 9 experts of 36 silu neurons and 1 with 96 silu neurons" in output
    assert [f"layer {layer}:" in text for layer in range(3)] == [True, False, True]


def test_a_saved_chat_resumes(run, store, tmp_path):
    def chat(*lines):
        return run("chat", store(), "--max-tokens", 6, input="\n".join(lines))

    session = chat(
        "the fox", "/save my chät.json", "the dog", "/stats", "/reset", "the fox", "/help", "//help"
    )
    first, second, third, _ = session.stdout.split("\n")[:-1]
    assert first == third
    assert all(
        text in session.stderr for text in ("Saved 2 messages", "of them reused", "/load FILE")
    )
    assert chat("/load my chät.json", "the dog").stdout == f"{second}\n"
    (tmp_path / "notes.txt").write_text("mine")
    assert "holds something else" in chat("/save notes.txt").stderr
    assert (tmp_path / "notes.txt").read_text() == "mine"


def run_piped_chat(model, piped, monkeypatch):
    """Returns the user's messages that reached the model."""
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(piped), newline="\n"))
    with mock.patch.object(model, "chat", wraps=model.chat) as chat_spy:
        TerminalChat(model, GenerationFlags(max_tokens=1)).run()
    return [call.args[0][-1]["content"] for call in chat_spy.call_args_list]


@pytest.fixture(scope="module")
def model(store):
    with flashstream.load(store()) as model:
        yield model


@pytest.mark.parametrize("ending", [b"\n", b"\r\n", b"\r"])
def test_piped_lines_and_unknown_commands(model, monkeypatch, capsys, ending):
    lines = b"a|/rest|/stats now|/etc/hosts is?|/tmp is?|//rest|// note|///x".split(b"|")
    sent = run_piped_chat(model, ending.join(lines), monkeypatch)
    assert sent == ["a", "/etc/hosts is?", "/tmp is?", "/rest", "// note", "//x"]
    assert "/rest is not a command" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("piped", "expected"),
    [
        *[("fox\n".encode(name), "UTF-16") for name in ("utf-16", "utf-16-le", "utf-16-be")],
        ("\u72d0".encode("utf-16"), "UTF-16"),
        ("a\ncafé".encode("latin-1"), "not UTF-8 at line 2, character 4"),
        (b"a" * 200_000, "line 1 has more than"),
    ],
    ids=range(6),
)
def test_piped_input_that_cannot_be_read_says_why(model, monkeypatch, piped, expected):
    with pytest.raises(flashstream.FlashStreamError, match=expected):
        run_piped_chat(model, piped, monkeypatch)


def test_a_corrupt_saved_chat_is_refused_with_its_line(tmp_path):
    (tmp_path / "chat.json").write_text('[\n{"role": "user", "content": "a"},\n]')
    with pytest.raises(flashstream.FlashStreamError, match=r"line 2, column 33.*trailing comma"):
        read_messages(tmp_path / "chat.json")


def test_a_full_context_drops_the_oldest_turns_and_says_so(run, store, tmp_path):
    lines = "the quick brown fox\n" * 12 + "/save all.json"
    result = run(
        "chat", store(), "--context", 96, "--max-tokens", 4, "--system", "fox", input=lines
    )
    assert result.returncode == 0
    assert 1 <= result.stderr.count("no longer sees") <= 6
    assert len(json.loads((tmp_path / "all.json").read_text("utf-8"))) == 25
