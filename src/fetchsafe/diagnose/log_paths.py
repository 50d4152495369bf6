"""Finds the paths and repo ids in a log's lines. They are candidates: only the disk can tell which are real."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice

from fetchsafe.core.model import RepoId
from fetchsafe.names.reference import is_repo_id, repo_in_url

MODEL_WORDS = (
    *(".safetensors", ".gguf", ".bin", ".pt", ".ckpt", ".onnx", "config.json", "s--", "from_pretrained", "/resolve/"),
    *("--model", "odel path", "odel_path", "odel_dir", "odel_name", "odel_id", "odel=", "odel:", "odel from"),
    *("odels/", "odels\\", "MODEL", "repo_id", "huggingface.co/", "模型", "路径"),
    *("No such file", "file named", ".parquet", "sha256-", 'Loading "', "directory specified"),
)
"""Words that mark a line in the middle of a long log as worth reading."""

_MOST_PATHS = 200
_MOST_REPOS = 50
_MOST_CUTS = 8
_MOST_PER_LINE = 24
_LONGEST_PATH = 600
_LONGEST_MESSAGE = 160

# The rank of a candidate path, by how the log names it. Lower is better.
_IN_ERROR, _LABELLED, _MODEL_FILE, _MENTIONED = range(4)

_STOPS = "\"'`<>|*?\t，。；：！？、“”‘’「」【】"
_VALUE = re.compile(rf"[^{_STOPS}]{{1,{_LONGEST_PATH}}}")
_QUOTED = re.compile(
    r"""(?<![A-Za-z0-9])(?:"([^"]{1,600})"|'([^']{1,600})'|`([^`]{1,600})`)|[“‘「]([^“‘「”’」]{1,600})[”’」]"""
)
_LABEL = re.compile(
    r"(?:--(?:[\w-]{0,24}(?:model|ckpt|checkpoint|weights|lora|adapter)[\w-]{0,24}|(?:local|input)[-_]dir|path)[= ]"
    r"|(?<!\S)-m |vllm serve |(?:from_pretrained|load_file|safe_open|torch\.load|snapshot_download)\((?:\w{1,40}=)?"
    r"|(?:model|checkpoint|ckpt|weights|repo)(?:[ _-]?(?:name_or_path|path|dir|directory|folder|file|name|id))?"
    r"[\"']? ?[:=：]"
    r"|(?:model|checkpoint|weights|tokenizer)(?: file)? (?:from|at|for|in directory) |loading (?:model|weights file) "
    r"|loading (?:from )?(?=[\"']?(?:[A-Za-z]:|[.~]{0,2})[\\/])"
    r"|in model (?=')"
    r"|(?:模型|权重|路径|目录)[:：=]) {0,40}(?:\w{0,7}Path\()?(?:r?[\"'`“‘「])?",
    re.IGNORECASE,
)
_OUTPUT_LABEL = re.compile(
    r"(?:--(?:[\w-]{0,24}[-_])?(?:out(?:put|file|dir)?|save|dest|dump|export|served)(?:[-_][\w-]{0,24})?[= ]"
    r"|(?<![a-z])(?:out(?:put)?|save|export|served)(?:[ _](?:model|dir|path|folder|file|name)){0,2}[\"']? ?[:=]"
    r"|(?<![a-z])(?:sav(?:ing|ed)|writing|exporting) (?:[a-z ]{0,30}?(?<![a-z])(?:to|in|into|at):? )?"
    r"|(?:保存到|保存至|输出目录|输出路径)[:：]?) {0,40}[\"'`“]?(?=[\w.:~-]{0,96}[\\/])",
    re.IGNORECASE,
)
_ROOTED = re.compile(r"(?<![A-Za-z0-9_./\\~%-])(?:[A-Za-z]:[\\/]|\\\\|\.{1,2}[\\/]|~[\\/]|/(?=[\w.]))")
_MODEL_FILE_END = re.compile(
    r"(?:\.(?:safetensors|gguf|bin|pth?|ckpt|onnx|h5|msgpack)(?:\.index(?:\.\w{1,12})?\.json)?"
    r"|(?:config|tokenizer|model_index|vocab)\.json|(?:tokenizer|spiece|sentencepiece\.bpe)\.model"
    r"|(?<=blobs[\\/])sha256-[0-9a-f]{64})(?![A-Za-z0-9_(]|\.[A-Za-z])"
)
_DATA_FILE_END = re.compile(r"\.parquet(?=[\"'`:,]|\.? |\.?$)")
# text-generation-webui names a model by its folder under models/.
_WEBUI_MODEL = re.compile(r"""\bLoading "?(\w[\w.-]{0,200}?)(?:"|\.{3}|…|\s*$)""")
_WORD_BREAK = re.compile(r"[ ,;()\[\]{}=（）]|:(?![\\/])|(?<=[a-z0-9])(?=[\u4e00-\u9fff])")
_URL = re.compile(r"(?:https?|hf)://[^\s\"'<>)，。]{1,600}")
_FRAME = re.compile(r'File \\?"[^"]{1,600}", line [0-9]+')
_CODE = re.compile(
    r"(?:site|dist)-packages|\.(?:py[cxw]?|ipynb|so|dll|exe|cpp|cc|cu|rs|go|h|sh|ps1)(?:$|[:\s,)])"
    r"|[\\/]bin[\\/]python|^/(?:dev/null|proc|sys|usr/lib|usr/bin)\b"
)
_FAILURE = re.compile(r"Error\b|Exception\b|ERROR|error[: ]|[Ff]ailed|Unable to|失败|错误")
_NO_MODEL = re.compile(r"^n/a$|\.(?:ya?ml|toml|jsonl?|txt|log|csv|parquet|png|jpe?g|wav|mp[34]|lock|sock)$", re.I)
_JOINED_ON = re.compile(r"(?:\}|\+ ?[\"'])$")
_RAISED = re.compile(r"\w(?:Error|Exception): ")
_ID_NOT_FOUND = re.compile(r"(?<!\S)([\w.-]{1,96}/[\w.-]{1,96}) (?:is not a local folder|does not appear to have)")
_FILE_NAME = re.compile(r"[\w-][\w./-]{0,200}\.[A-Za-z]\w{0,11}")
_FILE_NAMES = rf"\(?'?{_FILE_NAME.pattern}(?:'?(?:,? or |, )'?{_FILE_NAME.pattern}){{0,7}}(?:'?,?\))?"
_COMPLAINT = re.compile(
    rf"no file named (?P<before>{_FILE_NAMES}),? found in directory "
    rf"| does not appear to have (?:a file|files) named (?P<after>{_FILE_NAMES})"
    r"|(?P<config>Unrecognized model in |Invalid repository ID or local directory specified: ')"
    r"|(?P<tokenizer>Can't load tokenizer for ')"
)
_CONFIG_ADVICE = re.compile(r"Should have a .?model_type.? key in its config\.json")
_IMPLIED_NAMES = {"config": "config.json", "tokenizer": "tokenizer.json tokenizer.model vocab.json vocab.txt"}
_NO_SUCH_FILE = re.compile(
    r"(?:No such file or directory|\[(?:Errno 2|WinError [23])\][^:]{0,80})(?: \(os error 2\))?: [\"']?"
)
_CACHED = re.compile(
    r"((?:model|dataset|space|kernel)s--[\w.-]{1,200})"
    r"(?:[\\/]+(?:snapshots[\\/]+([0-9a-f]{64}|[0-9a-f]{40})([\\/])?|blobs[\\/]+([0-9a-f]{64}|[0-9a-f]{40})))?",
    re.ASCII,
)
_BARE_ID = re.compile(r"(?<![\w./\\:-])[A-Za-z][\w-]{1,95}/[A-Za-z0-9][\w.-]{1,95}(?![\w/\\.-])", re.ASCII)
# Signs that a line went through repr() or JSON. Without one, the \n of C:\new is a separator and a letter.
_SIGN_OF_ESCAPING = re.compile(r'[\w:]\\\\|\\"\S|\):\\n|/[\w.-]{1,200}\\n')
_ESCAPED_CHARACTER = re.compile(r"(?<!\\)\\u([4-9][0-9a-f]{3})")

