"""The page that `inspect --html` writes. It has no scripts and no external resources."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, StrictUndefined

from flashstream.measure import contents
from flashstream.measure.forecast import make_forecast
from flashstream.measure.performance_model import HardwareRates
from flashstream.planning.options import PlanOptions
from flashstream.planning.stored_model import StoredModel
from flashstream.utils.sizes import format_size

HEATMAP_COLUMNS = 128
CURVE_POINTS = 24


def _choose_axis_ticks(max_value: float) -> list[float]:
    """Return round numbers from 0 to at least `max_value`."""
    unit = 10 ** math.floor(math.log10(max_value / 4))
    step = next(unit * size for size in (1, 2, 5, 10) if unit * size * 5 >= max_value)
    return [step * index for index in range(math.ceil(max_value / step) + 1)]


def _bin_usage_rates(usage_rates: contents.UsageRates) -> dict[int, list[float]]:
    """Sort each layer's rates in descending order, and average them in equal bins."""

    def average_bins(rates: np.ndarray) -> list[float]:
        bins = np.array_split(-np.sort(-rates), min(HEATMAP_COLUMNS, len(rates)))
        return [float(values.mean().clip(0, 1)) for values in bins]

    return {layer: average_bins(rates) for layer, rates in usage_rates.items()}


def _choose_curve_budgets(plan: dict[str, Any]) -> list[int]:
    """Return budgets from the minimum to the model's size, and the plan's if in that range."""
    min_budget = plan["smallest_budget_bytes"]
    span = plan["disk_bytes"] * 1.15
    plan_budget = plan["budget_bytes"]
    budgets = {min_budget + int(span * point / CURVE_POINTS) for point in range(CURVE_POINTS + 1)}
    is_in_range = min_budget <= plan_budget <= min_budget + span
    return sorted(budgets | {plan_budget} if is_in_range else budgets)


def render_page(stored: StoredModel, options: PlanOptions, rates: HardwareRates) -> str:
    plan = make_forecast(stored, options, rates)
    budgets = _choose_curve_budgets(plan)
    curve = [make_forecast(stored, replace(options, budget=budget), rates) for budget in budgets]
    usage_by_unit = {
        "Neuron": contents.get_neuron_usage_rates(stored),
        "Expert": contents.get_expert_usage_rates(stored),
    }
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.filters["size"] = format_size
    environment.filters["percent"] = lambda fraction, digits=0: f"{fraction:.{digits}%}"
    template = environment.from_string(Path(__file__).with_name("page.html").read_text("utf-8"))
    unit = 1 << (30 if curve[-1]["budget_bytes"] > 4 << 30 else 20)
    return template.render(
        store=contents.describe_store(stored),
        ffns=contents.describe_ffns(stored.architecture),
        plan=plan,
        curve=curve,
        unit=unit,
        calibration=stored.predictors.info if stored.predictors else {},
        budgets=_choose_axis_ticks(curve[-1]["budget_bytes"] / unit),
        speeds=_choose_axis_ticks(max(point["decode_tok_s"] for point in curve)),
        heats={name: _bin_usage_rates(usage) for name, usage in usage_by_unit.items() if usage},
    )
