"""A study's table, read as its description says. Without one, the columns have our names."""

import csv
import dataclasses
import functools
import io
import os
import re
import tomllib
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import msgspec

from dgfreq.datasets.cache import file_stamps
from dgfreq.datasets.layout import Row, key_of, split_named
from dgfreq.datasets.parquet import parquet_lines
from dgfreq.datasets.table import Table
from dgfreq.errors import DatasetError
from dgfreq.files import read_text

# The fields, and what published tables call them. These names only shape advice.
_FIELDS = {
    "path": "path|file|image|img",
    "label": "label|class|dx|diagnos|categor|grade|target|^y$",
    "domain": "domain|site|hospital|cent[er]{2}|location|source|dataset|camera|place",
    "split": "split|fold|partition",
    "subject": "subject|patient|lesion|case|person|participant|slide|mrn|^pid$",
    "group": "^group$",
}
# What spreadsheets and pandas write where a value is missing.
_MISSING = re.compile(r"nan|null|#?n/a|<na>|#[a-z/0]+[!?]", re.I)
# "{id}", or "{id:03}" to pad it with zeros.
_COLUMN = re.compile(r"\{([^{}]+?)(?::0(\d+)d?)?\}")
_UNUSED_SPLITS = ("unused", "id_val", "id_test")


class Description(msgspec.Struct, forbid_unknown_fields=True):
    """A field is a column or a pattern of columns: by default the column of its name, if any.

    Attributes:
        splits, classes: new names for the values of `split` and of `label`.
        tables: by domain, the entries that differ for it, if each domain has a table.
    """

    table: str = ""
    path: str | None = None
    label: str | None = None
    domain: str | None = None
    split: str | None = None
    subject: str | None = None
    group: str | None = None
    metric: str = ""
    splits: dict[str, str] = {}
    classes: dict[str, str] = {}
    tables: dict[str, dict[str, str]] = {}


def descriptions_in(file: Path) -> dict[str, Description]:
    """Each table's description, by the name of its domain if it has no such column."""
    if file.suffix.lower() != ".toml":
        return {file.stem: Description(file.name)}
    try:
        entries = tomllib.loads(read_text(file))
        tables = msgspec.convert(entries, Description).tables or {file.stem: {}}
        return {name: msgspec.convert(entries | tables[name], Description) for name in tables}
    except (tomllib.TOMLDecodeError, msgspec.ValidationError) as error:
        known = ", ".join(Description.__struct_fields__)
        raise DatasetError(f"{file}: {error}. A description has text for {known}.") from None


def _lines(file: Path, wanted: set[str]) -> tuple[list[str], Iterator[tuple[int, list[str]]]]:
    """The header and the numbered lines below it. Without the `wanted` keys, the likeliest."""
    if file.suffix.lower() == ".parquet":
        return parquet_lines(file)
    if file.suffix.lower() in (".xlsx", ".xls", ".ods"):
        raise DatasetError(f'{file} is a workbook. Save its sheet as "CSV UTF-8".')
    text, candidates = read_text(file), []
    for separator in ",;\t|":
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        # A spreadsheet may have a title above the header.
        for _, cells in zip(range(100), reader, strict=False):
            if wanted.issubset(map(key_of, cells)):
                return cells, ((reader.line_num, line) for line in reader)
            candidates.append(cells)
    return max(candidates, key=lambda cells: sum(map(bool, cells)), default=[]), iter(())


def _advice(file: Path, header: Sequence[str]) -> str:
    lines = [f"table = {file.name!r}"]
    for name, usual in _FIELDS.items():
        guesses = [column.strip() for column in header if re.search(usual, key_of(column))]
        lines.append(f"{name} = {guesses[0]!r}" if guesses else f"# {name} = 'a column'")
    lines[1] += "  # Or a pattern of columns, such as 'images/{id}.jpg'."
    lines += ["# [splits]  # If they are not called train, val and test.", "# 0 = 'train'"]
    return (
        f"Its columns are {', '.join(filter(None, header))}. Check this description, save it "
        "beside the table as study.toml, and give that as --data_dir:\n  " + "\n  ".join(lines)
    )