Spellings = tuple[str, ...]
"""The ways to read one path, longest first: a space may be part of it, or its end."""


@dataclass(frozen=True)
class CachedPath:
    """A path in a log that leads into a Hugging Face cache, taken apart."""

    repo: RepoId
    commit: str | None = None
    file: str | None = None
    blob: str | None = None
    root: str = ""
    """The cache folder as the log gives it, without the last separator; empty if the path begins at the repo."""


@dataclass(frozen=True)
class Sought:
    """A file that the program did not find. Any of the names would have done."""

    names: tuple[str, ...]
    folders: Spellings = ("",)
    """Where the program looked: a path or a repo id."""

    @property
    def paths(self) -> list[str]:
        paths = (f"{folder}/{name}" if folder else name for name in self.names for folder in self.folders)
        return [re.sub(r"(?<=.)/+", "/", path.replace("\\", "/")) for path in paths]


def find_sought(lines: list[str]) -> list[Sought]:
    """The files that the log's errors say were not found."""
    found: list[Sought] = []
    for line in lines:
        line = _take_outputs(_prose(_unescape(line)))[0]
        for match in islice(_COMPLAINT.finditer(line), _MOST_PER_LINE):
            folders = _paths_up_to(line, match.start()) if match["after"] else _paths_from(line, match.end())
            names = _FILE_NAME.findall(_IMPLIED_NAMES.get(match.lastgroup or "") or match["before"] or match["after"])
            if not any("{" in folder or "}" in folder for folder in folders):  # the code that formats the message
                found.append(Sought(tuple(names), tuple(folders) or ("",)))
        for match in islice(_NO_SUCH_FILE.finditer(line), _MOST_PER_LINE):
            found += [Sought(tuple(cuts))] if (cuts := _paths_from(line, match.end())) else []
    return list(dict.fromkeys(found))[:_MOST_PATHS]


