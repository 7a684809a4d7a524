"""How much a view resembles the user's photos, to a pretrained image model."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from beliefrl.envs.tour.composition import BEST, Scores, Views
from beliefrl.errors import UsageError
from beliefrl.importing import describe_failure, import_extra

_EXTRA, _BATCH = "likeness", 8
_PHOTOS = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff")
_IMAGENET = {"image_mean": (0.485, 0.456, 0.406), "image_std": (0.229, 0.224, 0.225)}


def likeness(model: str, photos: Path, side: int) -> Callable[[Views], Scores]:
    """8 times the cosine between a view's features and the nearest photo's, and at least 0."""
    pictures = read_photos(photos, side)
    features = _features(model)
    batches = (pictures[at : at + _BATCH] for at in range(0, len(pictures), _BATCH))
    try:
        known = np.concatenate([features(batch) for batch in batches])
    except Exception as error:
        raise UsageError(f"{model} cannot read images: {describe_failure(error)}") from error
    return lambda views: BEST * (features(views) @ known.T).max(axis=1).clip(0, 1)


def read_photos(place: Path, side: int) -> Views:
    """Upright, and cut to their middle squares."""
    files = [place] if place.is_file() else []
    if place.is_dir():
        files = [x for x in sorted(place.iterdir()) if x.suffix.lower() in _PHOTOS]
        files = [x for x in files if not x.name.startswith(".")]
    if not files:
        raise UsageError(f"There are no photos ({', '.join(_PHOTOS)}) at {place}.")
    pictures = []
    for file in files:
        try:
            with Image.open(file) as image:
                upright = ImageOps.exif_transpose(image)
                if upright.mode.startswith("I;16"):
                    # Pillow's own conversion would clip it to white.
                    upright = Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
                upright = upright.convert("RGB")
        except (OSError, Image.DecompressionBombError) as error:
            raise UsageError(f"Cannot read the photo {file}: {error}") from error
        pictures.append(np.asarray(ImageOps.fit(upright, (side, side))))
    return np.array(pictures)


def _features(name: str) -> Callable[[Views], Any]:
    torch, transformers = (import_extra(module, _EXTRA) for module in ("torch", "transformers"))
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        # Neither its code nor a pickle is ever run.
        model = transformers.AutoModel.from_pretrained(
            name, trust_remote_code=False, use_safetensors=True
        )
    except Exception as error:
        raise UsageError(
            f"Cannot load the image model {name}: {describe_failure(error)}"
        ) from error
    try:
        scales = _IMAGENET | transformers.ImageProcessingMixin.get_image_processor_dict(name)[0]
    except OSError:
        scales = _IMAGENET
    model = getattr(model, "vision_model", model).float().eval()
    names = " ".join(name for name, _ in model.named_parameters())
    has_class_token = "cls_token" in names or "class_embedding" in names

    def features(views: Views) -> Any:
        x = (views / 255 - scales["image_mean"]) / scales["image_std"]
        with torch.inference_mode():
            pixels = torch.from_numpy(np.moveaxis(x, -1, 1).astype(np.float32))
            hidden = model(pixel_values=pixels).last_hidden_state.numpy()
        # The class token, or else the mean over places.
        if hidden.ndim == 4:
            pooled = hidden.mean(axis=(2, 3))
        else:
            pooled = hidden[:, 0] if has_class_token else hidden.mean(axis=1)
        return pooled / np.linalg.norm(pooled, axis=1, keepdims=True)

    return features
