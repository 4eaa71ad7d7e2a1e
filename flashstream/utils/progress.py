from collections.abc import Callable

ProgressCallback = Callable[[str, int, int], None]  # label, completed units, total units


def ignore_progress(label: str, completed: int, total: int) -> None:
    pass