def _without_complaints(line: str) -> str:
    """Drop the wording of "file not found" errors, which would be read as part of a path. Their folders stay."""
    return _COMPLAINT.sub(lambda match: "|" if match["after"] else "|model from ", _CONFIG_ADVICE.sub("|", line))


def find_places(lines: list[str]) -> tuple[list[str], list[CachedPath], list[str]]:
    """The paths, cache paths and repo ids that may be models, each best first. `lines` come latest first."""
    paths: list[tuple[int, str]] = []
    ids: list[tuple[int, str]] = []
    cached: list[CachedPath] = []
    for line in map(_unescape, lines):
        ids += [(_LABELLED, repo.id) for url in _URL.findall(line) if (repo := _repo_of_url(url))]
        line = _prose(line)
        cached += islice(_cached_paths(line), _MOST_PER_LINE)
        line, _ = _take_outputs(_without_complaints(line))
        for rank, text in _candidates(line):
            if not _CODE.search(text) and any(map(str.isalpha, text)):
                paths.append((rank, text))
                if is_repo_id(text) and not _MODEL_FILE_END.search(text):
                    ids.append((rank, text))
        ids += [(_MENTIONED + 1, word.rstrip(".")) for word in _BARE_ID.findall(line) if not _CODE.search(word)]
    cached.sort(key=lambda found: (not (found.file or found.blob), not found.commit))
    return (
        _best_first(paths)[:_MOST_PATHS],
        list(dict.fromkeys(cached))[:_MOST_REPOS],
        list(islice(filter(is_repo_id, _best_first(ids)), _MOST_REPOS)),
    )


def find_data_files(lines: list[str]) -> list[Spellings]:
    """The Parquet files that the log's errors name, outside a cache."""
    found = (
        tuple(text + ending[0] for text in _paths_up_to(line, ending.start()) if text)
        for line in map(_prose, map(_unescape, lines))
        if _FAILURE.search(line)
        for ending in islice(_DATA_FILE_END.finditer(line), _MOST_PER_LINE)
    )
    kept = (each for each in found if each and "}" not in each[0] and not _CACHED.search(each[0]))
    return list(dict.fromkeys(kept))[:_MOST_PATHS]


def find_webui_models(lines: list[str]) -> list[str]:
    """The folders that text-generation-webui's "Loading NAME" may stand for."""
    names = (match[1] for line in lines if (match := _WEBUI_MODEL.search(line)))
    return [f"{root}/{name}" for name in islice(names, _MOST_REPOS) for root in ("models", "user_data/models")]


def find_outputs(lines: list[str]) -> list[str]:
    """The paths that the program was writing to."""
    found = (text for line in lines for text in _take_outputs(_prose(_unescape(line)))[1])
    return list(dict.fromkeys(found))[:_MOST_PATHS]


def is_output_file(text: str, outputs: list[str]) -> bool:
    folder = text.replace("\\", "/").rpartition("/")[0]
    return _is_model_file(text) and any(out == text or out.replace("\\", "/").rstrip("/") == folder for out in outputs)


def find_mentions(lines: list[str]) -> list[Spellings]:
    """The paths and ids, outside a cache, that the log plainly calls a model or a model's file."""
    found: dict[Spellings, None] = {}
    for line in lines:
        for spellings in _mentions(_take_outputs(_prose(_unescape(line)))[0]):
            if not _CACHED.search(spellings[0]) and not _is_code_or_other_file(spellings[-1]):
                found[tuple(spellings)] = None
    kept = list(found)[:_MOST_PATHS]
    # An endless line is read in pieces, and one of those may begin or end at a space in a path.
    wholes = [f" {spellings[0]} " for spellings in kept]
    return [one for one, own in zip(kept, wholes, strict=True) if not any(map(partial(_is_piece, own), wholes))]


