"""Recognising tokens, keys and passwords, and hiding those that this process has seen in any text."""

import functools
import json
import os
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from urllib.parse import unquote

HIDDEN = "***"

_ACCOUNT = "(db|user|admin|proxy|ftp|smtp|ssh|redis|mysql|mongo|pg)"
# Names are matched in snake case, by their last words.
_PASSWORD = re.compile(
    r"(.*_)?(\w*passwords?|passwd|passphrase|pass_phrase|passcode"
    rf"|{_ACCOUNT}_(pass|pwd|pw)|password_{_ACCOUNT})"
)
_CREDENTIAL = re.compile(
    r"(.*_)?(secrets?|credentials?|creds|authorization|cookies?|bearer|jwt"
    r"|(api|access|secret|private|account|auth|client|licen[cs]e|subscription|encryption|signing|wandb)_?keys?"
    r"|(api|access|secret|private|auth|bearer|refresh|session|join|hf|hub|github|tracking)_?tokens?)"
)
_BARE = re.compile(r"pw|pass|(.*_)?(auth|pwd)")
# Such as password_db: the last word may as well make it an ordinary setting, so the value must tell.
_QUALIFIED = re.compile(
    r"(.*_)?(password|secret|api_?key|token)_(?!(id|ids|name|type|env|var|field)$)[a-z0-9]+"
)
_DOUBTFUL = re.compile(r"(.*_)?(token|key|sig|signature|pat)")
# Most settings with such a name are ordinary, so only a value that looks random counts.
_VAGUE = re.compile(r"\w*(tokens?|keys?|secrets?|pass|pw)|(.*_)?(api|sas|login)")
_ORDINARY = re.compile(
    r"(.*_)?((pad|eos|bos|unk|sep|cls|mask|start|end|stop)_tokens?|(new|added|special)_tokens"
    r"|(metric|sort|cache)_keys?)"
)
_VOCABULARY = re.compile(r"<.*>|\[.*]", re.DOTALL)
_HEX = re.compile(r"[a-f\d]{20,}")
_KEY_FILE = re.compile(r"[\w ~./-]+\.(json|pem|key|txt|ya?ml|ini|toml)")
_WORDS = re.compile(r"[a-z]{1,15}\d{0,3}([_./@-]([a-z]{1,15}\d{0,3}|\d{1,3}))*", re.IGNORECASE)
_ISSUED = re.compile(
    r"\b(?:hf_[A-Za-z0-9]{20,}|gh[pousr]_[A-Za-z0-9]{20,}|(?:github_pat_|wandb_v1_|glpat-|xox[abp]-)[\w-]{20,}"
    r"|sk-[\w-]*[A-Za-z0-9]{20}[\w-]*|AKIA[A-Z0-9]{16}|AIza[\w-]{35}|(?<=Bearer )[\w.~+/=-]{12,})"
    r"|\beyJ[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]+"
    r"|(?:(?<=hooks\.slack\.com/services/)|(?<=discord\.com/api/webhooks/))[\w/-]{20,}"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY-----[^-]*"
)
_LOGIN = re.compile(
    r"(?<=://)(?:[^/\s:@]*:([^/\s]+)|([^/\s:@]{16,})"
    # A password may hold a slash, unless the colon is that of a port, a drive or a chain of URLs.
    r"|(?![A-Za-z]:/)[^/\s:@\[]*:(?!\d{2,5}/|:|\$\{)([^\s@]+(?:@[^/\s]*)?))@"
    # A login may have no scheme, as in me:word@host:8080.
    r"|\A[\w.-]+(?::|/(?=.*:\d+/))([^/\s]+)@(?=tcp\(|[\w.-]+:\d{2,5}(?:/|\Z))"
)
_PARAMETER = re.compile(
    r"""(?<![\w-])(?=(([\w-]+)(?:=|(?<=password) *= *)"""
    r"""('(?:\\.|[^'\\])+'|"[^"]+"|\{[^}]+}(?=;|\Z)|[^&;\s]+)))"""
)
_HEADER = re.compile(r"(x|api|private)-", re.IGNORECASE)
_AUTHORIZATION = re.compile(
    r"""(?i:authorization["']?: *["']?(?:basic|bearer|token|api-?key) +)(?![a-z]+\b)([\w.~+/=:-]+)"""
)
_ENTRY = re.compile(r"""(?<![\w-])([\w-]+)["']?: *(?=("[^"]+"|'[^']+'|[^\s,\]}]+))""")
_COMMAND = re.compile(r"[a-z./~-]")  # a sentence about an option starts with a capital
_OPTION = re.compile(r"""(?<!\S)((-[uU]|--[\w-]+)(?: +|=)('[^']+'|"[^"]+"|[^\s-]\S*))""")
_SHORTEST = 4  # hiding a shorter value wherever it occurs would garble the text around it
_WORD_SIZED = 12

