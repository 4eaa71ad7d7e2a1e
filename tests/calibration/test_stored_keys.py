"""These spellings are in unfinished calibrations, which a later release must resume."""

from flashstream.calibration.corpus import Corpus
from flashstream.calibration.quality import QualityAccumulator


def test_corpus_fields_keep_their_stored_keys():
    corpus = Corpus(moment_windows=[[1]], sample_windows=[[2]], held_out={"a": []}, fitted={})
    expected = {"summed": [[1]], "sampled": [[2]], "held_out": {"a": []}, "fitted": {}}
    assert corpus.to_fields() == expected


def test_quality_fields_keep_their_journal_keys():
    quality = QualityAccumulator(
        token_count=1,
        nll=2.0,
        reference_nll=3.0,
        kl=4.0,
        kl_squared=5.0,
        top1_match_count=6,
        expert_use_count=7,
        expert_miss_count=8,
        neuron_counts={"0": [9, 10, 11, 12]},
    )
    expected = {
        "tokens": 1,
        "surprise": 2.0,
        "reference_surprise": 3.0,
        "kl": 4.0,
        "kl_squared": 5.0,
        "agreements": 6,
        "expert_uses": 7,
        "expert_misses": 8,
        "neurons": {"0": [9, 10, 11, 12]},
    }
    assert quality.to_fields() == expected
    assert QualityAccumulator.from_fields(expected) == quality