@functools.lru_cache(2**16)
def _value(cell: str) -> str:
    """Empty if it is missing. A column of whole numbers is often saved as 1.0, 2.0 and so on."""
    return "" if _MISSING.fullmatch(cell := cell.strip()) else re.sub(r"^(\d+)\.0+$", r"\1", cell)


def _filler(pattern: str, header: Sequence[str]) -> Callable[[list[str]], str]:
    """From a line's cells to the pattern's text, which is empty if one of its columns is."""
    start, *texts = _COLUMN.split(pattern)[::3]
    columns = [(header.index(key_of(name)), int(n or 0)) for name, n in _COLUMN.findall(pattern)]

    def fill(cells: list[str]) -> str:
        filled = start
        for (column, width), text in zip(columns, texts, strict=True):
            if not (value := _value(cells[column])):
                return ""
            filled += value.zfill(width) + text
        return filled

    return fill


def _records(
    file: Path, description: Description, required: Sequence[str], notes: list[str]
) -> Iterator[tuple[int, dict[str, str]]]:
    """The number and the fields of each line that is not blank."""
    described = {name: getattr(description, name) for name in _FIELDS}
    described |= {name: name for name in required if not described[name]}
    patterns = {k: text if "{" in text else f"{{{text}}}" for k, text in described.items() if text}
    wanted = {key_of(name): name for name, _ in _COLUMN.findall("".join(patterns.values()))}
    written, lines = _lines(file, set(wanted))
    header = list(map(key_of, written))
    if missing := [name for key, name in wanted.items() if key not in header]:
        raise DatasetError(f"{file} has no column {', '.join(missing)}. {_advice(file, written)}")
    for name in [name for name in _FIELDS if described[name] is None and name in header]:
        patterns[name], wanted[name] = f"{{{name}}}", name
    if repeated := [name for key, name in wanted.items() if header.count(key) > 1]:
        raise DatasetError(f"{file} has two columns called {repeated[0]}. Keep one.")
    if ignored := [name.strip() for name in written if key_of(name) not in ("", *wanted)]:
        notes.append(f"Ignored the columns {', '.join(ignored)} of {file.name}.")
    likely = [name.strip() for name in written if re.search(_FIELDS["subject"], key_of(name))]
    if likely and "label" in required and "subject" not in patterns:
        notes.append(
            f"The column {likely[0]} looks like a subject, whose images may now both train and "
            f"validate. Call it subject, or write subject = {likely[0]!r} in a description."
        )
    fillers = {name: _filler(pattern, header) for name, pattern in patterns.items()}
    for line, cells in lines:
        if "".join(cells[len(header) :]).strip():
            raise DatasetError(f"{file}, line {line}: more cells than the header has. Add quotes.")
        if "".join(cells).strip():
            cells += [""] * (len(header) - len(cells))
            yield line, {name: fill(cells) for name, fill in fillers.items()}


def _renamer(names: Mapping[str, str]) -> Callable[[str], str]:
    """An old name stands for its other spellings too, and a * in it for any text."""
    patterns = {re.escape(key_of(old)).replace(r"\*", ".*"): new for old, new in names.items()}

    @functools.cache
    def rename(value: str) -> str:
        matches = (new for old, new in patterns.items() if re.fullmatch(old, key_of(value)))
        return names.get(value) or next(matches, value)

    return rename


