"""The notify flow. A trigger in prefect.yaml can run a deployment, but cannot use a block."""

from typing import Annotated

import prefect.blocks.notifications  # noqa: F401  (`Block.load` finds only imported kinds)
from prefect.blocks.abstract import NotificationBlock
from prefect.blocks.core import Block

from capsight.errors import CapsightError, TransientError
from capsight.flows.actions import described_flow
from capsight.flows.support import Retries, run_task
from capsight.utils.secrets import without_secrets
from capsight.utils.terminal import Report


@described_flow("notify")
def notify_flow(
    block: Annotated[str, "the block's kind and name, such as slack-webhook/capsight"],
    subject: Annotated[str, "the message's title"] = "capsight",
    body: Annotated[str, "its text"] = "A test.",
    retries: Retries = 3,
) -> None:
    """Sends a message through a notification block."""
    try:
        receiver = Block.load(block)
    except (ValueError, KeyError):
        receiver = None
    if not isinstance(receiver, NotificationBlock):
        raise CapsightError(
            f"There is no notification block {block}. Add one under Blocks in Prefect's UI, and "
            "give its kind and name in prefect.yaml, as in slack-webhook/capsight."
        )
    # A webhook's block would fill in its secrets wherever a message names them in braces.
    title, text = (without_secrets(part).replace("{{", "{ { ") for part in (subject, body))

    def send(_: Report) -> None:
        try:
            with receiver.raise_on_failure():
                receiver.notify(text, title)  # type: ignore[unused-coroutine]
        except Exception as error:  # Each kind has its own, whose text may hold a secret URL.
            raise TransientError(
                f"{block} did not take the message ({type(error).__name__}). Check its settings."
            ) from None

    run_task("notify", send, retries)
