"""Load a tiny model on the GPU, with budgets that put its weights in chosen tiers."""

from bisect import bisect_left
from dataclasses import replace
from functools import partial
from unittest import mock

from gpu_drivers import open_driver

import flashstream
from flashstream.assembly import CPU_ONLY, measure_and_plan
from flashstream.errors import BudgetError
from flashstream.kernels.cuda.capabilities import CAPABILITIES
from flashstream.planning import planner, vram_overhead
from flashstream.planning.extents import sum_table_bytes
from flashstream.planning.options import PlanOptions
from flashstream.planning.ram import compute_min_ram
from flashstream.planning.stored_model import StoredModel
from flashstream.systems.hardware import Gpu

TIERS = ("vram", "ram", "ssd")  # the slowest tier that holds weights
AMPLE_BYTES = 4 << 30


def _choose_vram_budget(plan_for, fraction):
    """Return the least VRAM that holds `fraction` of the experts, or else of the dense weights."""
    ample = plan_for(AMPLE_BYTES)
    required = ample.requirements
    dense_bytes = sum_table_bytes(required.dense_tables)
    expert_bytes = sum_table_bytes(required.expert_tables)
    target = fraction * sum_table_bytes(required.streamable_tables)
    if expert_bytes and fraction:
        target = dense_bytes + fraction * expert_bytes

    def is_enough(nbytes):
        try:
            plan = plan_for(nbytes)
        except BudgetError:
            return False
        has_same_features = plan.drafting == ample.drafting
        has_same_features &= plan.kv_layout == ample.kv_layout
        return has_same_features and plan.vram.weight_capacity >= target

    sizes = range(0, AMPLE_BYTES, 4096)
    return sizes[bisect_left(sizes, True, key=is_enough)]


def load_on_gpu(
    store,
    tier="vram",
    vram_fraction=0.5,
    ram_fraction=0.0,
    pass_tokens=64,
    driver=None,
    context=96,
    **options,
):
    """Return the model, with weights in `tier` and the faster tiers.

    Unless `tier` is "vram", VRAM holds `vram_fraction` of the experts, or of a dense model's
    weights; with 0 it holds no dense weights either. For "ssd", RAM holds the minimum plus
    `ram_fraction` of the weights. The workspace holds at least `pass_tokens` tokens.
    """
    make_options = partial(PlanOptions, min_pass_tokens=pass_tokens, min_pass_outputs=pass_tokens)
    names = ("max_kl", "draft", "kv_bits", "sequences")
    settings = {name: options[name] for name in names if name in options}
    settings |= {"max_kl": 0} if options.get("exact") else {}
    plan_options = make_options(AMPLE_BYTES, 2, context, device="cuda", **settings)
    stored, gpu = StoredModel.open(store), Gpu("test", AMPLE_BYTES, CAPABILITIES)

    def plan_for(vram_bytes):
        hardware = replace(CPU_ONLY, gpu=replace(gpu, vram_bytes=vram_bytes))
        return measure_and_plan(stored, plan_options, hardware)

    with (
        # Buffers keep their minimum size, so that only weights depend on the budgets.
        mock.patch.multiple(
            vram_overhead, MAX_WORKSPACE_BYTES=0, MAX_SCRATCH_BYTES=0, MAX_UPLOAD_SLOT_BYTES=0
        ),
        mock.patch.object(planner._Planner, "_can_draft", lambda self, _: self._can_fit(context)),
    ):
        if tier != "vram":
            gpu = replace(gpu, vram_bytes=_choose_vram_budget(plan_for, vram_fraction))
        budget = AMPLE_BYTES
        if tier == "ssd":
            budget = compute_min_ram(plan_for(gpu.vram_bytes).requirements, context)
            budget += int(ram_fraction * stored.weights.nbytes)
        with (
            mock.patch("flashstream.model.PlanOptions", make_options),
            mock.patch("flashstream.model.find_gpu", return_value=gpu),
            mock.patch("flashstream.assembly.open_driver", lambda names: driver or open_driver()),
            mock.patch("flashstream.gpu.precompile.precompile_kernels", return_value=[]),
        ):
            options = {"threads": 2, **options}
            return flashstream.load(store, budget, context=context, device="cuda", **options)
