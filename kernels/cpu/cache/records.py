"""The records of an `ExpertCache` and a `ReadQueue`, as kernels access them by address."""

from flashstream.kernels import drive, expert_reads, expert_table
from flashstream.kernels.cpu.runtime.record_access import create_record_getter
from flashstream.kernels.records import get_word_index

get_cache = create_record_getter(expert_table.CACHE_RECORD)
get_layer = create_record_getter(expert_table.LAYER_RECORD)
get_pool = create_record_getter(expert_table.POOL_RECORD)
get_queue = create_record_getter(expert_reads.QUEUE_RECORD)
get_table = create_record_getter(expert_reads.TABLE_RECORD)
get_load = create_record_getter(expert_reads.LOAD_RECORD)
get_drive = create_record_getter(expert_reads.DRIVE_RECORD)
get_request = create_record_getter(expert_reads.REQUEST_RECORD)
get_submission = create_record_getter(drive.READ_REQUEST)
get_completion = create_record_getter(drive.READ_COMPLETION)


# The indices of the int64 fields that are accessed atomically.
CACHE_LOCK = get_word_index(expert_table.CACHE_RECORD, "lock")
PROGRESS_COUNT = get_word_index(expert_table.CACHE_RECORD, "progress_count")
VERIFICATION_END = get_word_index(expert_table.CACHE_RECORD, "verification_end")
STATUS = get_word_index(expert_reads.QUEUE_RECORD, "status")
QUEUE_LOCK = get_word_index(expert_reads.QUEUE_RECORD, "lock")
VERIFICATION_LOCK = get_word_index(expert_reads.QUEUE_RECORD, "verification_lock")
COMPLETION_COUNT = get_word_index(expert_reads.QUEUE_RECORD, "completion_count")
