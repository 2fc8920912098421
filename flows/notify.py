"""The notify flow. A trigger in prefect.yaml can run a deployment, but cannot use a block."""

import prefect.blocks.notifications  # noqa: F401  (`Block.load` finds only imported kinds)
from prefect import flow
from prefect.blocks.abstract import NotificationBlock
from prefect.blocks.core import Block

from capsight.errors import CapsightError, TransientError
from capsight.flows.support import Retries, fail_on_user_error, run_task
from capsight.utils.secrets import without_secrets
from capsight.utils.terminal import Report


@flow(name="notify-flow", persist_result=False)
@fail_on_user_error
def notify_flow(
    block: str, subject: str = "capsight", body: str = "A test.", retries: Retries = 3
) -> None:
    """Sends a message through a notification block.

    Args:
        block: Its kind and name, such as slack-webhook/capsight.
        subject: The message's title.
        body: Its text.
        retries: After the receiver has failed.
    """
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
    title, text = (without_secrets(own).replace("{{", "{ { ") for own in (subject, body))

    def send(_: Report) -> None:
        try:
            with receiver.raise_on_failure():
                receiver.notify(text, title)  # type: ignore[unused-coroutine]
        except Exception as error:  # Each kind has its own, whose text may hold a secret URL.
            raise TransientError(
                f"{block} did not take the message ({type(error).__name__}). Check its settings."
            ) from None

    run_task("notify", send, retries)
