"""`Chat`, a conversation that keeps its messages and the model's cache."""

from __future__ import annotations

from .data import Answer, Message
from .errors import BadFile, BadModel
from .generating.loop import Memory
from .network import Network
from .pipeline import Pipeline
from .steps.chat import ChatTemplate
from .text_stream import TextStream


class Chat:
    """Answers one message after another. `Predictor.chat` makes one."""

    def __init__(self, pipeline: Pipeline, network: Network) -> None:
        template = next((s for s in pipeline.steps if isinstance(s, ChatTemplate)), None)
        if template is None:
            raise BadModel(
                "The file has no chat template. Give it a --text, or if the model has one, export "
                "it again."
            )
        if template.raw:
            raise BadModel("A chat needs the template. Drop --raw.")
        self._pipeline, self._network, self._memory = pipeline, network, Memory()
        self.messages: list[Message] = []
        """The turns so far. They may be edited: the model reads again only what has changed."""

    def __call__(self, text: str) -> Answer:
        """Return the answer to the user's next message, and add both to `messages`."""
        return self.generate(text).answer()

    def generate(self, text: str) -> TextStream:
        """Do the same piece by piece. An answer that is not read to its end adds no messages."""
        if not isinstance(text, str):
            raise BadFile("A chat takes one text at a time. Put earlier turns into its messages.")
        message = {"role": "user", "content": text}
        data = self._pipeline.prepare([*self.messages, message], network=self._network)
        data.memory = self._memory

        def remember(answer: Answer) -> None:
            self.messages += [message, {"role": "assistant", "content": answer["text"]}]

        return TextStream(self._pipeline, self._network, data, remember)
