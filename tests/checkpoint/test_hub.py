"""File selection for Hugging Face names, and the error messages for Hub failures."""

import json
import socket
import sys
import threading
import time

import pytest
from huggingface_hub import close_session, constants

from flashstream import CheckpointError
from flashstream.checkpoint.convert import convert
from flashstream.checkpoint.hub.repository import Repository
from flashstream.checkpoint.resolve import locate_checkpoint
from flashstream.utils.hub_names import HubName, parse_hub_name

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("gpt2", ("gpt2",)),
        ("a/b.c-1", ("a/b.c-1",)),
        ("a/b:Q8_0", ("a/b", "Q8_0")),
        ("a/b@v1.0", ("a/b", None, "v1.0")),
        ("a/b@main", ("a/b",)),
        ("a/b:Q8_0@refs/pr/3", ("a/b", "Q8_0", "refs/pr/3")),
        ("a/b@v1:Q8_0", ("a/b", "Q8_0", "v1")),
        ("hf.co/a/b:Q8_0", ("a/b", "Q8_0")),
        (" https://huggingface.co/a/b/?library=transformers#use ", ("a/b",)),
        ("https://huggingface.co/gpt2", ("gpt2",)),
        ("https://huggingface.co/a/b/tree/main", ("a/b",)),
        ("https://huggingface.co/a/b/tree/refs%2Fpr%2F3", ("a/b", None, "refs/pr/3")),
        ("https://huggingface.co/a/b/discussions/4", ("a/b",)),
        ("https://www.huggingface.co/a/b/blob/v1/config.json", ("a/b", None, "v1")),
        ("https://hf.co/a/b/resolve/main/Q8/m.gguf?download=true", ("a/b", "Q8/m.gguf")),
        ("https://huggingface.co/a/b?show_file_info=m-Q8_0.gguf", ("a/b", "m-Q8_0.gguf")),
        *((path, None) for path in ("./a", "a/", "a/b/c", "m.gguf", "C:models", r"C:\a", "~/a")),
        ("https://huggingface.co/datasets/a/b", None),
        ("https://example.org/a/b", None),
    ],
)
def test_names_and_urls_are_parsed(text, expected):
    assert (name := parse_hub_name(text)) == (expected and HubName(*expected))
    assert not name or parse_hub_name(str(name)) == name


@pytest.fixture
def select_weights(hub, tmp_path):
    def select(name, files):
        hub.publish(parse_hub_name(name).repo, files)
        return set(Repository(parse_hub_name(name), tmp_path / "files").weight_names)

    return select


@pytest.mark.parametrize(
    ("name", "mtp_files"), [("qwen3.5", {"mtp.safetensors"}), ("llama", set())]
)
def test_only_text_model_and_mtp_files_are_selected(checkpoint, select_weights, name, mtp_files):
    weight_map = {
        "model.norm.weight": "text.safetensors",
        "vision_tower.w": "vision.safetensors",
        "mtp.fc.weight": "mtp.safetensors",
    }
    files = dict.fromkeys([*weight_map.values(), "pytorch_model.bin"], b"x")
    files["config.json"] = (checkpoint(name) / "config.json").read_bytes()
    files[INDEX] = json.dumps({"weight_map": weight_map}).encode()
    assert select_weights("a/b", files) == {"text.safetensors", *mtp_files}


def test_gguf_tag_selects_one_quant(select_weights):
    parts = {f"m-Q8_0-0000{n}-of-00002.gguf" for n in (1, 2)}
    files = dict.fromkeys((*parts, "m.Q4_K_M.gguf", "m-Q4_K_S.gguf", "mmproj-Q8_0.gguf"), b"x")
    with pytest.raises(CheckpointError, match=r"choose one.*Q4_K_S, Q8_0"):
        select_weights("a/b:Q3", files)
    assert select_weights("a/b:q8_0", files) == select_weights(f"a/b:{max(parts)}", files) == parts
    assert select_weights("a/b", files) == {"m.Q4_K_M.gguf"}


