"""How images reach the backbone."""

from typing import Literal, Self

from pydantic import model_validator

from capsight.config.base import Count, Section, setting

EvalTransform = Literal["smallest_resize", "center_crop", "global_resize", "normalize"]
Transform = Literal[
    "random_resized_crop", "padded_crop", "horizontal_flip", "color_jitter", EvalTransform
]
_MAKE_A_SQUARE = {"random_resized_crop", "padded_crop", "center_crop", "global_resize"}
_ON_DEVICE = {"horizontal_flip", "color_jitter", "normalize"}


def check_transforms(key: str, names: tuple[str, ...]) -> None:
    if not _MAKE_A_SQUARE & set(names):
        raise ValueError(f"{key} must make images square. Add center_crop or global_resize")
    if "normalize" in names[:-1]:
        raise ValueError(f"normalize must come last in {key}")


class ImagesConfig(Section):
    resolution: int = setting(224, "side of the square that the backbone sees, in pixels", ge=16)
    start_resolution: int | None = setting(
        None, "progressive resizing: start training at this size", ge=16
    )
    rise_share: float = setting(0.75, "share of the steps over which the size rises", gt=0, le=1)
    train_transforms: tuple[Transform, ...] = setting(
        (
            "random_resized_crop",
            "horizontal_flip",
            "color_jitter",
            "normalize",
        ),
        "augmentation, in order",
    )
    eval_transforms: tuple[EvalTransform, ...] = setting(
        ("smallest_resize", "center_crop", "normalize"),
        "preprocessing for evaluation and inference",
    )
    min_crop_area: float = setting(
        0.2, "smallest share of the image in random_resized_crop", gt=0, le=1
    )
    crop_padding: Count = setting(4, "pixels that padded_crop adds on each side")
    resize_to: Count | None = setting(None, "shorter side after smallest_resize; null: resolution")
    statistics: Literal["imagenet", "bgr_128", "per_pixel"] = setting(
        "imagenet", "mean and std for normalize: imagenet, bgr_128 or per_pixel"
    )

    decode_on_device: bool = setting(False, "decode and crop training JPEGs on the GPU")

    @model_validator(mode="after")
    def _lists_give_equal_squares(self) -> Self:
        for key in ("train_transforms", "eval_transforms"):
            check_transforms(key, getattr(self, key))
        if ("normalize" in self.train_transforms) != ("normalize" in self.eval_transforms):
            raise ValueError("put normalize in both lists of transforms, or in neither")
        if self.statistics != "imagenet" and "normalize" not in self.eval_transforms:
            raise ValueError("statistics has no effect without normalize. Add that transform")
        first, *rest = self.train_transforms
        if self.decode_on_device and (
            first != "random_resized_crop" or sorted(rest) != sorted(_ON_DEVICE & set(rest))
        ):
            raise ValueError(
                "decode_on_device takes random_resized_crop, then only horizontal_flip, "
                "color_jitter and normalize. Change train_transforms, or turn it off"
            )
        if self.start_resolution and self.start_resolution >= self.resolution:
            raise ValueError("start_resolution must be below resolution. Lower or unset it")
        return self

    def at(self, resolution: int) -> Self:
        resize_to = self.resize_to and round(self.resize_to * resolution / self.resolution)
        return self.model_copy(update={"resolution": resolution, "resize_to": resize_to})
