"""The parameters of actions.

An action is a function or method whose parameters are annotated with their help. Its command's
flags, its flow's parameters and its page in the manual all follow from that signature.
"""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from typing import (
    Annotated,
    Any,
    Literal,
    NamedTuple,
    TypedDict,
    Unpack,
    cast,
    get_args,
    get_origin,
)

PathLike = str | os.PathLike[str]
Overrides = Mapping[str, Any]
"""Values by their key in params.yaml, dotted or nested."""

DATASET = "a file, a folder, a zip, a pattern such as 'part-{000..099}.tar', or a URL"
ModelName = Annotated[PathLike, "a bundle folder, models:/NAME@ALIAS, or hf:OWNER/NAME"]
ImageFiles = Annotated[PathLike, "image files and folders"]
ImageSource = Annotated[PathLike, f"images or a dataset: {DATASET}"]
Device = Annotated[Literal["auto", "cpu", "cuda"], "auto is a GPU if there is one"]
ExportFormat = Literal["torchvision", "detectron2", "virtex", "onnx", "hf"]
BatchSize = Annotated[int, "images per batch"]
OnRay = Annotated[bool | str, "run on the Ray cluster at RAY_ADDRESS, or on a local one"]
Cache = Annotated[PathLike | None, "where to cache prepared data and features"]
Page = Annotated[PathLike | None, "the HTML report to write"]
Templates = Annotated[
    Sequence[str], "a label's prompt; default: 'a photo of a {}.'; several are averaged"
]
DataSettings = Annotated[Overrides | None, "set a data parameter, such as data.format=csv"]
SweepFile = Annotated[
    PathLike, "a sweep file, or: objectives, widths, depths, backbones, data_efficiency"
]
Jobs = Annotated[int, "trials at a time"]
Budget = Annotated[str | None, "try dearer recipes for this long, such as 30m, and keep the best"]
RunOverrides = Annotated[Overrides | None, "override a parameter for this run only"]


class Decoding(TypedDict, total=False):
    beam_size: Annotated[int | None, "beams; default: 5"]
    nucleus_size: Annotated[float | None, "sample with this top-p instead, such as 0.9"]
    seed: Annotated[int | None, "random seed of the sampling"]
    prompt: Annotated[str | None, "the captions' first words"]
    max_steps: Annotated[int | None, "most tokens to write"]


_AS_JSON: dict[Any, Any] = {
    PathLike: str,
    PathLike | None: str | None,
    Sequence[str]: list[str],
    Overrides | None: dict[str, Any] | None,
    bool | str: bool,
}


class ActionParameter(NamedTuple):
    name: str
    type: Any
    """The plain type in which a command line or a JSON document gives it."""
    help: str
    default: Any
    kind: Any
    """One of the kinds of `inspect.Parameter`."""

    def annotated(self, metadata: object) -> inspect.Parameter:
        annotation = cast(Any, Annotated)[self.type, metadata]
        return inspect.Parameter(self.name, self.kind, default=self.default, annotation=annotation)


def parameters_of(action: Callable[..., Any]) -> list[ActionParameter]:
    """The parameters that have help. The keys of `**decoding` count as keywords."""
    found = []
    for given in inspect.signature(action).parameters.values():
        entries = {given.name: (given.annotation, given.default, given.kind)}
        if get_origin(given.annotation) is Unpack:
            keys = get_args(given.annotation)[0].__annotations__
            entries = {name: (hint, None, given.KEYWORD_ONLY) for name, hint in keys.items()}
        for name, (hint, default, kind) in entries.items():
            if get_origin(hint) is Annotated:
                plain, *_, help_text = get_args(hint)
                found.append(
                    ActionParameter(name, _AS_JSON.get(plain, plain), help_text, default, kind)
                )
    return found


def call(action: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
    """Calls an action with arguments by name, also for its `*models` or `*images`."""
    keywords, ordered = dict(arguments), list[Any]()
    for parameter in parameters_of(action):
        if parameter.kind is inspect.Parameter.VAR_POSITIONAL:
            ordered += keywords.pop(parameter.name, None) or ()
        elif parameter.kind is not inspect.Parameter.KEYWORD_ONLY:
            ordered.append(keywords.pop(parameter.name, parameter.default))
    return action(*ordered, **keywords)


def as_tuple(names: str | Sequence[str]) -> tuple[str, ...]:
    """One name may be given bare."""
    return (names,) if isinstance(names, str) else tuple(names)
