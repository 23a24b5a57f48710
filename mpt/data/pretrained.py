"""A Hugging Face model's config and tokenizer, at one fixed revision. Data and model both need them."""

import contextlib
import dataclasses
import inspect
import json
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from mpt.config import Config
from mpt.errors import InputError, MptError
from mpt.extras import require
from mpt.runs.folder import RunFolder

ORIGIN = "origin.json"
ADAPTER_CONFIG = "adapter_config.json"
HUB_ARGS = ("token", "cache_dir", "local_files_only")  # those of model.args that every download needs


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
    hub_args: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)  # HUB_ARGS
    folder: Path | None = None  # a run's copy of all but the weights, which is read in their place
    adapter: "Pretrained | None" = None  # the peft adapter that model.hf names. This model is its base
    # The tokens that its tokenizer lacked, and for each whether it is new to model.init_from too.
    added: dict[str, bool] = field(default_factory=dict, compare=False)

    @classmethod
    def find(
        cls, name: str, revision: str | None, trust_remote_code: bool, args: Mapping[str, Any] | None = None
    ) -> "Pretrained":
        """Find a folder or a model on the hub. `args` are those of `from_pretrained`."""
        require("transformers", "hf", "model.hf")
        hub = _hub_args(args or {})
        if not Path(name).is_dir():
            return cls(name, _commit_of(name, revision, hub), trust_remote_code, hub)
        if revision is not None:
            raise InputError(f"model.revision picks a version on the hub, but {name} is a folder.")
        if not any((Path(name) / file).is_file() for file in ("config.json", ADAPTER_CONFIG)):
            raise InputError(f"model.hf: {name} has no config.json. Give a folder from save_pretrained.")
        return cls(name, None, trust_remote_code, hub)

    @classmethod
    def of_run(cls, run: RunFolder, config: Config) -> "Pretrained":
        """Return a run's base as the run keeps it. The base itself is not looked for."""
        require("transformers", "hf", "model.hf")
        origin, named = read_origin(run), str(config.model.hf)
        name = origin["hf"]
        if origin["revision"] is None and not Path(name).is_dir() and Path(named, "config.json").is_file():
            name = named  # the project has moved
        trusted, hub = origin["trust_remote_code"], _hub_args(config.model.args)
        adapter = cls(named, origin["adapter"]["revision"], trusted, hub) if origin.get("adapter") else None
        return cls(name, origin["revision"], trusted, hub, run.pretrained, adapter)

    @property
    def hub(self) -> Mapping[str, Any]:
        """The arguments for every download. Without a network they ask for the cache, to spare retries."""
        from huggingface_hub import constants

        is_local = Path(self.files).is_dir() or self.hub_args.get("local_files_only")
        offline = not is_local and not _is_reachable(constants.ENDPOINT)
        return {**self.hub_args, "local_files_only": True} if offline else self.hub_args

    @property
    def options(self) -> dict[str, Any]:
        """For every `from_pretrained`. Left unset, trust_remote_code would ask on the terminal."""
        return {"revision": self.revision, "trust_remote_code": self.trust_remote_code, **self.hub}

    @property
    def files(self) -> str:
        """Where the config and the tokenizer are read from."""
        return str(self.folder or self.name)

    @property
    def published(self) -> "Pretrained":
        """The model in its own place, and not a run's copy."""
        return dataclasses.replace(self, folder=None) if self.folder else self

    @cached_property
    def config(self) -> Any:
        from transformers import AutoConfig

        with self.loading("config"):
            return AutoConfig.from_pretrained(self.files, **self.options)

    @cached_property
    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        source = self
        if self.adapter is not None and self.folder is None and self.adapter.file("tokenizer_config.json"):
            source = self.adapter
        with source.loading("tokenizer"):
            tokenizer = AutoTokenizer.from_pretrained(source.files, **source.options)
            # Without its files a tokenizer still loads, knowing nothing but its special tokens.
            if len(tokenizer) <= len(set(tokenizer.all_special_ids)):
                raise ValueError("it has no vocabulary. Save the tokenizer beside the model")
        if tokenizer.pad_token is None and tokenizer.eos_token is not None:
            tokenizer.pad_token = tokenizer.eos_token
        if tokenizer.chat_template is None and self.config.get_text_config() is not self.config:
            # A multimodal model may keep its template with its processor.
            tokenizer.chat_template = (source.read_json("chat_template.json") or {}).get("chat_template")
        return tokenizer

    def add_tokens(self, tokens: Sequence[str]) -> None:
        """Make these special tokens of the tokenizer. One that it already has keeps its id."""
        if tokens:
            known = self.tokenizer.get_vocab()
            self.added.update({token: True for token in tokens if token not in known})
            self.tokenizer.add_special_tokens({"extra_special_tokens": list(tokens)}, False)

    @cached_property
    def pad_id(self) -> int:
        """The config's own, since a classifier finds the last real token by it."""
        own = getattr(self.config.get_text_config(), "pad_token_id", None)
        own = own if own is not None and own >= 0 else None
        with contextlib.suppress(InputError):
            if own is None or (own >= len(self.tokenizer) and self.folder is None):
                return self.tokenizer.pad_token_id or 0
        return own or 0

    @property
    def class_names(self) -> list[str]:
        return [name for _, name in sorted((self.config.id2label or {}).items())]

    @cached_property
    def image_processor(self) -> Any:
        require("PIL", "hf", "an image model")
        from transformers import AutoImageProcessor

        with self.loading("image processor"), quietly():  # or it asks for torchvision, which mpt does without
            return AutoImageProcessor.from_pretrained(self.files, **self.options)

    @property
    def is_encoder_decoder(self) -> bool:
        return getattr(self.config, "is_encoder_decoder", False)

    def pads_on_the_left(self, run: Config) -> bool:
        """XLNet's classifier reads the last position, whatever the mask says, so that must be no padding."""
        return getattr(self.config, "summary_type", None) == "last" and run.data.reading.fields == "all"

    @cached_property
    def takes_pictures(self) -> bool:
        """Whether it is a causal language model with a vision tower."""
        has_tower = getattr(self.config, "vision_config", None) is not None and not self.is_encoder_decoder
        return has_tower and self.loads_as("AutoModelForImageTextToText")

    def auto_class(self, wanted: str) -> str:
        """Return the auto class that loads the whole model with the head of `wanted`.

        For a multimodal model, AutoModelForCausalLM gives the language model alone, or nothing.
        """
        import transformers

        kind = type(self.config)
        if wanted != "AutoModelForCausalLM" or self.config.get_text_config() is self.config:
            return wanted
        causal = transformers.AutoModelForCausalLM._model_mapping
        if wanted in getattr(self.config, "auto_map", {}) or (
            kind in causal and causal[kind].config_class is kind
        ):
            return wanted
        for whole in ("AutoModelForImageTextToText", "AutoModelForMultimodalLM"):
            known = getattr(transformers, whole)._model_mapping
            if kind in known and _runs_on_text_alone(known[kind]):
                return whole
        return wanted

    def loads_as(self, auto_class: str) -> bool:
        """Whether transformers, or the model's own code, has such a head for it."""
        import transformers

        known = getattr(transformers, self.auto_class(auto_class))._model_mapping
        return auto_class in getattr(self.config, "auto_map", {}) or type(self.config) in known

    def file(self, name: str) -> Path | None:
        """One of the model's files, downloaded if need be, or None if it has none of that name."""
        from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

        if Path(self.files).is_dir():
            return path if (path := Path(self.files, name)).is_file() else None
        with self.loading(name), contextlib.suppress(errors.EntryNotFoundError):
            # The cache also remembers which files a commit lacks, and gives no path for those.
            folder = self.hub_args.get("cache_dir")
            if known := try_to_load_from_cache(self.name, name, folder, self.revision):
                return Path(known) if isinstance(known, str) else None
            bar = _download_bar()
            return Path(hf_hub_download(self.name, name, revision=self.revision, tqdm_class=bar, **self.hub))
        return None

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


