"""Rendered tours. They are skipped on a machine that cannot render, unless CI forbids that."""

import gc
import json
import os
from contextlib import closing
from unittest import mock

import av
import jax
import numpy as np
import pytest
import trimesh
from helpers import refusal
from PIL import Image
from screens import SMALL

import beliefrl
from beliefrl.cli.main import main
from beliefrl.deploy.agent import Agent, load_stepwise
from beliefrl.deploy.stepwise import Stepwise
from beliefrl.envs import opengl
from beliefrl.envs.host.vary import Varied
from beliefrl.envs.tour.camera import Camera
from beliefrl.envs.tour.family import SightedTour, Tour, TourEnv
from beliefrl.envs.tour.likeness import read_photos
from beliefrl.envs.tour.planners import PLANNERS
from beliefrl.envs.tour.rooms import Room
from beliefrl.envs.tour.rules import EMPTY_SLOT
from beliefrl.settings.tree import flatten
from beliefrl.store.folder import Folder
from beliefrl.workflows.tour import _rules

EAST, WEST, UP = np.zeros(5), np.array([0, 0, 0, 1.0, 0]), np.array([0, 0, 0, 0, 1.0])
HALL = """<mujoco><visual><headlight ambient=".6 .6 .6"/></visual><worldbody>
  <geom type="plane" size="3 2 .1"/>
  <geom type="box" pos="2.9 0 1.5" size=".1 2 1.5" rgba="1 0 0 1"/>
  <geom type="box" pos="-2.9 0 1.5" size=".1 2 1.5" rgba="0 0 1 1"/>
  <geom type="box" pos="0 0 2.9" size="3 2 .1" rgba="0 1 0 1"/>
</worldbody></mujoco>"""


@pytest.fixture(scope="module")
def backend():
    try:
        return opengl.find_backend()
    except beliefrl.UsageError as error:
        if os.environ.get("BELIEFRL_TEST_EVERYTHING"):
            raise
        pytest.skip(str(error))


def hall(y_up, textured=False):
    """As HALL: red to the east, blue to the west, and a green ceiling."""
    scene = trimesh.Scene()
    for place, size, colour in (
        ((2.9, 0, 1.5), (0.2, 4, 3), (255, 0, 0)),
        ((-2.9, 0, 1.5), (0.2, 4, 3), (0, 0, 255)),
        ((0, 0, 2.9), (6, 4, 0.2), (0, 255, 0)),
    ):
        box = trimesh.creation.box(size).apply_translation(place)
        box.visual.vertex_colors = (*colour, 255)
        if textured:
            # Only the upper half of the texture has the colour.
            image = Image.new("RGB", (8, 8), "white")
            image.paste(colour, (0, 0, 8, 4))
            box.visual = trimesh.visual.TextureVisuals(np.full((8, 2), 0.8), image=image)
        turn = trimesh.transformations.rotation_matrix(-np.pi / 2 * y_up, [1, 0, 0])
        scene.add_geometry(box.apply_transform(turn))
    return scene


@pytest.mark.parametrize(
    ("name", "textured"),
    [("h.xml", False), ("H.OBJ", False), ("h.obj", True), ("h.glb", False), ("h.gltf", True)],
)
def test_a_scene_looks_the_same_from_any_format(tmp_path, backend, name, textured):
    (file := tmp_path / "my café" / name).parent.mkdir()
    if name.endswith("xml"):
        file.write_text(HALL)
    else:
        hall(True, textured).export(str(file), file.suffix[1:].lower())
    scene = Tour(scene=str(file)).studio().own_scene
    np.testing.assert_allclose(scene.bounds, [[-3, -2, 0], [3, 2, 3]], atol=1e-5)
    with closing(Camera(scene, backend, 16)) as camera:
        middles = np.array([camera.look(scene.box.view(x), 16)[8, 8] for x in (EAST, UP, WEST)])
    assert (middles > 100).tolist() == np.eye(3, dtype=bool).tolist()


def eastwards(tour, backend):
    scene = tour.studio().own_scene
    with closing(Camera(scene, backend, 16)) as camera:
        return (camera.look(scene.box.view(EAST), 16)[8, 8] > 100).tolist()