def test_gguf_side_files_are_not_selected(select_weights):
    names = [f"{side}-m-Q4_K_M.gguf" for side in ("mtp", "eagle3", "dflash", "mmproj")]
    names += ["MTP/m-Q4_K_M.gguf", "m-mtp-Q4_K_M.gguf", "m.imatrix.gguf", "m-UD-Q4_K_M.gguf"]
    files = dict.fromkeys([*names, "../../m-Q4_K_M.gguf"], b"x")
    assert select_weights("a/b-GGUF", files) == {"m-UD-Q4_K_M.gguf"}
    files["m-Q4_K_M.gguf"] = b"x"
    assert (
        select_weights("a/b-GGUF", files)
        == select_weights("a/b:q4_k_m", files)
        == {"m-Q4_K_M.gguf"}
    )
    assert select_weights("a/b:UD-Q4_K_M", files) == {"m-UD-Q4_K_M.gguf"}


@pytest.mark.parametrize("suffixes", [(".part1of2", ".part2of2"), ("-split-a", "-split-b")])
def test_byte_split_gguf_is_reported(select_weights, tmp_path, suffixes):
    files = dict.fromkeys(["m.Q2_K.gguf", *(f"m.Q4_K_M.gguf{end}" for end in suffixes)], b"x")
    for name in ("a/b", "a/b:Q4_K_M", f"a/b:{max(files)}"):
        with pytest.raises(CheckpointError, match=r"m\.Q4_K_M\.gguf in a/b is split"):
            select_weights(name, files)
    assert select_weights("a/b:Q2_K", files) == {"m.Q2_K.gguf"}
    with pytest.raises(CheckpointError, match=r"choose one.*Q2_K, Q8_0"):
        select_weights("a/b", {name.replace("Q4_K_M", "Q8_0"): b"x" for name in files})
    (directory := tmp_path / "local").mkdir()
    for name in files:
        (directory / name).touch()
    for path in (directory, directory / max(files)):
        with pytest.raises(CheckpointError, match="is split into byte ranges"):
            locate_checkpoint(str(path))


@pytest.mark.parametrize("model", ["m-Q4_K_M-imatrix", "m.Q4_K_M.imat", "m-imatrix-Q4_K_M"])
def test_imatrix_quant_is_not_a_side_file(select_weights, model):
    names = [model, "m-Q8_0", "m-imatrix", "m-BF16.imatrix", "imatrix"]
    files = {f"{name}.gguf": b"x" for name in names}
    assert select_weights("a/b", files) == select_weights("a/b:q4_k_m", files) == {f"{model}.gguf"}


def test_download_has_all_tokenizer_files_and_works_offline(hub, checkpoint_copy):
    expected_names = ["tekken.json", "tokenizer.model", "additional_chat_templates/tool_use.jinja"]
    for name in [*expected_names, "README.md"]:
        (checkpoint_copy / name).parent.mkdir(exist_ok=True)
        (checkpoint_copy / name).write_text(name)
    hub.publish("a/b", checkpoint_copy)
    directory = locate_checkpoint("a/b")
    assert all((directory / name).exists() for name in [*expected_names, WEIGHTS])
    assert not (directory / "README.md").exists()
    hub.intercept = lambda method, path: (503,)
    assert locate_checkpoint("a/b") == directory


LOGIN_PAGE = (200, b"<html>Sign in to the Wi-Fi</html>", {"Content-Type": "text/html"})
FAULTS = {
    "gated": ("/resolve/", (401, b"", {"X-Error-Code": "GatedRepo"}), "is gated: accept its terms"),
    "gated, and not granted": (
        "/resolve/",
        (403, b"", {"X-Error-Code": "GatedRepo", "X-Error-Message": "Your request awaits review."}),
        r"a/b is gated.*\(403: Your request awaits review\): check at http",
    ),
    "gated, with a restricted token": (
        "/resolve/",
        (403, b"", {"X-Error-Message": "Please enable access to public gated repositories"}),
        "a/b is gated.*your token may read",
    ),
    "missing": ("/api/", (401, b"", {"X-Error-Code": "RepoNotFound"}), "check the name"),
    "a login page": ("/", LOGIN_PAGE, "login page may be intercepting"),
    "other JSON": ("/api/", (200, b"[1]"), "login page may be intercepting"),
    "a login page for a file": ("/resolve/", LOGIN_PAGE, "login page may be intercepting"),
    "a login page for weights": ("/signed", LOGIN_PAGE, "login page may be intercepting"),
    "429": ("/", (429,), r"limiting your requests \(429\)"),
    "429 for weights": ("/signed", (429, b"", {"Retry-After": 300}), "limiting your requests"),
    "502": ("/signed", (502,), "failed with status 502"),
}


