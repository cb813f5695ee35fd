"""Folders of images, and transforms on (channels, height, width) tensors."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from torch.utils.data import Dataset

from runner_pkg.errors import InputError
from runner_pkg.examples.mnist import Sample, build_transforms
from runner_pkg.registry import DATASETS, TRANSFORMS

SUFFIXES = ('.jpg', '.jpeg', '.png', '.bmp', '.gif', '.webp', '.tif', '.tiff')


def _visible(paths: Iterable[Path]) -> list[Path]:
    return sorted(path for path in paths if not path.name.startswith(('.', '__')))


@DATASETS.register_module()
class ImageFolders(Dataset[Sample]):
    """`data_root/<class>/<image>`. Every fifth image of each class is held out as 'val'.

    If `data_root` has `train` and `val` folders, each of them is laid out so, and is one split.
    """

    def __init__(
        self,
        data_root: str | None,
        split: str = 'train',
        size: int = 56,
        num_classes: int | None = None,
        transforms: Sequence[Any] = (),
    ) -> None:
        root = Path(data_root or '').expanduser()
        if not data_root or not root.is_dir():
            raise InputError(
                f'data_root must be a folder with a folder for each class, not {data_root!r}.'
            )
        divided = (root / 'train').is_dir() and (root / 'val').is_dir()
        folders = _visible((root / 'train' if divided else root).iterdir())
        classes = [folder.name for folder in folders if folder.is_dir()]
        if num_classes is not None and len(classes) > num_classes:
            raise InputError(
                f'{root} has {len(classes)} classes, but num_classes is {num_classes}.'
            )
        self.metainfo = {'classes': classes}
        self.samples: list[tuple[Path, int]] = []
        for label, name in enumerate(classes):
            files = _visible((root / split / name if divided else root / name).rglob('*'))
            images = [path for path in files if path.suffix.lower() in SUFFIXES]
            self.samples += [
                (path, label)
                for index, path in enumerate(images)
                if divided or (index % 5 == 4) == (split == 'val')
            ]
        if not self.samples:
            raise InputError(f"{root} has no image for '{split}': each class needs five or more.")
        self.size, self.transforms = size, build_transforms(transforms)

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> Sample:
        from PIL import Image, ImageOps

        path, label = self.samples[index]
        try:
            with Image.open(path) as file:
                upright = ImageOps.exif_transpose(file).convert('RGB')
        except OSError as error:
            raise InputError(f'{path} cannot be read as an image: {error}') from None
        pixels = np.array(ImageOps.fit(upright, (self.size, self.size)))
        image = torch.from_numpy(pixels).permute(2, 0, 1) / 255
        for transform in self.transforms:
            image = transform(image)
        return image, label


@TRANSFORMS.register_module()
class RandomShift:
    def __init__(self, pixels: int = 2) -> None:
        self.pixels = pixels

    def __call__(self, image: torch.Tensor) -> torch.Tensor:
        shifts = torch.randint(-self.pixels, self.pixels + 1, (2,)).tolist()
        return image.roll(shifts, (1, 2))


@TRANSFORMS.register_module()
class ElasticDistortion:
    """Warps an image along a smooth random field, made at `scale` times its size: costly."""

    def __init__(self, strength: float = 1.0, scale: int = 3, passes: int = 4) -> None:
        self.strength, self.scale, self.passes = strength, scale, passes

    def blur(self, field: Any, reach: int) -> Any:
        """The sum over a square around each point, which wraps at the edges."""
        for axis in (1, 2):
            field = sum(np.roll(field, shift, axis) for shift in range(-reach, reach + 1))
        return field

    def __call__(self, image: torch.Tensor) -> torch.Tensor:
        height, width = image.shape[1:]
        field = np.random.standard_normal((2, height * self.scale, width * self.scale))
        for _ in range(self.passes):
            field = self.blur(field, reach=2 * self.scale)
        field = field[:, :: self.scale, :: self.scale]
        offsets = torch.from_numpy(field / field.std() * self.strength * 2 / width).float()
        grid = functional.affine_grid(torch.eye(2, 3)[None], [1, *image.shape], align_corners=False)
        return functional.grid_sample(
            image[None], grid + offsets.permute(1, 2, 0), align_corners=False
        )[0]
