"""What judges a view: the heuristic, a function, an ONNX model, or likeness to photos."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np

from beliefrl.envs.onnx_models import dtype_of, open_model
from beliefrl.envs.tour.composition import SIDE, Scores, Views, composition, subject
from beliefrl.envs.tour.likeness import likeness
from beliefrl.errors import UsageError
from beliefrl.importing import describe_failure, import_object
from beliefrl.settings.values import Positive, Range

_NETWORK_SIDE = 224
_HEURISTICS = {"composition": composition, "subject": subject}


class Scorer(NamedTuple):
    name: str
    function: Callable[[Views], Any]
    side: int

    def __call__(self, views: Views) -> Scores:
        try:
            scores = np.asarray(self.function(views), float)
        except Exception as error:
            raise UsageError(f"The scorer {self.name} failed: {describe_failure(error)}") from error
        if scores.shape not in ((len(views),), (len(views), 1)):
            raise UsageError(
                f"The scorer {self.name} gave shape {scores.shape} for views of shape "
                f"{views.shape}. It must give one number for each view."
            )
        if not np.isfinite(scores).all():
            raise UsageError(f"The scorer {self.name} gave a score that is not finite.")
        return scores.ravel()


@dataclass(frozen=True)
class ScorerSettings:
    scorer: str = "composition"
    """`subject` or `composition` (heuristics), `likeness` to env.photos, a .onnx file, or
    file.py:name of a function from uint8 RGB views (view, side, side, 3) to their scores."""
    scorer_size: Annotated[int, Range(16, 2048)] | None = None
    """Pixels a side of the scored view. By default 64, or for a network its own size or 224."""
    scorer_mean: tuple[float, ...] = (0.0,)
    """Subtracted from an ONNX model's input, after scaling that to [0, 1]: one value, or three."""
    scorer_std: tuple[Positive, ...] = (1.0,)
    """What that input is then divided by."""
    photos: str | None = None
    """A photo, or a folder of them, for `likeness`."""
    model: str = "facebook/dinov2-small"
    """The image model of `likeness`: a name on Hugging Face, or a folder."""

    def open_scorer(self) -> Scorer:
        """Tries it on two views, so that a bad one is refused at once."""
        name, side = self.scorer, self.scorer_size
        if (name == "likeness") != (self.photos is not None):
            raise UsageError("Give env.scorer = likeness and env.photos together.")
        if name in _HEURISTICS:
            scorer = Scorer(name, _HEURISTICS[name], side or SIDE)
        elif self.photos is not None:
            side = side or _NETWORK_SIDE
            scorer = Scorer(name, likeness(self.model, Path(self.photos), side), side)
        elif name.lower().endswith(".onnx"):
            scorer = self._onnx_scorer()
        elif ":" in name:
            scorer = Scorer(name, import_object(name), side or SIDE)
        else:
            raise UsageError(
                f"Unknown scorer {name!r}. Use subject, composition, likeness, a .onnx file or "
                "file.py:name."
            )
        shape = (2, scorer.side, scorer.side, 3)
        scorer(np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8))
        return scorer

    def _onnx_scorer(self) -> Scorer:
        if not {len(self.scorer_mean), len(self.scorer_std)} <= {1, 3}:
            raise UsageError("env.scorer_mean and env.scorer_std take one value, or three.")
        session = open_model(self.scorer)
        shapes = [given.shape for given in session.get_inputs()]
        if len(shapes) != 1 or len(shapes[0]) != 4 or 3 not in shapes[0][1::2]:
            raise UsageError(
                f"{self.scorer} takes {shapes}. A scorer takes one input, (view, 3, side, side) or "
                "(view, side, side, 3)."
            )
        (given,), (_, first, own_side, _) = session.get_inputs(), shapes[0]

        def score(views: Views) -> Any:
            x: Any = views
            if given.type != "tensor(uint8)":
                x = ((views / 255 - self.scorer_mean) / self.scorer_std).astype(dtype_of(given))
            x = np.ascontiguousarray(np.moveaxis(x, -1, 1) if first == 3 else x)
            # One at a time, since many models fix their batch at one.
            outputs = (session.run(None, {given.name: view[None]})[0] for view in x)
            return [output.ravel() for output in outputs]

        fixed = own_side if isinstance(own_side, int) else _NETWORK_SIDE
        return Scorer(self.scorer, score, self.scorer_size or fixed)
