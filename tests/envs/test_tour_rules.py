"""The rewards and scorers of tours. Nothing here renders."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image

from beliefrl import UsageError
from beliefrl.envs.tour.composition import composition
from beliefrl.envs.tour.flights import Flown, jerk, separation
from beliefrl.envs.tour.likeness import read_photos
from beliefrl.envs.tour.rules import Flight, Rules
from beliefrl.envs.tour.scorers import ScorerSettings

START = Flight(np.zeros(5), np.zeros((1, 5)), np.zeros((0, 5)), np.full(4, 0.5))
VIEWS = np.random.default_rng(0).integers(256, size=(3, 32, 32, 3), dtype=np.uint8)


def flights(rules, actions, flight=START):
    return [flight := rules.moved(flight, np.array(action, float)) for action in actions]


def test_smoothness_of_known_sequences():
    rules = Rules()
    found = [rules.smoothness_of(x) for x in flights(rules, [[0.1, 0, 0, 0, 0]] * 4)]
    np.testing.assert_allclose(found, [0.8033, 0.8524, 0.8688, 1], atol=1e-4)
    faster = flights(rules, [[0.4, 0, 0, 0.4, 0]] * 3 + [[0.6, 0, 0, 0.6, 0]])[-1]
    assert rules.smoothness_of(faster) == pytest.approx(0.7445, abs=1e-4)


@pytest.mark.parametrize(
    ("variant", "expected"),
    [
        ({"smoothness": "whole"}, np.exp(-0.5)),
        ({"smoothness": "translation"}, np.exp(-0.5)),
        ({"smoothness": "whole", "window": "product"}, np.prod(1 - (1 - np.exp(-0.5)) / [4, 2, 1])),
        # The mean of a zero and three actions is 0.3 in both entries, so c^2 = 0.045.
        ({"smoothness": "whole", "window": "mean"}, np.exp(-0.18 / 0.09)),
        ({"smoothness": "translation", "window": "mean"}, np.exp(-0.09 / 0.09)),
        ({"smoothness": "none"}, 1),
    ],
)
def test_the_variants_of_smoothness(variant, expected):
    rules = Rules(**variant)
    faster = flights(rules, [[0.4, 0, 0, 0.4, 0]] * 3 + [[0.6, 0, 0, 0.6, 0]])[-1]
    assert rules.smoothness_of(faster) == pytest.approx(expected)


@given(arrays(float, st.tuples(st.integers(1, 7), st.just(5)), elements=st.floats(-0.3, 0.3)))
def test_the_observation_alone_determines_smoothness(actions):
    rules = Rules()
    *_, before, after = START, *flights(rules, actions)
    rows = rules.action_rows(before)[-min(3, before.steps + 1) :]
    halves = []
    for part, strictness in ((slice(0, 3), 2), (slice(3, 5), 1)):
        spreads = [max(np.linalg.norm(row[part]) / strictness, 0.1) for row in rows]
        gaps = [np.linalg.norm((row - actions[-1])[part]) for row in rows]
        bells = np.exp(-0.5 * np.divide(gaps, spreads) ** 2)
        halves.append((bells.min() + bells.mean()) / 2)
    assert rules.smoothness_of(after) == pytest.approx(np.mean(halves))


def test_diversity_bounds_and_their_combinations():
    near = START._replace(
        pose=np.array([0, 0, 0, 0.9, 0]), excluded=np.array([[0, 0, 0, -0.85, 0]])
    )
    (stayed,) = flights(Rules(), [[0] * 5], near)
    assert Rules().diversity_of(stayed) == pytest.approx(0.5)
    bell = np.exp(-(0.25**2) / (2 * (0.5 / 3) ** 2))
    assert Rules(diversity="gaussian").diversity_of(stayed) == pytest.approx(1 - bell / 4)
    assert Rules().reward(stayed, 4) == pytest.approx(2)
    assert Rules(combine="lifted", least_score=-3).reward(stayed, 1) == pytest.approx(3)
    assert Rules(combine="penalty").reward(stayed, -4) == pytest.approx(-5)
    corner = START._replace(pose=-np.ones(5), radii=np.full(4, 1.3))
    assert Rules().diversity_of(corner) == 1, "empty slots never count"
    for rules, reward in ((Rules(), -10), (Rules(clip_position=True, smoothness="none"), 4)):
        (left,) = flights(rules, [[-0.1, 0, 0, -1, -1]], corner)
        assert rules.reward(left, 4) == reward and left.pose[3:].tolist() == [0.75, -1]


def test_offsets_point_from_the_camera_to_earlier_ends_the_short_way_round():
    end = np.array([[0.5, 0, 0, -0.85, 0]])
    flight = START._replace(pose=np.array([0.2, 0.1, 0, 0.9, 0]), excluded=end)
    rows, absolute = (Rules(shows_offsets=x).exclusion_rows(flight) for x in (True, False))
    np.testing.assert_allclose(rows[0, :5], [0.3, -0.1, 0, 0.25, 0])
    assert (absolute[:1, :5] == end).all() and (rows[1:] == absolute[1:]).all()


def test_distance_and_jerk_of_known_paths():
    time = np.linspace(0, 1, 11)[:, None]
    turning = Flown((0.5 + time * [0, 0, 0, 1, 0] + 1) % 2 - 1, *np.zeros((3, 10)))
    cubic = Flown(0.5 + time**3 * [0.5, 0, 0, 0, 0], *np.zeros((3, 10)))
    assert jerk([turning]) == pytest.approx(0, abs=1e-12)
    assert jerk([cubic]) == pytest.approx(3e-3)
    assert separation([turning, cubic]) == pytest.approx(np.hypot(0.5, 1))
    np.testing.assert_allclose(turning.smoothed(10)[:, 3], np.linspace(0.5, 1.5, 101))


def test_the_heuristic_on_views_that_can_be_worked_out():
    blank = np.full((64, 64, 3), 128, np.uint8)
    halved, third, corner = np.zeros((3, 64, 64, 3), np.uint8)
    halved[:, 32:] = third[17:25, 17:25] = corner[1:9, 1:9] = 255
    scores = composition(np.array([blank, halved, third, corner]))
    # Two columns have a gradient of 0.5, in the middle: balanced, well exposed and grey.
    centres = (np.arange(64) + 0.5) / 64
    bell = np.exp(-np.minimum((centres - 1 / 3) ** 2, (centres - 2 / 3) ** 2) / 0.02)
    expected = 8 * (1 - np.exp(-1 / 64 / 0.03)) * (0.4 * 2 * bell[32] * bell.mean() + 0.4)
    assert scores[0] == 0 and scores[1] == pytest.approx(expected, rel=1e-4)
    assert scores[2] > 2 * scores[3]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("views.mean()", r"shape \(\) for views"),
        ("views.mean((1, 2))", r"shape \(2, 3\)"),
        ("[float('nan')] * len(views)", "not finite"),
        ("views[0, 0, 0, 0, 0]", r"IndexError.*mine\.py, line 2"),
    ],
)
def test_a_bad_scorer_is_refused_at_once(tmp_path, body, message):
    (tmp_path / "mine.py").write_text(f"def score(views):\n    return {body}\n")
    with pytest.raises(UsageError, match=message):
        ScorerSettings(f"{tmp_path}/mine.py:score").open_scorer()


@pytest.mark.parametrize(("shape", "axis"), [([1, 3, 32, 32], 1), (["n", 32, 32, 3], 3)])
def test_an_onnx_scorer_gets_its_own_layout_and_scale(tmp_path, shape, axis):
    from onnx import TensorProto, helper, numpy_helper, save

    red = np.expand_dims(np.float32([3, 0, 0]), [x for x in range(4) if x != axis])
    nodes = [
        helper.make_node("Mul", ["x", "red"], ["y"]),
        helper.make_node("ReduceMean", ["y"], ["score"], axes=[1, 2, 3], keepdims=0),
    ]
    ends = [
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, x)]
        for name, x in (("x", shape), ("score", shape[:1]))
    ]
    graph = helper.make_graph(nodes, "redness", *ends, [numpy_helper.from_array(red, "red")])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)
    save(model, file := tmp_path / "redness.onnx")
    scorer = ScorerSettings(str(file), scorer_mean=(0.2, 0, 0), scorer_std=(0.5,)).open_scorer()
    assert scorer.side == 32
    np.testing.assert_allclose(scorer(VIEWS), (VIEWS[..., 0].mean((1, 2)) / 255 - 0.2) / 0.5, 1e-4)
    file.write_bytes(b"not a model")
    with pytest.raises(UsageError, match="Cannot read"):
        ScorerSettings(str(file)).open_scorer()


def test_photos_are_read_as_phones_save_them(tmp_path):
    upright, exif = Image.fromarray(VIEWS[0]), Image.Exif()
    exif[0x0112] = 6
    upright.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "IMG 1.PNG", exif=exif)
    upright.convert("RGBA").save(tmp_path / "b.png")
    for junk in ("._b.png", "Thumbs.db"):
        (tmp_path / junk).write_bytes(b"junk")
    assert (read_photos(tmp_path, 32) == VIEWS[[0, 0]]).all()
    (tmp_path / "cut.jpg").write_bytes(b"\xff\xd8")
    with pytest.raises(UsageError, match=r"cut\.jpg"):
        read_photos(tmp_path, 32)


@pytest.mark.slow
def test_likeness_with_a_model_from_a_folder(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"embedding_size": 8, "hidden_sizes": [8], "depths": [1]}
    transformers.ResNetModel(transformers.ResNetConfig(**sizes)).save_pretrained(tmp_path / "net")
    Image.fromarray(VIEWS[0]).save(tmp_path / "photo.png")
    settings = {"photos": str(tmp_path / "photo.png"), "scorer_size": 32}
    scorer = ScorerSettings("likeness", model=str(tmp_path / "net"), **settings).open_scorer()
    itself, black = scorer(np.array([VIEWS[0], 0 * VIEWS[0]]))
    assert itself == pytest.approx(8, abs=1e-4) and black < 7.99
    with pytest.raises(UsageError, match="Cannot load the image model"):
        ScorerSettings("likeness", model=str(tmp_path), **settings).open_scorer()


@pytest.mark.slow
def test_likeness_reads_all_of_a_view_with_a_transformer_that_has_no_class_token(tmp_path):
    """Swin's first token sees only its own corner, in which these two views agree."""
    transformers = pytest.importorskip("transformers")
    transformers.set_seed(0)
    sizes = {"image_size": 32, "embed_dim": 16, "depths": [1], "num_heads": [1], "window_size": 2}
    transformers.SwinModel(transformers.SwinConfig(**sizes)).save_pretrained(tmp_path / "net")
    other = 255 - VIEWS[0]
    other[:8, :8] = VIEWS[0][:8, :8]
    Image.fromarray(VIEWS[0]).save(tmp_path / "photo.png")
    settings = {"photos": str(tmp_path / "photo.png"), "scorer_size": 32}
    scorer = ScorerSettings("likeness", model=str(tmp_path / "net"), **settings).open_scorer()
    itself, unlike = scorer(np.array([VIEWS[0], other]))
    assert itself == pytest.approx(8, abs=1e-4) and unlike < 7
