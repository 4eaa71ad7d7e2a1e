import numpy as np

from flashstream.calibration.stage import PredictorStage


def test_gptq_lowers_the_error_on_correlated_inputs():
    rng = np.random.default_rng(0)
    mixing = rng.normal(size=(100, 100)) * 0.93 ** np.arange(100)[:, None]
    train, test = ((rng.normal(size=(500, 100)) @ mixing).astype("f") for _ in range(2))
    weights = rng.normal(size=(70, 100)).astype("f")
    plain, gptq = (
        np.linalg.norm(stage(test) - test @ weights.T)
        for stage in (
            PredictorStage.encode(weights, "q2"),
            PredictorStage.encode_with_gptq(weights, "q2", np.cov(train.T)),
        )
    )
    assert gptq < 0.6 * plain