def _is_piece(text: str, whole: str) -> bool:
    return text != whole and (whole.startswith(text) or whole.endswith(text))


def _mentions(line: str) -> Iterator[list[str]]:
    """The spellings of each model that one line names."""
    yield from ([name] for name in _ID_NOT_FOUND.findall(line))
    line = _without_complaints(line)
    yield from _labelled_paths(line)
    yield from _model_files_read(line)
    yield from _paths_in_exceptions(line)


def _labelled_paths(line: str) -> Iterator[list[str]]:
    """Paths after a label such as `--model` or `Model path:`."""
    for label in islice(_LABEL.finditer(line), _MOST_PER_LINE):
        is_variable = label[0].endswith("(")
        spellings = [] if is_variable else _paths_from(line, label.end())
        shortest = spellings[-1] if spellings else ""
        if "{" not in shortest and (_has_folder(shortest) or _ROOTED.match(shortest) or _is_model_file(shortest)):
            yield spellings


def _model_files_read(line: str) -> Iterator[list[str]]:
    """Paths that end like a model's file, and that the program did read."""
    for ending in islice(_MODEL_FILE_END.finditer(line), _MOST_PER_LINE):
        spellings = [text + ending[0] for text in _paths_up_to(line, ending.start())]
        spellings = [text for text in spellings if text != ending[0] or not text.startswith(".")]
        if not spellings:
            continue
        start = ending.end() - len(spellings[0])
        before = line[max(0, start - _LONGEST_MESSAGE) : start].rpartition("|")[2]
        # A traceback quotes code, which names files that it only might read. Loaders also try optional configs.
        is_in_code = "}" in spellings[0] or _JOINED_ON.search(before)
        is_weights_path = _has_folder(spellings[0]) and ending[0].startswith((".", "sha256-"))
        if not is_in_code and (is_weights_path or _FAILURE.search(before + spellings[0])):
            yield spellings


def _paths_in_exceptions(line: str) -> Iterator[list[str]]:
    """Paths with a root, such as `/` or `./`, in an exception's message."""
    for raised in islice(_RAISED.finditer(line), _MOST_PER_LINE):
        for root in islice(_ROOTED.finditer(line, raised.end(), raised.end() + _LONGEST_MESSAGE), _MOST_CUTS):
            spellings = _paths_from(line, root.start())
            if spellings and line[root.start() - 1] == "'" and line.startswith("'", root.start() + len(spellings[0])):
                spellings = spellings[:1]  # the quotes show that its spaces are part of it
            if spellings and _has_folder(spellings[-1]):
                yield spellings


def _is_code_or_other_file(text: str) -> bool:
    return not _is_model_file(text) and bool(_CODE.search(text) or _NO_MODEL.search(text))


def _has_folder(text: str) -> bool:
    return re.search(r"[\w.:~][\\/]\w", text) is not None and any(map(str.isalpha, text))


def _prose(line: str) -> str:
    """The line without URLs and traceback frames. A bar takes their place, since no path runs across one."""
    return _URL.sub("|", _FRAME.sub("|", line))


def _take_outputs(line: str) -> tuple[str, list[str]]:
    """Split a line into the rest of it, and the paths that it gives as outputs."""
    outputs: list[str] = []
    for label in reversed(list(islice(_OUTPUT_LABEL.finditer(line), _MOST_PER_LINE))):
        if cuts := [cut for cut in _paths_from(line, label.end()) if "=" not in cut and ", " not in cut]:
            outputs += [] if "served" in label[0].lower() else cuts  # a name for clients, and often the model's path
            line = f"{line[: label.start()]}|{line[label.end() + len(cuts[0]) :]}"
    return line, outputs