@pytest.mark.parametrize("way", ["vertices", "factor"])
def test_gltf_colours_beside_a_material_are_kept(tmp_path, backend, way):
    scene, red = hall(True), (255, 0, 0, 255)
    for mesh in scene.geometry.values():
        white = Image.new("RGB", (8, 8), "white")
        tinted = {"baseColorTexture": white, "baseColorFactor": red} if way == "factor" else {}
        material = trimesh.visual.material.PBRMaterial(**tinted, metallicFactor=0)
        mesh.visual = trimesh.visual.TextureVisuals(np.full((8, 2), 0.5), material)
        if way == "vertices":
            mesh.visual.vertex_attributes["color"] = np.full((8, 4), red, np.uint8)
    scene.export(file := str(tmp_path / "h.glb"))
    assert eastwards(Tour(scene=file), backend) == [True, False, False]


def test_a_wide_floor_leaves_a_near_wall_in_view(tmp_path, backend):
    (file := tmp_path / "h.xml").write_text(HALL.replace('size="3 2 .1"/>', 'size="90 90 .1"/>'))
    tour = Tour(scene=str(file), box=(2, -1, 1, 2.7, 1, 2))
    assert eastwards(tour, backend) == [True, False, False]


@pytest.mark.parametrize("as_setting", [False, True])
def test_a_scenes_settings_hold_for_that_scene_alone(tmp_path, monkeypatch, as_setting):
    monkeypatch.chdir(tmp_path)
    trained = Tour(scene="flat.glb", up="z", scorer="m.onnx", scorer_mean=(0.5,))
    record = mock.Mock(env_settings=flatten(trained, "env."))

    def asked(scene, scorer):
        changes = {"env.scorer": scorer} | ({"env.scene": scene} if as_setting else {})
        rules = _rules(record, None if as_setting else scene, changes)
        return rules.up, rules.scorer_mean

    assert asked("flat.glb", "m.onnx") == ("z", (0.5,))
    assert asked("other.glb", "other.onnx") == ("auto", (0.0,))


def test_a_photo_of_16_bits_keeps_its_greys(tmp_path):
    Image.fromarray(np.full((8, 8), 100 * 257, np.uint16)).save(tmp_path / "grey.tif")
    assert (read_photos(tmp_path, 4) == 100).all()


def test_a_baseline_tours_an_stl_file_and_gives_poses_in_its_coordinates(tmp_path, backend, capsys):
    hall(y_up=True).export(str(file := tmp_path / "hall.stl"))
    command = f"tour --planner still --scene {file} --env.up y --env.box -1 1 -1 1 2 1 --tours 1"
    command += f" --start 1 1 1 0.5 0 --video gif --size 32 --out {tmp_path}/out --json"
    main([*command.split(), "--env.max-episode-steps", "2"])
    assert json.loads(capsys.readouterr().out)["in_bounds"] == 1
    (flown,) = json.loads((tmp_path / "out" / "poses.json").read_text())["tours"]
    assert flown["frames"][-1] == {"position": [1, 2, -1], "forward": [0, 0, -1], "up": [0, 1, 0]}
    assert Image.open(tmp_path / "out" / "tour-1.gif").size == (32, 32)


@pytest.mark.parametrize(
    ("name", "content", "flags", "message"),
    [
        ("s.xml", None, "", "no scene file"),
        ("s.fbx", "", "", "Use .xml"),
        ("s.xml", "<mujoco><worldbody>", "", "Cannot read the scene"),
        ("s.xml", "<mujoco/>", "", "empty or flat"),
        ("s.obj", "", "", "empty or flat"),
        ("s.obj", "v 0 0 0\nv 1 0 0\nv 0 1 0\nf 1 2 3\n", "", "empty or flat"),
        ("s.glb", "junk", "", "Cannot read the scene"),
        ("s.xml", HALL, "--env.box 2 0 1 4 1 2", "within -3 -2 0 3 2 3"),
        ("s.xml", HALL, "--env.box -2.8 -1 1 2.8 1 2 --env.box-turn 90", "reaches outside"),
        ("s.xml", HALL, "--env.box 0 0 0", "six numbers"),
        ("s.xml", HALL, "--env.scorer beauty", "Unknown scorer"),
        ("s.xml", HALL, "--env.scorer likeness", "env.photos"),
    ],
)
def test_bad_scenes_are_refused_before_training(tmp_path, capsys, name, content, flags, message):
    if content is not None:
        (tmp_path / name).write_text(content)
    command = ("train", "drqv2", "tour", "--out", tmp_path / "run", "--env.scene", tmp_path / name)
    assert message in refusal(capsys, *command, *flags.split())
    assert not (tmp_path / "run").exists()


