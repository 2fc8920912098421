"""An original VirTex state dict repeats each shared tensor under all its names; ours does not."""

from pathlib import Path

import torch

from capsight.errors import CapsightError
from capsight.models.backbones.base import State
from capsight.models.network import Network
from capsight.models.weights import distinct_weights

_SHARED_BY_BOTH_DIRECTIONS = ("textual.visual_projection.", "textual.embedding.", "textual.output.")
_OUTPUT, WORDS = "textual.output.weight", "textual.embedding.words.weight"


def _second_names(network: Network) -> dict[str, str]:
    """Each repeated name, with the name that we store its tensor under."""
    ours = distinct_weights(network)
    names = {_OUTPUT: WORDS} if WORDS in ours else {}
    if any(name.startswith("backward_textual.") for name in ours):
        shared = [name for name in (*ours, *names) if name.startswith(_SHARED_BY_BOTH_DIRECTIONS)]
        names |= {f"backward_{name}": names.get(name, name) for name in shared}
    return names


def to_original(network: Network) -> State:
    state = {name: tensor.contiguous() for name, tensor in distinct_weights(network).items()}
    return state | {second: state[first] for second, first in _second_names(network).items()}


def check_shared(network: Network, state: State, source: Path) -> None:
    for second, first in _second_names(network).items():
        if not torch.equal(state[second], state[first]):
            raise CapsightError(
                f"{source}: {second} differs from {first}, but VirTex shares the two. "
                "This is not a checkpoint of that architecture."
            )