def _rows(
    file: Path, description: Description, records: Iterator[tuple[int, dict[str, str]]]
) -> Iterator[tuple[int, Row]]:
    """The rows that are used, with the description's names for their splits and classes."""
    split_of, class_of = _renamer(description.splits), _renamer(description.classes)
    spellings: dict[tuple[str, str], str] = {}
    for line, fields in records:
        if key_of(split := split_of(fields.pop("split", ""))) in _UNUSED_SPLITS:
            continue
        for name in ("label", "subject"):  # R's missing value, though a domain may be called so.
            if fields.get(name) == "NA" and "NA" not in description.classes:
                fields[name] = ""
        if empty := [name for name, value in fields.items() if not value and name != "subject"]:
            raise DatasetError(
                f"{file}, line {line}: the {empty[0]} is empty or N/A. Fill or remove the row."
            )
        row = Row(**fields, name=(), split=split_named(split))
        if split and not row.split:
            raise DatasetError(
                f"{file}, line {line}: the split is {split!r}. Write train, val, test or unused, "
                f"or name it in a description:\n  table = {file.name!r}\n  [splits]\n"
                f"  {split!r} = 'train'"
            )
        row.label = unicodedata.normalize("NFKC", row.label)
        twin = spellings.setdefault((key_of(row.domain), key_of(row.label)), row.label)
        if twin != row.label and not description.classes.keys() >= {twin, row.label}:
            raise DatasetError(
                f"{file}, line {line}: the labels {twin} and {row.label} differ only in letter "
                "case or separator. Spell them alike, or name both in a description's [classes]."
            )
        row.label = class_of(row.label)
        yield line, row


def _images_folder(file: Path, folders: Sequence[Path], rows: Sequence[Row]) -> Path:
    """The one of `folders` from which the paths start."""
    for row in rows:
        row.path = os.path.expanduser(row.path.replace("\\", "/"))
    for folder in folders:
        if any((folder / row.path).is_file() for row in rows[:: len(rows) // 100 + 1]):
            return folder
    raise DatasetError(
        f"The images of {file} are not there, such as {folders[0] / rows[0].path}. Put them there, "
        f"or say where they are in a description:\n  table = {file.name!r}\n"
        "  path = 'images/{path}.jpg'"
    )


def read_table(source: Path, required: Sequence[str], notes: list[str]) -> Table:
    """A table, or those of a description. The order of their lines is irrelevant."""
    source = Path(os.path.abspath(source))
    files = [source.parent / os.path.expanduser(d.table) for d in descriptions_in(source).values()]
    table, its_notes = _read(source, tuple(required), file_stamps([source, *files]))
    notes += its_notes
    return dataclasses.replace(table)


@functools.lru_cache(1)  # Each run of a plan asks for the domains.
def _read(source: Path, required: Sequence[str], stamps: str) -> tuple[Table, list[str]]:
    table, notes = Table(source.parent), list[str]()
    domains: dict[str, Row] = {}  # By key, the first row.
    line_of: dict[str, int] = {}
    subjects: dict[str, str] = {}  # The first spelling of each.
    for name, description in descriptions_in(source).items():
        file = table.folder / os.path.expanduser(description.table)
        if not file.is_file():
            raise DatasetError(f"{source} must name its table, and {file} is no file.")
        try:
            rows = dict(_rows(file, description, _records(file, description, required, notes)))
        except csv.Error as error:
            raise DatasetError(f"{file} is not a CSV file: {error}.") from None
        if not rows:
            raise DatasetError(f"{file} has no rows to use.")
        folder = str(_images_folder(file, [table.folder, file.parent], list(rows.values())))
        for line, row in rows.items():
            row.path = os.path.abspath(os.path.join(folder, row.path))
            row.domain = row.domain or name
            if row.path in line_of:
                raise DatasetError(
                    f"{file}, lines {line_of[row.path]} and {line}: {row.path} twice. Keep one."
                )
            first = domains.setdefault(key_of(row.domain), row)
            if bool(row.split) != bool(first.split):
                raise DatasetError(
                    f"{file}, line {line_of[first.path] if row.split else line}: the split is "
                    f"empty, though other rows of {row.domain} have one. Write train, val or test."
                )
            line_of[row.path], row.domain = line, first.domain
            row.subject = subjects.setdefault(row.subject.casefold(), row.subject)
        table.rows += rows.values()
    table.rows.sort(key=lambda row: (os.path.basename(row.path), row.path))
    names = [domains[key].domain for key in sorted(domains)]
    table.domains = {name: f"{name} in {source}" for name in names}
    return table, notes
