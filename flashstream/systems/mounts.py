"""Detects a path on a drive that is not mounted, where writing would fill the system's disk."""

from contextlib import suppress
from pathlib import Path

MOUNT_ROOTS = ("/mnt", "/media", "/run/media", "/Volumes")  # drives are mounted at or below these
FSTAB = Path("/etc/fstab")


def _list_mount_points() -> list[Path]:
    names = list(MOUNT_ROOTS)
    with suppress(OSError):
        rows = (
            line.partition("#")[0].split()
            for line in FSTAB.read_bytes().decode(errors="replace").splitlines()
        )
        names += [row[1].replace(r"\040", " ") for row in rows if len(row) > 1]
    return [Path(name) for name in names if name.startswith("/")]


def is_unmounted(path: Path) -> bool:
    """Return whether `path` is below a mount point, with no drive mounted on the way to it."""
    path = path.resolve()
    ancestors = (path, *path.parents)
    return any(
        not any(ancestor.is_mount() for ancestor in ancestors[: ancestors.index(point) + 1])
        for point in _list_mount_points()
        if point in ancestors
    )
