"""The memory layout that `paced_disk` shares with `pacing_kernels`. Times are in nanoseconds."""

from flashstream.kernels.records import create_record_type

LATENCY_NS = 100_000

DISK_RECORD = create_record_type("lock", "bytes_per_s", "busy_until", "busy_ns", "read_bytes")
PACED_DRIVE_RECORD = create_record_type(
    *("timespec_s", "timespec_ns"),
    *("submit", "reap", "context"),  # the real drive's
    *("clock_gettime", "clock_id", "nanosleep"),
    "disks",  # the address of each file's `DISK_RECORD`
    "deadlines",  # by tag
    "arrived",  # `READ_COMPLETION`s of the real drive that are not yet due
    "arrived_count",
    "in_flight_count",  # in the real drive
)

SUBMIT_NS = 30_000  # the CPU time that a `PreloadedDrive` takes for a request, about as AIO does

PRELOADED_FILE_RECORD = create_record_type("copy", "chunk_bytes", "chunk_addresses")
PRELOADED_DRIVE_RECORD = create_record_type(
    "files", "completions", "completion_count", "submit_ticks"
)