def test_a_machine_that_cannot_render_is_told_what_to_install(monkeypatch):
    monkeypatch.setattr(opengl, "_works", lambda name: False)
    with pytest.raises(beliefrl.UsageError, match="libosmesa6"):
        opengl.find_backend()


def test_closing_one_mujoco_environment_leaves_the_pictures_of_another(backend, monkeypatch):
    monkeypatch.setenv("MUJOCO_GL", "")
    make = Varied("InvertedPendulum-v5", pixels=True).family().make_env
    with closing(make(())) as kept:
        picture = kept.reset(seed=0)[0]
        with closing(make(())) as other:
            other.reset(seed=1)
        del other
        gc.collect()
        assert picture.std() > 5 and (kept.reset(seed=0)[0] == picture).all()


def test_five_tours_fill_the_slots_and_the_sixth_finds_them_empty(backend):
    with closing(TourEnv(Tour(max_episode_steps=2).studio(), Room(0, False))) as env:
        ends = []
        for number in range(7):
            rows = env.reset(seed=None if number else 0)[0]["exclusions"][:, :5]
            filled = ends[5 * (number // 5) :]
            np.testing.assert_allclose(rows, [*filled, *[[EMPTY_SLOT] * 5] * 4][:4], atol=1e-6)
            steps = [env.step(np.full(5, 0.3)) for _ in range(2)]
            assert [step[2] for step in steps] == [False, True]
            ends.append(steps[-1][0]["pose"])


def test_held_out_rooms_are_others_and_every_room_repeats(backend):
    studio, views = Tour().studio(), []
    with closing(TourEnv(studio, Room(0, False))) as env:
        for room in (Room(1, False), Room(1, True), Room(1, False)):
            env.set_task(room)
            views.append(env.reset(seed=0, options={"start": [-1, -1, 0, 0.25, -0.1]})[0]["image"])
    assert (views[0] == views[2]).all() and np.abs(views[0] - views[1].astype(int)).mean() > 10
    family, rng = Tour().family(), np.random.default_rng(0)
    assert family.sample_test_task(rng).held_out and not family.sample_task(rng).held_out


def test_the_first_rooms_stay_as_they_were_released():
    model = Room(3, held_out=True).scene().model
    assert (len(model.mesh_vert), int(model.tex_data.sum())) == (3366, 24_695_097)
    assert np.abs(model.mesh_vert).sum() == pytest.approx(12533.94, abs=0.1)
    assert (Tour().rooms, Tour().scorer) == ("furnished", "composition")


def test_sparse_rooms_score_furniture_and_not_floor(backend):
    level, down = [], []
    with closing(TourEnv(SightedTour().studio(), Room(0, True, "sparse"))) as env:
        for number in range(4):
            env.set_task(Room(number, True, "sparse"))
            for scores, pitch in ((level, -0.15), (down, -1)):
                for yaw in np.linspace(-1, 1, 16, endpoint=False):
                    env.reset(options={"start": [0, 0, 0, yaw, pitch]})
                    scores.append(env.step(np.zeros(5))[-1]["score"])
    level = np.reshape(level, (4, 16))
    assert max(down) < 0.1 and np.median(level) < 1 and level.max(axis=1).min() > 1.5
    assert len(set(level.argmax(axis=1))) > 2


@pytest.mark.parametrize("planner", ["cma", "mpc"])
def test_planners_keep_to_their_budget_and_find_good_actions(backend, monkeypatch, planner):
    with closing(TourEnv(Tour(smoothness="none").studio(), Room(0, False))) as env:
        env.reset(seed=0)
        tried = []

        def eastwards(flight, action):
            tried.append(moved := env.rules.moved(flight, action))
            return moved, moved.pose[0]

        monkeypatch.setattr(env, "tried", eastwards)
        rng = np.random.default_rng(0)
        assert np.mean([PLANNERS[planner](env, 300, rng)[0] for _ in range(4)]) > 0.5
        assert 4 * 250 <= len(tried) <= 4 * 300


def test_from_training_to_films(tmp_path, backend, capsys):
    settings = SMALL | {"env.max_episode_steps": 4, "env.view_size": 16, "env.scorer_size": 16}
    settings |= {"run.frames": 160, "run.evaluations": 1, "run.workers": 2, "pixels.channels": 4}
    run = beliefrl.train("drqv2", "tour", out=tmp_path / "run", config=settings, progress=False)
    flown = beliefrl.tour(run, tours=2, size=33)
    assert flown.path == run.path / "tours" / "1" and len(flown.returns) == 2
    first, second = json.loads((flown.path / "poses.json").read_text())["tours"]
    assert first["steps"][0] == second["steps"][0] and first["steps"] != second["steps"]
    with av.open(flown.path / "tour-2.mp4") as video:
        assert len(list(video.decode(video=0))) == len(second["frames"]) == 41
    assert all(np.std(Image.open(flown.path / x)) > 10 for x in ("sheet.png", "plan.png"))
    assert "what the agent observes" in refusal(capsys, "tour", run.path, "--env.window", "mean")
    practice = {"adapt.trials": 2, "adapt.new_updates": 2, "adapt.old_updates": 1}
    practice |= {"adapt.validation_trials": 0}
    adapted = beliefrl.tour(run, tours=2, video="none", adapt=True, config=practice)
    assert adapted.unadapted == flown.returns and "not adapted" in str(adapted)
    # Of two agents, only the better one's tours are kept, whichever is called the adapted one.
    policies = [load_stepwise(run.path, "last", None).policy]
    policies.append(jax.tree.map(lambda x: x * 0.5 if x.dtype == np.float32 else x, policies[0]))
    kept = []
    for original, other in (policies, policies[::-1]):
        agent = Agent(Stepwise(original, Folder(run).read_record().spec), None)
        with (
            mock.patch("beliefrl.workflows.tour.load", return_value=agent),
            mock.patch("beliefrl.workflows.tour.adapted_to", return_value=(other, 1.0, True)),
        ):
            found = beliefrl.tour(run, tours=2, video="none", adapt=True)
        was_adapted = json.loads((found.path / "poses.json").read_text())["adapted"]
        kept.append((sum(found.returns), was_adapted))
    assert kept[0][0] == kept[1][0] >= sum(flown.returns) and kept[0][1] != kept[1][1]
    assert "without --adapt" in refusal(capsys, "tour", run.path, "--adapt.trials", 2)
    assert "Leave out planner" in refusal(capsys, "tour", run.path, "--adapt", "--planner", "cma")
    assert "choose a baseline" in refusal(capsys, "tour")


def test_a_pretrained_model_prefers_views_like_the_photo(tmp_path, backend):
    pytest.importorskip("transformers")
    if not os.environ.get("BELIEFRL_TEST_EVERYTHING"):
        pytest.skip("It downloads facebook/dinov2-small.")
    across, scene = np.array([-1, -1, 0, 0.25, -0.15]), Room(0, False).scene()
    with closing(Camera(scene, backend, 224)) as camera:
        photo, near, ceiling = (
            camera.look(scene.box.view(x), 224) for x in (across, 0.85 * across, UP)
        )
    Image.fromarray(photo).save(tmp_path / "room.jpg")
    scores = Tour(scorer="likeness", photos=str(tmp_path)).open_scorer()(np.array([near, ceiling]))
    assert scores[0] > 5 and scores[1] < 3
