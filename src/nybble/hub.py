"""Turns what a user calls a model into a local path, downloading from the Hugging Face Hub if need be."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from nybble.errors import InputError, ResourceError
from nybble.gguf.file import shard_names

DEFAULT_TAG = "Q4_K_M"

_REPO = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_TAGGED = re.compile(r".+:(\w[\w./-]*)", re.ASCII)
_WEIGHTS = re.compile(r"model[^/]*\.safetensors")
_TOKENIZERS = {"tokenizer.json", "tokenizer.model"}
_COMPANIONS = _TOKENIZERS | {
    *("config.json", "generation_config.json", "model.safetensors.index.json"),
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "chat_template.json"),
}


def resolve(model: str | os.PathLike[str]) -> Path:
    """A local GGUF file (the first shard, if split) or safetensors folder for a path, "org/repo" or "org/repo:TAG".

    What is already in the Hub's cache is used without asking the network.
    """
    tag = tag_of(model)
    name = os.fspath(model).removesuffix(f":{tag}" if tag else "")
    if not name:
        raise InputError("no model was given")
    if path := _local(name):
        if tag and not path.is_dir():
            raise InputError(f"{name} is a file, and only a folder or a repo takes a tag such as :{tag}")
        return _in_folder(path, tag) if path.is_dir() else path
    is_file_name = not tag and name.lower().endswith((".gguf", ".safetensors"))
    if not isinstance(model, str) or is_file_name or not _REPO.fullmatch(name):
        raise InputError(f"{name}: no such file or folder")
    if cached := _cached(name, tag or DEFAULT_TAG):
        return cached
    try:
        return _download(name, tag)
    except ResourceError:
        if cached := _cached(name, tag):
            return cached
        raise


def tag_of(model: str | os.PathLike[str]) -> str | None:
    """The TAG of "org/repo:TAG" or "folder:TAG". For safetensors, it names the recipe to quantise them with."""
    match = _TAGGED.fullmatch(name := os.fspath(model))
    return match[1] if match and not _local(name) else None


def _local(name: str) -> Path | None:
    # Unlike these two, pathlib raises on an unknown user and on a name that is too long.
    name = os.path.expanduser(name)  # noqa: PTH111
    return Path(name) if os.path.exists(name) else None  # noqa: PTH110


def _in_folder(folder: Path, tag: str | None) -> Path:
    models = [path.name for path in folder.glob("*.gguf")]
    if any(folder.glob("*.safetensors")) and not (tag and _tagged(models, tag)):
        return folder
    return folder / _choose(str(folder), models, tag)[0]


def _choose(source: str, names: Sequence[str], tag: str | None) -> list[str]:
    """The files to use, of those named: a GGUF file's shards, or a checkpoint with its weights last."""
    models = sorted({shard_names(name)[0] for name in names if name.endswith(".gguf") and "mmproj" not in name.lower()})
    weights = sorted({shard for name in names if _WEIGHTS.fullmatch(name) for shard in shard_names(name)})
    matches = _tagged(models, tag) if tag else _tagged(models, DEFAULT_TAG) or models
    if weights and "config.json" in names and not (tag and matches):
        return sorted(_COMPANIONS.intersection(names)) + weights
    if len(matches) == 1:
        return shard_names(matches[0])
    if not models:
        raise InputError(f"{source} holds no GGUF model and no safetensors checkpoint")
    problem = "several models; name one" if matches else f"no {tag} model; it has"
    raise InputError(f"{source} holds {problem}: {', '.join(matches or models)}")


def _tagged(models: Sequence[str], tag: str) -> list[str]:
    """Q4_K does not match Q4_K_M, nor F16 BF16. A publisher's own UD- variant gives way to the standard mix."""
    pattern = re.compile(rf"(?<![a-z0-9]){re.escape(tag)}(?!\w)", re.IGNORECASE)
    matches = [name for name in models if name == tag] or [name for name in models if pattern.search(name)]
    return [name for name in matches if "UD-" not in name] or matches


def _cached(repo: str, tag: str | None) -> Path | None:
    """The newest whole copy. The Hub's client names a file in a snapshot only once all of it has arrived."""
    from huggingface_hub.constants import HF_HUB_CACHE

    snapshots = Path(HF_HUB_CACHE, f"models--{repo.replace('/', '--')}", "snapshots").glob("*/")
    for snapshot in sorted(snapshots, key=lambda folder: folder.stat().st_mtime, reverse=True):
        present = [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()]
        try:
            names = _choose(repo, present, tag)
        except InputError:
            continue
        if set(names) <= set(present) and ("config.json" not in names or _TOKENIZERS.intersection(names)):
            return snapshot if "config.json" in names else snapshot / names[0]
    return None


def _download(repo: str, tag: str | None) -> Path:
    import huggingface_hub
    from huggingface_hub import errors

    try:
        names = _choose(repo, huggingface_hub.list_repo_files(repo), tag)
        paths = [Path(huggingface_hub.hf_hub_download(repo, name)) for name in names]
    except InputError:
        raise
    except errors.GatedRepoError as error:
        raise ResourceError(f"{repo} is gated: accept its terms on the Hub, then run `hf auth login`") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise InputError(
            f"{repo}: no such file or folder, and no such repo on the Hub (a private one needs `hf auth login`)"
        ) from error
    except Exception as error:  # the client's transports each raise their own kinds
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise ResourceError(f"{repo}: no such file or folder, and it could not be downloaded: {reason}") from error
    return paths[0].parent if "config.json" in names else paths[0]
