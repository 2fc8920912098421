"""The stage `pretrain`."""

from capsight.steps.pretrain.stage import run

__all__ = ["run"]