def _best_first(ranked: list[tuple[int, str]]) -> list[str]:
    """Sort candidates by rank. Each rank has a quota, so that a hundred shards do not push out the other paths."""
    best: dict[str, None] = {}
    for rank in sorted({rank for rank, _ in ranked}):
        fresh = dict.fromkeys(text for other, text in ranked if other == rank and text not in best)
        best.update(dict.fromkeys(islice(fresh, _MOST_PATHS // 3)))
    return list(best)


def _unescape(line: str) -> str:
    """Undo what repr() and JSON do to a message."""
    if "\\" not in line:
        return line
    line = _ESCAPED_CHARACTER.sub(lambda match: chr(int(match[1], 16)), line)
    if _SIGN_OF_ESCAPING.search(line):
        line = re.sub(r"\\([\\\"'n])", lambda match: "|" if match[1] == "n" else match[1], line)
    return re.sub(r"(?<=[\w:])\\{2,}", r"\\", line)


def _repo_of_url(url: str) -> RepoId | None:
    is_hub = re.match(r"hf://|https?://(?:www\.)?(?:huggingface\.co|hf\.co|hf-mirror\.com)/", url)
    return repo_in_url(url.rstrip(".,:;")) if is_hub or "/resolve/" in url else None


def _candidates(line: str) -> Iterator[tuple[int, str]]:
    """Everything in a line that may be a model's path or id, each with its rank."""
    file_rank = _IN_ERROR if _FAILURE.search(line) else _MODEL_FILE
    for label in islice(_LABEL.finditer(line), _MOST_PER_LINE):
        is_variable = label[0].endswith("(")
        for text in [] if is_variable else _paths_from(line, label.end()):
            yield min(_LABELLED, file_rank if _is_model_file(text) else _LABELLED), text
    for ending in islice(_MODEL_FILE_END.finditer(line), _MOST_PER_LINE):
        for text in _paths_up_to(line, ending.start()):
            if text or not ending[0].startswith("."):
                yield file_rank, text + ending[0]
    yield from ((_MENTIONED, text) for text in _other_paths(line))


def _other_paths(line: str) -> Iterator[str]:
    """Paths that are known as such only by their quotes or their root."""
    for quoted in islice(_QUOTED.finditer(line), _MOST_PER_LINE):
        text = quoted[quoted.lastindex or 0].strip()
        if re.search(r"\w[\\/]|[\\/]\w", text) and _VALUE.fullmatch(text) and ": " not in text:
            yield text
    for root in islice(_ROOTED.finditer(line), _MOST_PER_LINE):
        if not _CODE.search(line[root.start() : root.start() + _LONGEST_PATH].partition(" ")[0]):
            yield from _paths_from(line, root.start())


def _is_model_file(text: str) -> bool:
    return any(ending.end() == len(text) for ending in _MODEL_FILE_END.finditer(text))


def _paths_from(line: str, start: int) -> list[str]:
    """The possible spellings of a path that begins at `start`, longest first."""
    value = _VALUE.match(line, start)
    if value is None:
        return []
    text = re.split(r" --?[A-Za-z]|: |  ", value[0], maxsplit=1)[0]
    ends = [found.start() for found in islice(_WORD_BREAK.finditer(text), _MOST_CUTS)]
    cuts = (text[:end].strip().rstrip(".,;:") for end in (len(text), *reversed(ends)))
    return [cut for cut in dict.fromkeys(cuts) if cut]


def _paths_up_to(line: str, end: int) -> list[str]:
    """The possible spellings of a path that runs up to `end`, longest first."""
    backwards = _VALUE.match(line[max(0, end - _LONGEST_PATH) : end][::-1])
    text = backwards[0][::-1] if backwards else ""
    text = re.split(r": |  |=|, ", text)[-1].lstrip()
    roots = [root.start() for root in _ROOTED.finditer(text)]
    if roots:
        return [text[start:] for start in roots[-_MOST_CUTS:]]
    starts = [0, *(found.end() for found in _WORD_BREAK.finditer(text))]
    starts += [found.end() for found in re.finditer(r"[\u4e00-\u9fff](?=[A-Za-z])", text)]
    return [text[start:] for start in sorted(set(starts))[-_MOST_CUTS // 2 :] if text[start : start + 1] != " "]


def _cached_paths(line: str) -> Iterator[CachedPath]:
    for match in _CACHED.finditer(line):
        repo = RepoId.from_cache_folder(match[1].rstrip("."))
        if repo is None or not is_repo_id(repo.id):
            continue
        before = _paths_up_to(line, match.start()) or [""]
        root = before[0] if _ROOTED.match(before[0]) else before[-1]
        names = _paths_from(line, match.end()) if match[3] else []
        name = next((text for text in reversed(names) if _is_model_file(text)), names[-1] if names else "")
        parts = [part for part in re.split(r"[\\/]", name) if part]
        file = "/".join(parts) if parts and ".." not in parts and not line.startswith(" ", match.end()) else None
        yield CachedPath(repo, match[2], file, match[4], root.rstrip("\\/") or root[:1])
