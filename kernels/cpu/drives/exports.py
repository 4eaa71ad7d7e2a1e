"""The functions of this package that are compiled and exported, each under its name."""

from flashstream.kernels.cpu.drives import aio, rings, threads

DRIVE_FUNCTIONS = (
    aio.reap_aio,
    aio.submit_aio,
    rings.cancel_requests,
    threads.reap_from_workers,
    threads.run_read_worker,
    threads.stop_read_workers,
    threads.submit_to_workers,
)
