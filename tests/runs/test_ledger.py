"""A resumed run equals an unbroken one, whatever failed in between."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

import locos_tl as lt

TOWNS = ["Lyon", "Oslo", "Rome", "Bern", "Graz", "Cork", "Lima", "Kiel"]
RUN = (
    "run --model model --trials towns.jsonl --teacher-force --methods locos,locos_total --k 2 "
    "--max-new-tokens 2 --also cache,steer --keep 0.5 --strength 4 --steer-heads 2 --out "
)
TABLES = ["generations.csv", "cache.csv", "steering_generations.csv"]


@pytest.mark.filterwarnings("ignore")
def test_whatever_failed(command, checkpoint, monkeypatch):
    shutil.rmtree("model")
    shutil.copytree(checkpoint("llama"), "model")
    lt.Trials(lt.Trial(f"So. {x} is far. It is", f"{x} is far.", x) for x in TOWNS).save(
        "towns.jsonl"
    )
    assert command(RUN + "unbroken")[0] == 0
    fit = lt.read_trials("unbroken/trials/fit.jsonl")
    tokenizer = lt.load("model").tokenizer
    prompts = [tokenizer.encode(trial.prompt) for trial in fit]

    @settings(max_examples=1, suppress_health_check=list(HealthCheck))
    @example({0, 1, 2}, "phi")
    @example({0, 1, 2, 3}, "phi_total")
    @given(
        st.sets(st.integers(0, 3), min_size=1, max_size=3), st.sampled_from(["phi", "phi_total"])
    )
    def check(failing, part):
        real = getattr(lt.Capture, part).func

        def fail(capture):
            if any(capture.tokens.tolist()[: len(prompts[i])] == prompts[i] for i in failing):
                raise torch.OutOfMemoryError("out of memory")
            return real(capture)

        shutil.rmtree("broken", ignore_errors=True)
        with monkeypatch.context() as patch:
            patch.setattr(lt.Capture, part, property(fail))
            assert command(RUN + "broken")[0] == 0
        assert command(RUN + "broken")[0] == 0
        for name in TABLES:
            got, want = (pd.read_csv(Path(out, name)) for out in ("broken", "unbroken"))
            pd.testing.assert_frame_equal(got, want, atol=1e-3)
        got, want = (lt.HeadScores.load(f"{x}/locos_total.json") for x in ("broken", "unbroken"))
        torch.testing.assert_close(got.per_trial, want.per_trial, atol=1e-4, rtol=0)

    check()