_seen: set[str] = set()


def is_secret(name: str, value: object) -> bool:
    """Return whether a setting is a credential, by its name or by the form of its value."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|[-.]", "_", name).lower()
    stem = name.rstrip("0123456789").removesuffix("_")  # api_key2 is an api_key
    is_password, is_credential = bool(_PASSWORD.fullmatch(stem)), bool(_CREDENTIAL.fullmatch(stem))
    if isinstance(value, list | tuple | dict):
        items = value.values() if isinstance(value, dict) else value
        texts = [item for item in items if isinstance(item, str)]
        if is_credential and stem.endswith("tokens"):  # they may be a vocabulary's
            return any(len(text) >= 8 and not _VOCABULARY.fullmatch(text) for text in texts)
        if is_credential or stem == "auth":  # such as auth: [user, password]
            return bool(value)
        if is_password or stem.endswith("_auth"):
            return bool(texts)
        # A mapping is left to the names of its own entries.
        return not isinstance(value, dict) and any(_is_vague_secret(stem, text) for text in texts)
    is_password &= not stem.endswith("passwords")  # one value under that name is a count or a file
    if isinstance(value, int):  # a small one is rather a class, as in label2id: {password: 3}
        return (is_password and value >= 1000) or ((is_credential or name == "token") and value >= 10**9)
    if not isinstance(value, str) or not value:
        return False
    if is_password or _ISSUED.fullmatch(value):
        return True
    if _ORDINARY.fullmatch(stem) or _VOCABULARY.fullmatch(value) or _KEY_FILE.fullmatch(value):
        return False
    if name == "token" or is_credential or _is_vague_secret(stem, value):
        return True
    if _BARE.fullmatch(name):
        return len(value) > 5 and not value.startswith("/")
    if _QUALIFIED.fullmatch(name) and re.fullmatch(r"(?=.*\d)(?=.*[A-Za-z])[^\s/.]{8,}", value):
        return "token" not in name or (len(value) >= 16 and not re.fullmatch(r"[a-z\d]+(_[a-z\d]+)+", value))
    if not _DOUBTFUL.fullmatch(stem) or re.search(r"\s", value):
        return False
    if stem.endswith("token"):
        return len(value) >= 16 or (len(value) >= 8 and bool(re.search(r"\d", value)))
    return len(value) >= (12 if re.search(r"\d", value) else 32) and not _WORDS.fullmatch(value)


def _is_vague_secret(name: str, value: str) -> bool:
    return bool(_VAGUE.fullmatch(name)) and not _ORDINARY.fullmatch(name) and _looks_random(value)


def _looks_random(value: str) -> bool:
    """Whether a value is scrambled in a way that no word, path or name in camel case is."""
    if not re.fullmatch(r"[\w+=~-]{12,}", value, re.ASCII):
        return False
    capitals, small = (len(re.findall(kind, value)) for kind in ("[A-Z]", "[a-z]"))
    numbers = len(re.findall(r"\d+", value))
    if "_" not in value and (numbers > 3 or _HEX.fullmatch(value)):
        return True
    fewer = min(capitals, small)
    return (fewer > 1 and numbers > 2) or (len(value) >= 16 and fewer >= 0.3 * (capitals + small) > 0)


def option_secret(option: str, value: str, of_curl: bool) -> str:
    """Return the credential in the value of a command's option, or an empty string."""
    if of_curl and option in ("-u", "-U", "--user", "--proxy-user"):
        return value.partition(":")[2]
    return value if option.startswith("--") and is_secret(option.lstrip("-"), value) else ""


