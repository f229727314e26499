"""Named profiles and config.yaml: finding them, following `extends`, and storing and editing them."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onebit.config import editing, folders, yamlfile
from onebit.config.files import FORMAT, check_name, locked, read_text, write_atomic
from onebit.config.layers import DEFAULT, Layer, Origin, Source, Stack, from_entries, from_file, normal_key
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


def chain(name: str, unsaved: tuple[Path, Layer] | None = None) -> tuple[Layer, ...]:
    """A profile's layers, weakest first. A base that is reached twice counts once, at its first place.

    `unsaved` is the profile's file and layer as they are about to be stored.
    """
    stored = find(name)
    top = unsaved[0] if unsaved else stored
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
        layer = unsaved[1] if unsaved and path == top else _read(path, Source(Origin.PROFILE, path.stem))
        for parent in layer.values.get("extends") or ():
            # A profile that extends its own name builds on the shipped one that it hides.
            hidden = shipped().get(parent) if parent == path.stem else None
            try:
                found = hidden or find(parent, path.parent)
            except UsageError as error:
                raise UsageError(f"{path}: extends: {error.message}", error.hint) from None
            visit(top if found == stored and not hidden else found, (*trail, path))
        done[path] = layer

    visit(top, ())
    return tuple(done.values())


def _checked_config(layer: Layer) -> Layer:
    if layer.values.get("extends"):
        raise UsageError(f"{folders.config_file()} cannot extend a profile.", "Put `extends` into a profile.")
    return layer


def stack(profile: str | None = None, command_line: Layer | None = None) -> Stack:
    """config.yaml, then the profile, then the command line."""
    layers: list[Layer] = []
    if (path := folders.config_file()).exists():
        layers.append(_checked_config(_read(path, Source(Origin.CONFIG))))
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


@dataclass(frozen=True)
class SettingsFile:
    """config.yaml or a profile, to be changed."""

    path: Path
    source: Source
    read_from: Path
    """Differs from `path` for a shipped profile, whose first change makes the user a copy."""

    @classmethod
    def config(cls) -> "SettingsFile":
        return cls(folders.config_file(), Source(Origin.CONFIG), folders.config_file())

    @classmethod
    def profile(cls, name: str) -> "SettingsFile":
        found = find(name)
        path = folders.profiles_dir() / found.name if found in shipped().values() else found
        return cls(path, Source(Origin.PROFILE, path.stem), found)

    def text(self) -> str:
        if self.source.origin is Origin.CONFIG and not self.path.exists():
            return f"format: {FORMAT}\n"
        return read_text(self.path if self.path.exists() else self.read_from)

    def stack(self, text: str) -> Stack:
        """What the file would come to with this text. Its own layer is the last."""
        layer = from_entries(yamlfile.parse(text, self.path), self.path, self.source)
        if self.source.origin is Origin.CONFIG:
            return Stack((_checked_config(layer),))
        return Stack((*stack().layers, *chain(str(self.read_from), (self.path, layer))))

    def change(self, edit: Callable[[str], str], check: Callable[[Stack], None] | None = None) -> bool:
        """Stores what `edit` makes of the text, unless it has a mistake. Gives whether that differs."""
        with locked(folders.state_dir() / "config.lock"):
            before = self.text()
            if (after := edit(before)) == before:
                return False
            changed = self.stack(after)
            if check:
                check(changed)
            write_atomic(self.path, after, changed.layers[-1].file_mode)
        return True


def set_key(key: str, value: Any) -> None:
    """Stores a parsed value in config.yaml."""
    file = SettingsFile.config()
    file.change(lambda text: editing.with_value(text, file.path, (key,), value))
