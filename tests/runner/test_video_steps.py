"""The steps for videos, against MMAction2's own sampling and decord."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from onnxport.answers.generated import write_video
from onnxport_mmaction.workarounds import import_framework
from onnxport_runner import BadFile, Data
from onnxport_runner.vocabulary import parse_step

CLIPS = {"clip_len": st.sampled_from([1, 4, 13]), "num_clips": st.integers(1, 10)}
SPACED = CLIPS | {
    "frame_interval": st.integers(1, 6),
    "out_of_bound_opt": st.sampled_from(["loop", "repeat_last"]),
}
SAMPLERS = {
    "SampleFrames": SPACED
    | {"twice_sample": st.booleans(), "target_fps": st.sampled_from([None, 30])},
    "DenseSampleFrames": SPACED | {"num_sample_positions": st.integers(1, 10)},
    "UniformSample": CLIPS,
}


@pytest.fixture(scope="module", autouse=True)
def framework():
    import_framework()


@pytest.mark.parametrize("name", SAMPLERS)
@settings(max_examples=300)
@given(st.data(), st.integers(1, 400), st.sampled_from([12.0, 29.97, 60.0]))
def test_the_frames_are_those_that_the_framework_takes(name, data, count, rate):
    from mmaction.datasets import transforms

    from onnxport_mmaction.steps import _TRANSLATORS

    given = data.draw(st.fixed_dictionaries(SAMPLERS[name])) | {"test_mode": True}
    # MMAction2 divides by zero for one long clip that is taken twice.
    assume(given["num_clips"] > 1 or given["clip_len"] == 1 or not given.get("twice_sample"))
    video = {"total_frames": count, "avg_fps": rate, "start_index": 0}
    wanted = getattr(transforms, name)(**given)(video)["frame_inds"]
    step = parse_step(_TRANSLATORS[name](**given)[0], 1)
    np.testing.assert_array_equal(step.frame_numbers(count, rate), wanted)


def test_a_file_that_is_no_video_is_refused():
    write_video(Path("whole.mp4"))
    Path("cut.mp4").write_bytes(Path("whole.mp4").read_bytes()[:3000])
    decode, data = parse_step({"kind": "decode_video"}, 1), Data("whole.mp4")
    decode.apply(data)
    assert (data.frame_count, data.frame_rate) == (45, 25)
    with pytest.raises(BadFile, match="cut short"):
        decode.apply(Data("cut.mp4"))
