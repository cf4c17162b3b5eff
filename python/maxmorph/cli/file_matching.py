"""Pairing of inputs with targets and masks by file name."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

from maxmorph.cli.jobs import ImagePath, format_paths, list_images


@dataclass(frozen=True)
class PairingOptions:
    recursive: bool = False
    input_suffix: str | None = None
    target_suffix: str | None = None
    mask_suffix: str | None = None


def list_inputs(paths: Sequence[Path], options: PairingOptions) -> list[ImagePath]:
    """List the inputs, without the targets and masks that may share their directory."""
    input_suffix = options.input_suffix or ""
    other_suffixes = tuple(
        suffix
        for suffix in (options.target_suffix, options.mask_suffix)
        if suffix and not input_suffix.endswith(suffix)
    )
    images = [
        image
        for image in list_images(paths, recursive=options.recursive).images
        if image.path.stem.endswith(input_suffix) and not image.path.stem.endswith(other_suffixes)
    ]
    if not images:
        raise ValueError(f"{format_paths(paths)}: the suffix options exclude every input")
    return images


def match_files(
    sources: Sequence[ImagePath],
    location: Path,
    *,
    recursive: bool = False,
    source_suffix: str | None = None,
    suffix: str | None = None,
    allow_unused: bool = False,
) -> list[Path]:
    """Return the partner of each source, from the same subdirectory of `location`.

    With `suffix`, the partner's stem is the source's stem without `source_suffix`, plus `suffix`.
    Otherwise the naming convention is inferred, and without `allow_unused` every file in `location`
    must be a partner. If `location` is a file, it is the partner of every source with
    `allow_unused`, and of a single source in any case.
    """
    candidates = list_images([location], recursive=recursive).images
    if not location.is_dir() and (allow_unused or len(sources) == 1):
        return [location] * len(sources)
    groups: dict[Path, tuple[list[Path], list[Path]]] = defaultdict(lambda: ([], []))
    for side, images in enumerate((sources, candidates)):
        for path, subdirectory in images:
            groups[subdirectory][side].append(path)
    partners: dict[Path, Path] = {}
    for paths, others in groups.values():
        stems = [_normalize(path.stem).removesuffix(source_suffix or "") for path in paths]
        other_stems = [_normalize(path.stem) for path in others]
        if suffix is not None:
            keys = [([stem + _normalize(suffix) for stem in stems], other_stems)]
        else:
            keys = list(_generate_match_keys(stems, other_stems, allow_unused))
        partners |= _match_by_keys(paths, others, keys, allow_unused or suffix is not None)
    return [partners[source.path] for source in sources]


def _normalize(stem: str) -> str:
    """Operating systems differ in how they encode accents."""
    return unicodedata.normalize("NFC", stem)


def _match_by_keys(
    sources: list[Path],
    others: list[Path],
    conventions: list[tuple[list[str], list[str]]],
    allow_unused: bool,
) -> dict[Path, Path]:
    """Pair the paths by the first convention whose keys give a one-to-one match."""
    failures = []
    for source_keys, other_keys in conventions:
        left, right = _group_by_key(source_keys, sources), _group_by_key(other_keys, others)
        unmatched = [path for key in left.keys() - right.keys() for path in left[key]]
        if not allow_unused:
            unmatched += [path for key in right.keys() - left.keys() for path in right[key]]
        groups = [side[key] for key in left.keys() & right.keys() for side in (left, right)]
        ambiguous = [path for group in groups if len(group) > 1 for path in group]
        if not unmatched and not ambiguous:
            return {path: right[key][0] for path, key in zip(sources, source_keys, strict=True)}
        failures.append((sorted(unmatched), sorted(ambiguous)))
    unmatched, ambiguous = min(failures, key=lambda failure: len(failure[0]))
    if ambiguous:
        raise ValueError(f"{format_paths(ambiguous)}: these have one name, so cannot be paired")
    raise ValueError(f"{format_paths(unmatched)}: no partner of the same name")


def _generate_match_keys(
    left: list[str], right: list[str], allow_unused: bool
) -> Iterator[tuple[list[str], list[str]]]:
    """Yield the keys of both lists of stems under each naming convention, the strictest first."""
    yield left, right
    if not left or not right:
        return
    left, right = [stem.casefold() for stem in left], [stem.casefold() for stem in right]
    if not allow_unused:  # an unused p1b_mask must not match p1
        known = set(left)
        prefix_lists = (_list_prefixes(stem, r"[-_. ]+|(?<=\d)") for stem in right)
        yield (
            left,
            [next((x for x in prefixes if x in known), prefixes[0]) for prefixes in prefix_lists],
        )
    for stripped in _strip_common_suffixes(right, r".*"):
        yield left, stripped
    # A number in the inputs' suffix, as in plate_A01, identifies the input.
    yield _strip_common_suffixes(left, r"\D*")[-1], stripped


def _list_prefixes(stem: str, separator: str = r"[-_. ]+") -> list[str]:
    """Return `stem` and each prefix that precedes a separator and a letter, longest first."""
    ends = [match.start() for match in re.finditer(rf"(?:{separator})(?=[^\W\d_])", stem)]
    return [stem, *(stem[:end] for end in reversed(ends) if end)]


def _strip_common_suffixes(stems: list[str], pattern: str) -> list[list[str]]:
    """Strip successively longer suffixes that match `pattern` and end all stems: 21_a1 gives 21."""

    def has_common_suffix(prefixes: tuple[str, ...]) -> bool:
        suffixes = {stem[len(prefix) :] for stem, prefix in zip(stems, prefixes, strict=True)}
        return len(suffixes) == 1 and bool(re.fullmatch(pattern, suffixes.pop(), re.DOTALL))

    prefix_lists = zip(*map(_list_prefixes, stems), strict=False)
    return list(map(list, takewhile(has_common_suffix, prefix_lists)))


def _group_by_key(keys: Sequence[str], paths: Sequence[Path]) -> dict[str, list[Path]]:
    groups = defaultdict(list)
    for key, path in zip(keys, paths, strict=True):
        groups[key].append(path)
    return groups
