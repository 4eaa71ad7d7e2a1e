"""How a matmul's rows are divided among its tasks."""

import numpy as np

from flashstream.kernels.cpu.matmul.addressing import compute_task_start


def compute_sizes(task_count, item_count, max_items):
    starts = compute_task_start.py_func(
        np.arange(task_count + 1), task_count, item_count, max_items
    )
    assert (starts[0], starts[-1]) == (0, item_count)
    return np.diff(starts)


def test_each_task_has_from_one_item_to_the_maximum():
    generator = np.random.default_rng(0)
    for task_count, max_items in generator.integers(1, [400, 129], (500, 2)).tolist():
        bounds = task_count, task_count * max_items
        for item_count in (*bounds, int(generator.integers(*bounds, endpoint=True))):
            sizes = compute_sizes(task_count, item_count, max_items)
            assert sizes.min() >= 1 and sizes.max() <= max_items


def test_later_tasks_are_smaller():
    sizes = compute_sizes(12, 144, 32)
    assert (np.diff(sizes) <= 0).all() and sizes[0] >= 3 * sizes[-1]
