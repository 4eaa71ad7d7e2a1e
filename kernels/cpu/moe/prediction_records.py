"""The records of a `PredictionTable`, as kernels access them by address."""

from flashstream.kernels import prediction_table as layout
from flashstream.kernels.cpu.runtime.record_access import create_record_getter

get_estimator = create_record_getter(layout.ESTIMATOR_RECORD)
get_candidate = create_record_getter(layout.CANDIDATE_RECORD)
get_correction = create_record_getter(layout.CORRECTION_RECORD)
get_calibration = create_record_getter(layout.CALIBRATION_RECORD)
get_error = create_record_getter(layout.ERROR_RECORD)
