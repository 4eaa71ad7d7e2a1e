"""How well the experts that miss are predicted in decoding, by the depth of the prediction."""

from collections import Counter

import numpy as np

import flashstream
from flashstream.kernels.expert_table import LOADED
from flashstream.kernels.prediction_table import PredictionTable
from flashstream.model import Model
from flashstream.utils.progress import ignore_progress
from tools.benchmark.models import MEMORY_CAPS_MIB
from tools.benchmark.report import Row, Rows
from tools.benchmark.runner import Runner

TOKEN_COUNT, WARMUP_TOKENS = 128, 48
_SCORE_FIELDS = {"uncorrected": "score", "corrected": "corrected_score"}


def _count_predictions(
    table: PredictionTable, depth: int, is_missing: np.ndarray, is_selected: np.ndarray
) -> Counter[str]:
    """Count the last token's outcomes. The masks are [layer, expert]."""
    counts = Counter[str]()
    calibration = table.calibrations[depth]
    for layer in range(depth, len(table.estimators)):
        estimator, missing, selected = (
            table.estimators[layer, depth],
            is_missing[layer],
            is_selected[layer],
        )
        candidates = table.candidates[layer, depth, : estimator["candidate_count"]]
        counts["misses"] += np.count_nonzero(missing & selected)
        for name, field in _SCORE_FIELDS.items():
            experts = candidates["expert"][np.argsort(-candidates[field])[: estimator["top_k"]]]
            counts[f"{name} predictions"] += np.count_nonzero(missing[experts])
            counts[f"{name} hits"] += np.count_nonzero((missing & selected)[experts])
        log_odds = calibration["slope"] * candidates["margin"] + calibration["intercept"]
        is_likely = (log_odds > 0) & (candidates["is_missing"] != 0)
        counts["likely"] += np.count_nonzero(is_likely)
        counts["expected hits"] += np.sum(1 / (1 + np.exp(-log_odds[is_likely])))
        counts["likely hits"] += np.count_nonzero(selected[candidates["expert"][is_likely]])
    return counts


def measure_predictions(model: Model, prompt: list[int], token_count: int) -> Rows:
    """An expert misses if it is not in RAM when its token starts."""
    predictor, selector = model.decoder.expert_predictor, model.decoder.weights.experts
    assert predictor
    totals = [Counter[str]() for _ in predictor.table.calibrations]
    sequence = model.create_sequence(prompt, token_count, ignore_eos=True, temperature=0)
    passes, is_missing = selector.start_usage_log(), np.zeros(0, bool)
    for _ in model.run_steps(sequence, ignore_progress):
        if len(passes) > WARMUP_TOKENS:
            is_selected = np.zeros_like(is_missing)
            is_selected.flat[passes[-1]] = True
            for depth, counts in enumerate(totals):
                counts.update(_count_predictions(predictor.table, depth, is_missing, is_selected))
        is_missing = np.stack([t.records["load_state"] != LOADED for t in selector.tables.values()])
    for depth, counts in enumerate(totals):
        row: Row = {"Depth": depth}
        for name in _SCORE_FIELDS:
            row[f"Recall, {name}"] = counts[f"{name} hits"] / counts["misses"]
            row[f"Precision, {name}"] = counts[f"{name} hits"] / counts[f"{name} predictions"]
        row["Mean probability, where over 0.5"] = counts["expected hits"] / counts["likely"]
        yield row | {"Selected, of those": counts["likely hits"] / counts["likely"]}


def benchmark_prediction(runner: Runner) -> Rows:
    stores = {"moe": (runner.models.get_store("moe"), f"{MEMORY_CAPS_MIB['moe']}MiB")}
    for shape in ("30b", "wide"):
        stores[f"synthetic {shape}"] = runner.models.get_synthetic_store(shape), "5GiB"
    for name, (store, memory) in stores.items():
        with flashstream.load(store, memory, context=512, draft=False, device="cpu") as model:
            prompt = model.text.encode_prompt(runner.get_chat_prompts("moe", 1)[0], model.context)
            for row in measure_predictions(model, prompt, TOKEN_COUNT):
                yield {"Model": name, **row}
