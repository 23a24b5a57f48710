"""`mpt chat`: a conversation with a trained language model."""

from pathlib import Path

from mpt.data.images.decoding import open_image
from mpt.data.records.kinds import BadRecord, Message
from mpt.data.records.layouts import PLAIN_ALPACA
from mpt.devices.errors import OutOfMemory
from mpt.engine.micro_batch import seed_generators
from mpt.errors import InputError
from mpt.inference.loading import LoadedModel
from mpt.tasks.generation import SHORTENED, UNFINISHED
from mpt.tasks.prediction import REMARK, Sampling
from mpt.tasks.vision_language import VisionLanguage

_WORDING = {
    UNFINISHED: "The answer was cut short. --max-new-tokens sets how long one may be.",
    SHORTENED: "This is too long for the model, which saw only its end.",
}


class ChatSession:
    def __init__(self, loaded: LoadedModel, sampling: Sampling, system: str | None, seed: int) -> None:
        self._loaded, self._sampling = loaded, sampling
        self._model, self._task = loaded.trained.model, loaded.trained.task
        if not self._task.generates:
            raise InputError(
                f"mpt chat needs a model that writes text, and this run's task is {self._task.name}. "
                "mpt predict runs any model on a file."
            )
        if system is not None and not self.has_history:
            raise InputError("--system needs a model that was trained on conversations.")
        self._opening: list[Message] = [] if system is None else [{"role": "system", "content": system}]
        self._turns: list[Message] = []
        self._pictures: list[Path] = []  # for the next turn
        seed_generators(loaded.device, seed)

    @property
    def has_history(self) -> bool:
        """Whether the model sees earlier turns. One that knows no chat template takes each line alone."""
        templated = getattr(self._loaded.trained.tokenizer, "chat_template", None) is not None
        return templated and self._task.trained_on not in ("completion", "instructions")

    @property
    def takes_pictures(self) -> bool:
        return isinstance(self._task, VisionLanguage)

    def reset(self) -> None:
        self._turns, self._pictures = [], []

    def attach(self, picture: Path) -> None:
        """Show the model this picture at the start of the next turn."""
        if not self.takes_pictures:
            raise InputError(f"--image needs the task vision-language, and this run's is {self._task.name}.")
        if not picture.is_file():
            raise InputError(f"{picture}: there is no such image.")
        open_image(picture, str(picture), draft=True)
        self._pictures.append(picture)

    def reply(self, line: str) -> str | None:
        """Answer `line`, through the sampling's `on_text`. Says so if the prompt or the answer was cut."""
        shown = [{"type": "image", "image": picture} for picture in self._pictures]
        content = [*shown, {"type": "text", "text": line}] if shown else line
        turns = [*self._turns, {"role": "user", "content": content}]
        record = {"messages": self._opening + turns} if self.has_history else self._alone(line)
        try:
            with self._loaded.running():
                [prediction] = self._task.predict(self._model, [record], self._sampling)
        except BadRecord as fault:
            raise InputError(f"{fault}.") from None
        except OutOfMemory:
            if not self._turns or not self.has_history:
                raise
            self.reset()
            return "The conversation no longer fits in memory, so it is forgotten. Ask again."
        self._turns = [*turns, {"role": "assistant", "content": prediction["prediction"]}]
        self._pictures = []
        return _WORDING.get(prediction.get(REMARK, ""))

    def _alone(self, line: str) -> dict[str, str]:
        if self._task.trained_on == "instructions":
            return PLAIN_ALPACA.convert({"instruction": line})
        return {"prompt": line}