def split_text(text: str) -> tuple[str, list[str]]:
    """Take the credentials out of a URL, connection string, header or command. Return the rest, and them."""
    found = ["".join(groups) for groups in _LOGIN.findall(text)]
    text = _LOGIN.sub("", text)
    of_curl = "curl " in text
    for whole, option, value in _OPTION.findall(text) if _COMMAND.match(text) else []:
        if secret := option_secret(option, value.strip("\"'"), of_curl):
            found.append(secret)
            text = text.replace(whole, "")
    for whole, name, value in _PARAMETER.findall(text):
        value = value.strip("\"'")
        is_access_code = name == "code" and "://" in text and len(value) >= 20 and _looks_random(value)
        if is_access_code or is_secret(name, value):
            found.append(value)
            text = re.sub(rf"{re.escape(whole)}[&;]?", "", text)
    # A prompt may say "password: " too, so only a header's name or a random value counts.
    entries = ((name, value.strip("\"'")) for name, value in _ENTRY.findall(text))
    in_headers = [
        value
        for name, value in entries
        if (_HEADER.match(name) or _looks_random(value)) and is_secret(name, value)
    ]
    for value in (*_AUTHORIZATION.findall(text), *in_headers):
        found.append(value)
        text = text.replace(value, "")
    return _ISSUED.sub("", text), [*found, *_ISSUED.findall(text)]


def secrets_in_arguments(words: Sequence[str]) -> Iterator[str]:
    """Yield the credentials in a command line, which need not be a valid one."""
    for before, word in zip(["", *words], words, strict=False):
        name, _, value = (part.strip() for part in word.partition("="))
        pairs = [(name.rpartition(".")[2].lstrip("-"), value), *_ENTRY.findall(word)]
        if before.startswith("--") and "=" not in before:
            pairs.append((before.lstrip("-"), word))
        for name, value in pairs:
            if value not in ("null", "true", "false") and is_secret(name, value := value.strip("\"'")):
                yield value
        if not re.match(r"[\w.]+=[\[{]", word):
            yield from split_text(word.partition("=")[2] if re.match(r"[\w.-]+=", word) else word)[1]


def remember(secrets: Iterable[str]) -> None:
    """Have `redact` hide these from now on, also as Python, JSON, a shell or a URL would quote them."""
    for secret in secrets:
        quoted = (repr(secret)[1:-1], json.dumps(secret)[1:-1], shlex.quote(f" {secret}")[2:-1])
        _seen.update(form for form in (secret, unquote(secret), *quoted) if len(form) >= _SHORTEST)


def remember_environment() -> None:
    """Have `redact` hide the credentials of the environment, such as HF_TOKEN."""
    for name, value in os.environ.items():
        found = [value] if is_secret(name, value) else split_text(value)[1]
        remember(secret for secret in found if len(secret) >= 8)


def remembered() -> list[str]:
    """Return what `redact` hides, for another process to remember."""
    return list(_seen)


def redact(text: str) -> str:
    """Return `text` without any credential that this process has seen."""
    return _pattern(frozenset(_seen)).sub(HIDDEN, text) if _seen else text


def redact_stream(text: str) -> tuple[str, str]:
    """Redact a piece of a stream. Returns what may be shown, and an end that must wait for the next piece."""
    text = redact(text)
    ends = (size for each in _seen for size in range(1, len(each)) if text.endswith(each[:size]))
    cut = len(text) - max(ends, default=0) if text else 0
    return text[:cut], text[cut:]


@functools.lru_cache(maxsize=1)
def _pattern(secrets: frozenset[str]) -> re.Pattern[str]:
    """A short secret is hidden only as a whole word, so that 1234 spares a loss of 0.12345."""
    forms = (
        re.escape(each) if len(each) >= _WORD_SIZED else rf"(?<![^\W_])(?<!\d\.){re.escape(each)}(?![^\W_])"
        for each in sorted(secrets, key=len, reverse=True)
    )
    return re.compile("|".join(forms))
