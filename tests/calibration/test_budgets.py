"""The minimum budget in a `BudgetError` must be sufficient, and must bound peak memory."""

import shutil
import subprocess
import sys

import pytest
import tiny

from flashstream.calibration.calibrate import calibrate
from flashstream.checkpoint.convert import convert
from flashstream.errors import BudgetError
from flashstream.store.manifest import read_manifest
from flashstream.utils.sizes import MIB, parse_size

pytestmark = pytest.mark.slow

PEAK_MEMORY_SCRIPT = """
import atexit, sys
from flashstream.systems import machine
from flashstream.cli.app import main
atexit.register(lambda: print(machine.get_peak_memory(), file=sys.stderr))
main()
"""


def get_min_budget(store, text=None):
    with pytest.raises(BudgetError) as error:
        calibrate(store, text, budget=MIB, token_count=64)
    return error.value.minimum


def test_min_budget_is_tight_and_covers_reordered_neurons(calibrated, tmp_path):
    root = shutil.copytree(calibrated().with_name("plain"), tmp_path / "store")
    budget = get_min_budget(root)
    with pytest.raises(BudgetError):
        calibrate(root, budget=budget - MIB, token_count=64)
    assert "predictors" not in {path.name for path in root.iterdir()}
    calibrate(root, budget=budget, token_count=64)
    assert "predictors" in read_manifest(root)
    assert get_min_budget(root) <= budget + MIB  # so a resumed run is accepted


@pytest.mark.parametrize("name", ["opt", "llama", "granitemoe"])
def test_min_budget_reaches_measuring_with_a_realistic_vocabulary(name, tmp_path):
    class MeasuringStarted(Exception):
        pass

    def stop_at_measuring(label, completed, total):
        if label in ("Measuring quality", "Sizing experts"):
            raise MeasuringStarted

    model = tiny.make_model(name, vocab_size=262_144, num_hidden_layers=1, tie_word_embeddings=True)
    convert(str(tiny.save_checkpoint(model.bfloat16(), tmp_path / "model")), tmp_path / "store")
    budget = get_min_budget(tmp_path / "store")
    with pytest.raises(MeasuringStarted):
        calibrate(tmp_path / "store", budget=budget, token_count=64, progress=stop_at_measuring)


def test_min_budget_suffices_for_a_mixture_with_dense_layers(store, tmp_path):
    root = shutil.copytree(store("qwen3-next-dense-layers", "none"), tmp_path / "store")
    assert calibrate(root, budget=get_min_budget(root), token_count=64).info["leeways"]


@pytest.fixture
def large_vocab_store(store):
    """Its logits make measuring the step that needs the most memory."""
    return store("opt", vocab_size=40_000, num_hidden_layers=1)


@pytest.mark.parametrize(
    "command",
    [["calibrate", "--tokens", "64"], ["eval", "--tokens", "64"], ["bench", "--max-tokens", "4"]],
)
@pytest.mark.peak_memory
def test_command_stays_within_its_min_budget(run, large_vocab_store, tmp_path, command):
    root = shutil.copytree(large_vocab_store, tmp_path / "store")
    min_budget = run(*command, root, "--memory", "50M").stderr.split()[-1]
    argv = [sys.executable, "-c", PEAK_MEMORY_SCRIPT, *command, root, "--memory", min_budget]
    result = subprocess.run(argv, capture_output=True, text=True, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert int(result.stderr.split()[-1]) <= parse_size(min_budget)
