"""Named profiles and config.yaml: finding them, following `extends`, and storing and editing them."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from onebit.config import folders, yamlfile
from onebit.config.files import FORMAT, check_name, locked, read_text, write_atomic
from onebit.config.layers import (
    DEFAULT,
    Layer,
    Origin,
    Source,
    Stack,
    displaced_by,
    from_entries,
    from_file,
    normal_key,
)
from onebit.config.listings import listing
from onebit.errors import OnebitError, UsageError, did_you_mean

_MAX_FILES = 32
_SUFFIXES = (".yml", ".yaml")
_WITHOUT_AN_OPTION = ("description", "presets", "keep_loaded", "preload", "default_model", "model_dirs")


def _in_folder(folder: Path) -> dict[str, Path]:
    files = sorted(folder.glob("[!.]*"), reverse=True) if folder.is_dir() else []
    return {path.stem: path for path in files if path.suffix.lower() in _SUFFIXES}


@listing
def shipped() -> dict[str, Path]:
    return _in_folder(folders.shipped("profiles"))


def own() -> dict[str, Path]:
    return _in_folder(folders.profiles_dir())


@listing
def available() -> dict[str, Path]:
    """A user's profile hides a shipped one of the same name."""
    return dict(sorted((shipped() | own()).items()))


@listing
def _by_lower_name() -> dict[str, Path]:
    return {name.lower(): path for name, path in reversed(available().items())}


@listing
def _read(path: Path, source: Source) -> Layer:
    return from_file(path, source)


def find(name: str, base: Path | None = None) -> Path:
    """A profile by name, in any letter case, or by the path of its file."""
    if name.lower().endswith(_SUFFIXES):
        path = ((base or Path()) / Path(name).expanduser()).absolute()
        if "/" in name or path.exists():
            return path
        name = Path(name).stem
    known = available()
    found = known.get(name) or _by_lower_name().get(name.lower())
    if not found:
        raise UsageError(
            f"There is no profile named {name!r}.", f"{did_you_mean(name, known)}See `onebit profile list`."
        )
    return found


def chain(name: str) -> tuple[Layer, ...]:
    """A profile's layers, weakest first. A base that is reached twice counts once, at its first place."""
    done: dict[Path, Layer] = {}

    def visit(path: Path, trail: tuple[Path, ...]) -> None:
        if path in trail:
            circle = " -> ".join(each.stem for each in (*trail, path))
            raise UsageError(
                f"Profiles extend each other in a circle: {circle}.", f"Edit `extends` in {trail[-1]}."
            )
        if path in done:
            return
        if len(trail) + len(done) >= _MAX_FILES:
            raise UsageError(f"{name} extends more than {_MAX_FILES} profiles.", "Merge some of them.")
        layer = _read(path, Source(Origin.PROFILE, path.stem))
        for parent in layer.values.get("extends") or ():
            # A profile that extends its own name builds on the shipped one that it hides.
            hidden = shipped().get(parent) if parent == path.stem else None
            try:
                found = hidden or find(parent, path.parent)
            except UsageError as error:
                raise UsageError(f"{path}: extends: {error.message}", error.hint) from None
            visit(found, (*trail, path))
        done[path] = layer

    visit(find(name), ())
    return tuple(done.values())


def stack(profile: str | None = None, command_line: Layer | None = None) -> Stack:
    """config.yaml, then the profile, then the command line."""
    layers: list[Layer] = []
    if (path := folders.config_file()).exists():
        layers.append(_read(path, Source(Origin.CONFIG)))
        if layers[0].values.get("extends"):
            raise UsageError(f"{path} cannot extend a profile.", "Move `extends` into a profile.")
    if profile:
        layers += chain(profile)
    if command_line:
        layers.append(command_line)
    return Stack(tuple(layers), find(profile).stem if profile else None)


def readable_stacks() -> Iterator[Stack]:
    """config.yaml alone, and then with each profile. Those that have a mistake are left out."""
    for name in (None, *available()):
        with suppress(OnebitError):
            yield stack(name)


def path_to_save(name: str, force: bool = False) -> Path:
    existing = own().get(check_name(name, "a profile"))
    if existing and not force:
        raise UsageError(f"The profile {name} exists: {existing}.", "Pick another name, or add --force.")
    if existing:
        kept_when_replaced(existing)  # A mistake is to show before the work whose result is to be saved.
    return existing or folders.profiles_dir() / f"{name}.yaml"


def kept_when_replaced(path: Path) -> Mapping[str, Any]:
    """What was typed into a profile's file, and no option could give again. A mistake in the rest does not matter."""
    try:
        entries = [each for each in _entries(path) if normal_key(each.key) in ("format", *_WITHOUT_AN_OPTION)]
        return from_entries(entries, path).values
    except UsageError as error:
        raise UsageError(error.message, f"{error.hint} Or remove the profile, to start anew.") from None


def _entries(path: Path) -> list[yamlfile.Entry]:
    return yamlfile.read_entries(path) if path.exists() else []


def keys_in(path: Path) -> list[str]:
    return [normal_key(each.key) for each in _entries(path)]


def save(name: str, values: Mapping[str, Any], force: bool = False) -> Path:
    check_name(name, "a profile")
    with locked(folders.state_dir() / "config.lock"):
        path = path_to_save(name, force)
        kept = {key: value for key, value in kept_when_replaced(path).items() if key not in values}
        write_atomic(
            path, yamlfile.dump({"format": FORMAT, **values, **kept}), Layer(DEFAULT, values).file_mode
        )
    return path


def remove(name: str) -> Path:
    mine = own()
    if name not in mine:
        if find(name) in shipped().values():
            raise UsageError(
                f"{name} ships with onebit and cannot be removed.", "It does nothing unless named."
            )
        raise UsageError(f"You have no profile named exactly {name!r}.", "See `onebit profile list`.")
    if name not in shipped() and (users := [each for each, path in mine.items() if _extends(path, name)]):
        raise UsageError(f"{name} is extended by {', '.join(users)}.", "Remove or edit those first.")
    mine[name].unlink()
    return mine[name]


def _extends(path: Path, name: str) -> bool:
    try:
        return path.stem != name and name in (from_file(path).values.get("extends") or ())
    except UsageError:
        return False


def set_key(key: str, value: Any) -> None:
    """Store a parsed value; None removes the key."""
    path = folders.config_file()
    if key == "extends":
        raise UsageError(
            "config.yaml cannot extend a profile.", "Use `onebit profile save NAME --profile BASE`."
        )
    with locked(folders.state_dir() / "config.lock"):
        text = read_text(path) if path.exists() else f"format: {FORMAT}\n"
        entries = yamlfile.parse(text, path)
        replaced_keys = (key, displaced_by(key, value) or f"no_{key}")
        replaced = [entry for entry in entries if normal_key(entry.key) in replaced_keys]
        expected = dict(from_entries([e for e in entries if e not in replaced], path).values)

        lines = text.removesuffix("\n").split("\n") if text else []
        for entry in reversed(replaced):
            del lines[entry.line - 1 : entry.last_line]
        if value is not None:
            expected[key] = value
            at = replaced[0].line - 1 if replaced else len(lines)
            lines[at:at] = yamlfile.dump({key: value}).removesuffix("\n").split("\n")
        edited = "".join(f"{line}\n" for line in lines)

        try:
            intact = from_entries(yamlfile.parse(edited, path), path).values == expected
        except UsageError:
            intact = False
        if not intact:
            raise UsageError(
                f"{path} is laid out in a way that onebit cannot edit safely.", "Edit it by hand."
            )
        write_atomic(path, edited, Layer(DEFAULT, expected).file_mode)
