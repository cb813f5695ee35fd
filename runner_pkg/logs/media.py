"""What `log_image` and `log_table` take, and the files that they become."""

import io
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import orjson
import torch
from PIL import Image

from runner_pkg.errors import InputError
from runner_pkg.files import jsonable
from runner_pkg.logs.sinks.base import TABLE_FORMAT, MediaKind
from runner_pkg.logs.stored import encodable

_CHANNELS = (1, 3, 4)
_MOST_PIXELS = 1 << 26


def pixels_of(image: Any, value_range: tuple[float, float] | None) -> torch.Tensor:
    """A batch of images as bytes, with the channels last. It stays on its device."""
    if hasattr(image, 'savefig'):
        file = io.BytesIO()
        image.savefig(file, format='png')
        image = Image.open(file)
    if isinstance(image, Image.Image):
        image = np.asarray(image.convert('RGBA' if image.has_transparency_data else 'RGB'))
    if isinstance(image, list | tuple) and image:
        parts = [pixels_of(part, value_range) for part in image]
        if len({part.shape[1:] for part in parts}) > 1:
            raise InputError('log_image: the images of a list must have one size.')
        return torch.cat(parts)
    if not isinstance(image, torch.Tensor | np.ndarray) or image.ndim not in (2, 3, 4):
        shape = f' of shape {tuple(image.shape)}' if hasattr(image, 'shape') else ''
        raise InputError(
            'log_image takes a tensor or an array of 2 to 4 axes, a PIL image, a figure or a list '
            f'of them, not a {type(image).__name__}{shape}.'
        )
    pixels = _channels_last(image)
    if not 0 < pixels[..., 0].numel() <= _MOST_PIXELS:
        raise InputError(f'log_image takes from 1 to {_MOST_PIXELS:,} pixels, not {pixels.shape}.')
    is_a_share = pixels.is_floating_point() or pixels.dtype == torch.bool
    low, high = value_range or (0, 1 if is_a_share else 255)
    scaled = (pixels.float() - low) * (255 / (high - low))
    return scaled.nan_to_num().clamp(0, 255).round().to(torch.uint8)


def _channels_last(image: Any) -> torch.Tensor:
    """Where either axis could be the channels, a tensor has them first and an array last."""
    is_tensor = isinstance(image, torch.Tensor)
    pixels: torch.Tensor = image.detach() if is_tensor else torch.from_numpy(np.array(image))
    if pixels.ndim == 2:
        return pixels[None, :, :, None]
    pixels = pixels[None] if pixels.ndim == 3 else pixels
    fits_first, fits_last = pixels.shape[1] in _CHANNELS, pixels.shape[3] in _CHANNELS
    if not (fits_first or fits_last):
        raise InputError(
            f'log_image: an image of shape {tuple(image.shape)} has no axis of 1, 3 or 4 channels. '
            'For a batch of grey images, give images[:, None].'
        )
    return pixels.permute(0, 2, 3, 1) if fits_first and (is_tensor or not fits_last) else pixels


def table_of(rows: Any, columns: Sequence[str] | None) -> dict[str, Any]:
    if hasattr(rows, 'columns') and hasattr(rows, 'to_dict'):  # pandas
        has_names = any(rows.index.names) or rows.index.dtype.kind not in 'iu'
        rows = (rows.reset_index() if has_names else rows).to_dict('list')
    if isinstance(rows, Mapping) and any(
        isinstance(cell, str | int | float) for cell in rows.values()
    ):
        rows = [rows]
    if isinstance(rows, Mapping):
        columns = list(columns or rows)
        if len({len(rows[name]) for name in columns}) > 1:
            raise InputError('log_table: its columns differ in length.')
        rows = zip(*(rows[name] for name in columns), strict=True)
    rows = list(rows)
    if rows and all(isinstance(row, Mapping) for row in rows):
        columns = list(columns or dict.fromkeys(name for row in rows for name in row))
        rows = [[row.get(name) for name in columns] for row in rows]
    if rows and (columns is None or any(len(row) != len(columns) for row in rows)):
        raise InputError(
            'log_table takes a list of dicts, a dict of columns, or rows with a cell for each of '
            'columns=[...].'
        )
    cells = [[_own(cell) for cell in row] for row in rows]
    return {'format': TABLE_FORMAT, 'columns': list(map(str, columns or ())), 'rows': cells}


def _own(cell: Any) -> Any:
    if isinstance(cell, torch.Tensor):
        return cell.detach().clone()
    return encodable(cell) if isinstance(cell, str) else cell


def encoded(kind: MediaKind, content: Any) -> tuple[str, bytes]:
    """A file's suffix and its bytes. `content` is on the host."""
    if kind == 'text':
        return '.txt', encodable(content).encode()
    if kind == 'table':
        options = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NON_STR_KEYS
        return '.json', orjson.dumps(content, jsonable, options)
    file = io.BytesIO()
    Image.fromarray(_grid(content).squeeze(2).numpy()).save(file, 'PNG')
    return '.png', file.getvalue()


def _grid(images: torch.Tensor) -> torch.Tensor:
    count, height, width, channels = images.shape
    across = math.ceil(math.sqrt(count))
    filled = torch.cat([images, images.new_zeros(-count % across, height, width, channels)])
    rows = filled.view(-1, across, height, width, channels).transpose(1, 2)
    return rows.reshape(-1, across * width, channels)
