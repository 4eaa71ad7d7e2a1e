"""A `Drive` that completes requests in a seeded random order, and can delay or fail them.

A request's memory is poisoned when it is submitted and filled only when it is reaped. So a kernel
that runs too early, or a slot that is reused too soon, changes the logits.
"""

import ctypes
import os
from collections import namedtuple

import numpy as np

from flashstream.kernels.drive import MAX_REQUESTS
from flashstream.store.layouts import SECTOR
from flashstream.store.shard import get_file_version
from flashstream.streaming.dry_run import NullDrive

Request = namedtuple("Request", "tag file_index offset nbytes address")


class ShuffledDrive(NullDrive):
    """It takes the arguments of `open_drive`, and reads contiguous requests.

    Each `reap` completes each request with `completion_probability`, and at least one if it may
    block. `is_delayed(request)` postpones a request while it is true, and `get_error(request)`
    fails it with a nonzero errno. `close` fails if any request was invalid.
    """

    description = "shuffled"

    def __init__(self, kernels, files, seed=0, completion_probability=0.3):
        super().__init__()
        self.completion_probability = completion_probability
        self.is_delayed, self.get_error = lambda request: False, lambda request: 0
        self.in_flight, self.submitted, self.errors = {}, [], []
        self._files, self._rng = files, np.random.default_rng(seed)
        self._versions = [get_file_version(os.fstat(file.descriptor)) for file in files]

    def start_request(self, *fields):
        request = Request(*fields)
        is_valid = 0 <= request.tag < MAX_REQUESTS and request.tag not in self.in_flight
        if not is_valid or (request.offset | request.nbytes | request.address) % SECTOR:
            self.errors.append(f"invalid tag or alignment: {request}")
        ctypes.memset(request.address, 0xFF, request.nbytes)
        self.in_flight[request.tag] = request
        self.submitted.append(request)

    def _complete(self, request):
        descriptor = self._files[request.file_index].descriptor
        if error := self.get_error(request):
            result = -error
        else:
            with open(f"/dev/fd/{descriptor}", "rb") as file:  # the same file, without O_DIRECT
                data = os.pread(file.fileno(), request.nbytes, request.offset)
            ctypes.memmove(request.address, data, result := len(data))
        version = get_file_version(os.fstat(descriptor))
        is_changed = version != self._versions[request.file_index]
        self._versions[request.file_index] = version
        return request.tag, result, is_changed

    def take_completions(self, may_block):
        tags = [tag for tag, request in self.in_flight.items() if not self.is_delayed(request)]
        count = max(self._rng.binomial(len(tags), self.completion_probability), int(may_block))
        selected_tags = self._rng.permutation(tags)[:count].tolist()
        return [self._complete(self.in_flight.pop(tag)) for tag in selected_tags]

    def cancel(self):
        self.in_flight.clear()

    def close(self):
        self.cancel()
        assert not self.errors