def find_pretrained(config: Config, revision: str | None = None) -> Pretrained | None:
    """Find what `model.hf` names, with the run's chat template and new tokens in its tokenizer.

    `revision` is the commit of the base that a resumed run began with.
    """
    model = config.model
    if model.hf is None:
        return None
    earlier = run_of(model.init_from) if model.init_from else None
    if earlier and not model.revision and (earlier.pretrained / ORIGIN).is_file():
        origin = read_origin(earlier)
        revision = revision or (origin["revision"] if origin.get("hf") == model.hf else None)
    pretrained = Pretrained.find(model.hf, model.revision, model.trust_remote_code, model.args)
    if not pretrained.file("config.json"):
        pretrained = _base_of(pretrained)
    if revision and pretrained.revision:
        pretrained = dataclasses.replace(pretrained, revision=revision)
    start = earlier.pretrained if earlier else model.init_from
    start = start.parent if start and start.is_file() else start
    if start and (start / "tokenizer_config.json").is_file():
        _take_added_tokens(pretrained, Pretrained(str(start), None, model.trust_remote_code))
    pretrained.add_tokens(model.new_tokens)
    if (template := chat_template(config)) is not None:
        pretrained.tokenizer.chat_template = template
    elif start and (file := start / "chat_template.jinja").is_file():
        pretrained.tokenizer.chat_template = file.read_text("utf-8")
    return pretrained


def chat_template(config: Config) -> str | None:
    """Return the text of `data.chat_template`."""
    template = config.data.chat_template
    return template if template is None or "{" in template else _read_template(config.workdir / template)


def run_of(path: Path) -> RunFolder | None:
    """Return the run that `path` is, or whose weights or checkpoint it is."""
    folder = path.resolve().parent if path.is_file() else path.resolve()
    run = RunFolder(folder.parent.parent if folder.parent.name == "checkpoints" else folder)
    return run if run.config.is_file() and (run.model_spec.is_file() or run.pretrained.is_dir()) else None


def read_origin(run: RunFolder) -> dict[str, Any]:
    """Read where a run's model came from. A run without `pretrained/` has no origin."""
    file = run.pretrained / ORIGIN
    return json.loads(file.read_bytes()) if file.is_file() else {}