def assert_rejected(tmp_path, pattern):
    with pytest.raises(CheckpointError, match=pattern) as error_info:
        convert("a/b", tmp_path / "store")
    assert ". " not in str(error_info.value) and "\n" not in str(error_info.value)
    assert not (tmp_path / "store").exists()
    assert not list((tmp_path / "cache/downloads").glob("*/"))


@pytest.mark.parametrize("fault", FAULTS)
def test_hub_fault_gives_a_one_sentence_error(hub, checkpoint, tmp_path, fault):
    path_part, response, pattern = FAULTS[fault]
    hub.publish("a/b", checkpoint())
    hub.intercept = lambda method, path: path_part in path and response
    assert_rejected(tmp_path, pattern)


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("request_kind", ["listing", "first HEAD", "renewal"])
def test_transient_failure_is_retried(hub, checkpoint, tmp_path, monkeypatch, request_kind, status):
    hub.publish("a/b", checkpoint())
    failures, delays = [(status, b"", {"RateLimit": '"resolvers";r=0;t=120'})], []

    def fail_once(method, path):
        hub.signature = int(len(hub.sent_sizes) > 5)
        is_head = method == "HEAD" and path.endswith(WEIGHTS)
        is_selected = {
            "listing": "/api/" in path,
            "first HEAD": is_head,
            "renewal": is_head and hub.signature,
        }
        return is_selected[request_kind] and failures and failures.pop()

    hub.intercept, wait = fail_once, threading.Event.wait

    def skip_delay(event, timeout=None):
        return delays.append(timeout) if timeout and timeout > 100 else wait(event, timeout)

    monkeypatch.setattr(threading.Event, "wait", skip_delay)
    assert convert("a/b", tmp_path / "store").info["verification"]
    assert list(map(int, delays)) == [120]


@pytest.mark.parametrize(
    ("scheme", "expected"), [("socks5", "pip install socksio"), ("socks", "not an http://")]
)
def test_invalid_proxy_error_names_the_proxy(hub, tmp_path, monkeypatch, scheme, expected):
    monkeypatch.setenv("ALL_PROXY", hub.address.replace("http://", f"{scheme}://user:secret@"))
    monkeypatch.setitem(sys.modules, "socksio", None)
    close_session()
    assert_rejected(tmp_path, rf"\(ALL_PROXY=127\.0\.0\.1:\d+\).*{expected}")


def test_timeout_and_refused_connection_are_reported(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.1)
    hub.intercept = lambda method, path: time.sleep(0.5)
    assert_rejected(tmp_path, "timed out: check the network")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"http://127.0.0.1:{closed.getsockname()[1]}"
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", address)
        assert_rejected(tmp_path, "check the network")


def test_small_file_is_verified_against_its_hash(hub, checkpoint, tmp_path):
    files = hub.commits[hub.publish("a/b", checkpoint())]
    files["tokenizer.json"] = files["tokenizer.json"].replace(b"fox", b"fax")
    assert_rejected(tmp_path, r"tokenizer\.json was corrupted in transit")


def test_unsupported_model_is_rejected_before_download(hub, checkpoint_copy, tmp_path):
    (checkpoint_copy / "config.json").write_text('{"model_type": "whisper"}')
    hub.publish("a/b", checkpoint_copy)
    with pytest.raises(CheckpointError, match="whisper"):
        convert("a/b", tmp_path / "store")
    assert WEIGHTS not in hub.get_fetched_names()


def test_truncated_upload_error_names_the_file(hub, checkpoint_copy, tmp_path):
    (checkpoint_copy / WEIGHTS).write_bytes((checkpoint_copy / WEIGHTS).read_bytes()[:-10])
    hub.publish("a/b", checkpoint_copy)
    with pytest.raises(CheckpointError, match=r"^a/b.model\.safetensors is truncated or corrupt"):
        convert("a/b", tmp_path / "store")


def test_token_is_sent_to_the_hub_and_not_to_storage(hub, checkpoint, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    hub.publish("a/b", checkpoint())
    convert("a/b", tmp_path / "store")
    authorizations = {
        ("/signed" in path, headers["Authorization"]) for _, path, headers in hub.requests
    }
    assert authorizations == {(False, "Bearer hf_secret"), (True, None)}
