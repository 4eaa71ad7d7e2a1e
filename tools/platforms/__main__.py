"""Check the main job on Windows and ARM64, or with --run, start a guest's Python."""

import argparse
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tools.platforms import main_job
from tools.platforms.guests import (
    GUESTS,
    Guest,
    install_debian_packages,
    install_wheels,
    read_dependencies,
)

# Each has a wheel of every dependency, for the oldest Python that we allow.
WHEEL_TAGS = ("macosx_14_0_arm64", "win_amd64")


def check_wheels(work_directory: Path) -> None:
    for tag in WHEEL_TAGS:
        options = ["--dry-run", "--ignore-installed", "--target", work_directory / "unused"]
        install_wheels([tag], "3.15", *options, *read_dependencies())
        print(f"{tag}: every dependency has a wheel", flush=True)


def check_main_job(guests: list[Guest], work_directory: Path) -> None:
    natives = {
        case: main_job.run_natively(case, work_directory)
        for case in main_job.make_cases(work_directory)
    }

    def check(guest: Guest) -> None:
        for case, native in natives.items():
            print(main_job.compare_with_native(guest, case, native), flush=True)

    with ThreadPoolExecutor() as pool:
        checks = [pool.submit(check, guest) for guest in guests]
        check_wheels(work_directory)
        for future in checks:
            future.result()


def main() -> int:
    parser = argparse.ArgumentParser("python -m tools.platforms", description=__doc__)
    add = parser.add_argument
    add("work", type=Path, metavar="WORK", help="a directory for the guests and the models")
    add("--guest", choices=GUESTS, help="only this one")
    add("--add", nargs="+", default=[], metavar="PACKAGE", help="to install in it, such as pytest")
    add("--run", nargs=argparse.REMAINDER, metavar="ARGUMENT", help="for the --guest's Python")
    args = parser.parse_args()
    if args.run and not args.guest:
        parser.error("--run needs --guest")
    (work_directory := args.work.absolute()).mkdir(parents=True, exist_ok=True)
    guests = [
        guest_class(work_directory)
        for name, guest_class in GUESTS.items()
        if args.guest in (None, name)
    ]
    install_debian_packages()
    for guest in guests:
        guest.install()
        if args.add:
            guest.add_packages(*args.add)
    if args.run:
        return subprocess.run(
            guests[0].make_command(*args.run), env=guests[0].make_environment()
        ).returncode
    try:
        check_main_job(guests, work_directory)
    except main_job.MismatchError as error:
        sys.exit(f"error: {error}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
