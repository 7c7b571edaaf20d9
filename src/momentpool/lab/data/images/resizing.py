"""Resizing and center cropping to a model's input size."""

from typing import NamedTuple

from PIL import Image


class Resizing(NamedTuple):
    """Resize settings. The defaults stretch the entire image; a pretrained model uses timm's evaluation transform.

    Model headers store the field names, and pickles also store this module's path.

    Attributes:
        interpolation: Name of a Pillow resampling filter, in lowercase.
        crop_fraction: Fraction of each side that the center crop keeps (timm's `crop_pct`).
        keeps_aspect_ratio: Whether to scale both sides equally and crop the longer one, instead of stretching.
    """

    interpolation: str = "bilinear"
    crop_fraction: float = 1.0
    keeps_aspect_ratio: bool = False

    def __str__(self) -> str:
        method = f"Pillow's antialiased {self.interpolation} filter"
        if self.crop_fraction >= 1 and not self.keeps_aspect_ratio:
            return f"resize it to the input's height and width without cropping ({method})"
        sides = "its shorter side" if self.keeps_aspect_ratio else "both sides"
        return f"resize {sides} to the input's size / {self.crop_fraction:g}, rounded down ({method}), crop the center"

    def apply(self, image: Image.Image, width: int, height: int) -> Image.Image:
        """Return `image` resized and cropped to `width` by `height` pixels."""
        fraction = min(self.crop_fraction, 1)
        scaled_width = int(width / fraction)
        scaled_height = int(height / fraction)
        if self.keeps_aspect_ratio:
            if image.width * scaled_height > image.height * scaled_width:
                scaled_width = scaled_height * image.width // image.height
            else:
                scaled_height = scaled_width * image.height // image.width
        resample = Image.Resampling[self.interpolation.upper()]
        left = round((scaled_width - width) / 2)
        top = round((scaled_height - height) / 2)
        # The box is the crop in the source's coordinates, so a long, thin image is never upscaled in full.
        x_scale = image.width / scaled_width
        y_scale = image.height / scaled_height
        right = min((left + width) * x_scale, image.width)
        bottom = min((top + height) * y_scale, image.height)
        return image.resize((width, height), resample, box=(left * x_scale, top * y_scale, right, bottom))


STRETCH = Resizing()
