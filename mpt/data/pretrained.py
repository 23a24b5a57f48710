"""A Hugging Face model's config and tokenizer, at one fixed revision. Data and model both need them."""

import contextlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from mpt.config import Config
from mpt.errors import InputError, MptError
from mpt.extras import require


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Without transformers' bars and load report, which every worker would print. Notes say what matters."""
    from transformers.utils import logging

    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


@dataclass(frozen=True)
class Pretrained:
    name: str
    revision: str | None  # the hub's commit; None for a folder
    trust_remote_code: bool

    @classmethod
    def find(cls, name: str, revision: str | None, trust_remote_code: bool) -> "Pretrained":
        require("transformers", "hf", "model.hf")
        if Path(name).is_dir():
            if revision is not None:
                raise InputError(f"model.revision picks a version on the hub, but {name} is a folder.")
            if not (Path(name) / "config.json").is_file():
                raise InputError(f"model.hf: {name} has no config.json. Give a folder from save_pretrained.")
            return cls(name, None, trust_remote_code)
        return cls(name, _commit_of(name, revision), trust_remote_code)

    @property
    def options(self) -> dict[str, Any]:
        """For every `from_pretrained`. Left unset, trust_remote_code would ask on the terminal."""
        return {"revision": self.revision, "trust_remote_code": self.trust_remote_code}

    @cached_property
    def config(self) -> Any:
        from transformers import AutoConfig

        with self.loading("config"):
            return AutoConfig.from_pretrained(self.name, **self.options)

    @cached_property
    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        with self.loading("tokenizer"):
            tokenizer = AutoTokenizer.from_pretrained(self.name, **self.options)
            # Without its files a tokenizer still loads, knowing nothing but its special tokens.
            if len(tokenizer) <= len(set(tokenizer.all_special_ids)):
                raise ValueError("it has no vocabulary. Save the tokenizer beside the model")
        if tokenizer.pad_token is None and tokenizer.eos_token is not None:
            tokenizer.pad_token = tokenizer.eos_token
        return tokenizer

    @cached_property
    def pad_id(self) -> int:
        """The config's own, since a classifier finds the last real token by it."""
        own = getattr(self.config, "pad_token_id", None)
        if own is not None and own >= 0:
            return own
        with contextlib.suppress(InputError):
            return self.tokenizer.pad_token_id or 0
        return 0

    @property
    def class_names(self) -> list[str]:
        return [name for _, name in sorted((self.config.id2label or {}).items())]

    @cached_property
    def image_processor(self) -> Any:
        require("PIL", "hf", "an image model")
        from transformers import AutoImageProcessor

        with self.loading("image processor"), quietly():  # or it asks for torchvision, which mpt does without
            return AutoImageProcessor.from_pretrained(self.name, **self.options)

    @property
    def is_encoder_decoder(self) -> bool:
        return getattr(self.config, "is_encoder_decoder", False)

    def loads_as(self, auto_class: str) -> bool:
        """Whether transformers, or the model's own code, has such a head for it."""
        import transformers

        known = getattr(transformers, auto_class)._model_mapping
        configs = (self.config, self.config.get_text_config())
        return auto_class in getattr(self.config, "auto_map", {}) or any(type(c) in known for c in configs)

    def file(self, name: str) -> Path | None:
        """One of the model's files, downloaded if need be, or None if it has none of that name."""
        from transformers.utils import cached_file

        with self.loading(name):
            file = cached_file(
                self.name, name, revision=self.revision, _raise_exceptions_for_missing_entries=False
            )
        return Path(file) if file else None

    def read_json(self, name: str) -> Any:
        with self.loading(name):
            return (file := self.file(name)) and json.loads(file.read_bytes())

    @contextlib.contextmanager
    def loading(self, part: str) -> Iterator[None]:
        try:
            yield
        except (MptError, MemoryError):
            raise
        except Exception as error:
            if "trust_remote_code" in str(error):
                raise InputError(
                    f"model.hf: {self.name} comes with Python code of its own. "
                    "Read that code, then set model.trust_remote_code: true to run it."
                ) from None
            reason = str(error).strip().partition("\n")[0].strip() or type(error).__name__
            if reason.endswith(":"):  # a list follows
                reason = " ".join(str(error).split())
            lacks_files = part == "tokenizer" or (part != "config" and isinstance(error, OSError))
            if lacks_files and Path(self.name).is_dir() and os.listdir(self.name) == ["config.json"]:
                reason = (
                    "the folder has only config.json, which is enough for `mpt plan`. To train, name a "
                    "model on the hub, or a folder that has the weights and the tokenizer."
                )
            raise InputError(f"model.hf: cannot load the {part} of {self.name}: {reason}") from None


def find_pretrained(config: Config) -> Pretrained | None:
    """What `model.hf` names, with `data.chat_template` in its tokenizer."""
    model, template = config.model, config.data.chat_template
    if model.hf is None:
        return None
    pretrained = Pretrained.find(model.hf, model.revision, model.trust_remote_code)
    if template is not None:
        pretrained.tokenizer.chat_template = (
            template if "{" in template else _read_template(config.workdir / template)
        )
    return pretrained


def _read_template(file: Path) -> str:
    try:
        return file.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"data.chat_template is neither a Jinja template nor a readable file: {error}"
        ) from None


def _commit_of(name: str, revision: str | None) -> str:
    from huggingface_hub import constants, errors, hf_hub_download

    try:
        return Path(hf_hub_download(name, "config.json", revision=revision)).parent.name
    except errors.HFValidationError:
        problem = "is neither a folder nor a hub name such as distilbert/distilgpt2."
    except errors.GatedRepoError:
        problem = "is gated. Ask for access on its page, then run `hf auth login`."
    except errors.RevisionNotFoundError:
        problem = f"has no revision {revision}. Check model.revision."
    except errors.RepositoryNotFoundError:
        problem = "is not a folder, and the hub has no such model. If it is private, run `hf auth login`."
    except Exception as error:
        if isinstance(error, errors.HfHubHTTPError):
            problem = f"has no config.json that the hub will give (HTTP {error.response.status_code})."
        else:
            problem = (
                f"is not a folder and is not cached, and the hub at {constants.ENDPOINT} cannot be reached "
                f"({type(error).__name__}). Check the network and HF_HUB_OFFLINE, or give a local folder."
            )
    raise InputError(f"model.hf: {name} {problem}")