def _take_added_tokens(pretrained: Pretrained, start: Pretrained) -> None:
    """Give the tokenizer the tokens that the weights to start from were trained with, at the same ids."""
    from transformers import AutoTokenizer

    with start.loading("tokenizer"), quietly():
        theirs = AutoTokenizer.from_pretrained(start.files, **start.options).added_tokens_decoder
    tokenizer = pretrained.tokenizer
    known, own = tokenizer.get_vocab(), tokenizer.get_added_vocab()
    for index, token in sorted(theirs.items()):
        if token.content in own:
            continue
        if token.special:
            tokenizer.add_special_tokens({"extra_special_tokens": [token]}, False)
        else:
            tokenizer.add_tokens([token])
        pretrained.added.update({} if token.content in known else {token.content: False})
        if (found := tokenizer.convert_tokens_to_ids(token.content)) != index:
            raise InputError(
                f"model.init_from: {start.name} has the token {token.content} at {index}, and with "
                f"{pretrained.name} it is at {found}. Name the base that it was trained on in model.hf."
            )


def _base_of(adapter: Pretrained) -> Pretrained:
    settings = adapter.read_json(ADAPTER_CONFIG) or {}
    name, revision = settings.get("base_model_name_or_path"), settings.get("revision")
    try:
        if not name:
            raise InputError("it names none.")
        revision = None if Path(name).is_dir() else revision
        base = Pretrained.find(name, revision, adapter.trust_remote_code, adapter.hub_args)
    except InputError as error:
        raise InputError(
            f"model.hf: {adapter.name} is an adapter, and its base cannot be loaded: "
            f"{str(error).removeprefix('model.hf: ')} Name the base in model.hf, and the adapter's folder "
            "in model.init_from."
        ) from None
    return dataclasses.replace(base, adapter=adapter)


def _hub_args(args: Mapping[str, Any]) -> dict[str, Any]:
    return {key: args[key] for key in HUB_ARGS if key in args}


@cache
def _is_reachable(endpoint: str) -> bool:
    from huggingface_hub import constants, get_session

    with contextlib.suppress(Exception):  # only a failed connection raises, and no HTTP status does
        get_session().head(endpoint, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        return True
    return False


def _runs_on_text_alone(model_class: Any) -> bool:
    arguments = inspect.signature(model_class.forward).parameters
    required = {n for n, a in arguments.items() if a.default is a.empty and a.kind is a.POSITIONAL_OR_KEYWORD}
    return {"input_ids", "labels"} <= set(arguments) and required <= {"self", "input_ids"}


def _download_bar() -> type:
    """Return a tqdm class that also shows from a worker, whose output reaches the user a line at a time."""
    from tqdm import tqdm  # type: ignore[import-untyped]

    class DownloadBar(tqdm):
        def __init__(self, *args: Any, name: str | None = None, **options: Any) -> None:
            pace = {"delay": 2, "mininterval": 1 if sys.stderr.isatty() else 5}
            super().__init__(*args, **options | pace | {"disable": False, "file": sys.stderr})

        def display(self, msg: str | None = None, pos: int | None = None) -> Any:
            if sys.stderr.isatty():
                return super().display(msg, pos)
            return print(self, file=sys.stderr, flush=True)

    return DownloadBar


def _read_template(file: Path) -> str:
    try:
        return file.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"data.chat_template is neither a Jinja template nor a readable file: {error}"
        ) from None


def _commit_of(name: str, revision: str | None, hub: Mapping[str, Any]) -> str:
    from huggingface_hub import constants, errors, hf_hub_download

    try:
        try:
            return Path(hf_hub_download(name, "config.json", revision=revision, **hub)).parent.name
        except errors.EntryNotFoundError:
            return Path(hf_hub_download(name, ADAPTER_CONFIG, revision=revision, **hub)).parent.name
    except errors.HFValidationError:
        problem = "is neither a folder nor a hub name such as distilbert/distilgpt2."
    except errors.GatedRepoError:
        problem = "is gated. Ask for access on its page, then run `hf auth login`."
    except errors.RevisionNotFoundError:
        problem = f"has no revision {revision}. Check model.revision."
    except errors.RepositoryNotFoundError:
        problem = "is not a folder, and the hub has no such model. If it is private, run `hf auth login`."
    except Exception as error:
        # After a refusal, the hub's client looks in the cache, and raises that the file is not there.
        refusals = [each for each in (error, error.__cause__) if isinstance(each, errors.HfHubHTTPError)]
        if refusals:
            problem = (
                f"has no config.json that the hub at {constants.ENDPOINT} will give (HTTP "
                f"{refusals[0].response.status_code}). Check the name, your token's rights and any proxy."
            )
        else:
            problem = (
                f"is not a folder and is not cached, and the hub at {constants.ENDPOINT} cannot be reached "
                f"({type(error).__name__}). Check the network and HF_HUB_OFFLINE, or give a local folder."
            )
    raise InputError(f"model.hf: {name} {problem}")
