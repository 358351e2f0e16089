"""Map the pixel values of mask images to class names."""

import re
from pathlib import Path

from coal_d2.data.dataset import Problems
from coal_d2.data.formats.mask_pixels import WHITE
from coal_d2.data.normalization import IGNORE_CLASS
from coal_d2.io.files import read_text
from coal_d2.structures.classes import DEFAULT_CLASS_NAME
from coal_d2.utils.errors import CoalError

# A gray level or palette index, or an (R, G, B) color.
MaskValue = int | tuple[int, ...]

_VOC_BORDER_COLOR = 0xE0E0C0
_MAX_CLASS_ID_COLOR = 0x202020  # packed colors up to this one are taken for class ids stored as gray levels
_CLASS_ASSIGNMENT = re.compile(
    r"""[\s,;]* (?P<name>[^=,;]+?) \s*=\s*
    (?: \#(?P<hex>[0-9a-fA-F]{6}) | \(? (?P<decimal>\d+ (?:\s*,\s*\d+\s*,\s*\d+)?) \)? )
    [\s,;]*""",
    re.VERBOSE,
)


def parse_classes(text: str, first_value: int = 1) -> dict[MaskValue, str]:
    """Parse the `--classes` option into class names by value.

    Args:
        text: "coal=128,0,0 gangue=#008000", "coal=1,gangue=2" or "coal,gangue".
        first_value: the value of the first name, if `text` is a plain list.
    """
    if "=" not in text:
        return {value: name.strip() for value, name in enumerate(text.split(","), first_value)}
    if _CLASS_ASSIGNMENT.sub("", text):
        raise CoalError(f"--classes {text}: expected a form like 'coal=128,0,0 gangue=0,128,0' or 'coal=1 gangue=2'")
    class_names: dict[MaskValue, str] = {}
    for match in _CLASS_ASSIGNMENT.finditer(text):
        if match["hex"]:
            components = tuple(bytes.fromhex(match["hex"]))
        else:
            components = tuple(map(int, match["decimal"].split(",")))
        value = components if len(components) == 3 else components[0]
        class_names[value] = match["name"]
    return class_names


def read_labelmap(path: Path) -> dict[MaskValue, str]:
    """Read CVAT's labelmap.txt, whose lines have the form `name:r,g,b::`. Black is omitted."""
    class_names: dict[MaskValue, str] = {}
    for name, *components in re.findall(r"^([^#\n].*?):(\d+), *(\d+), *(\d+):", read_text(path), re.MULTILINE):
        color = tuple(map(int, components))
        if any(color):
            class_names[color] = name
    return class_names


def map_colors_to_classes(
    root: Path,
    colors: set[int],
    class_names: dict[MaskValue, str],
    palette_indices: dict[int, int],
    problems: Problems,
) -> dict[int, str]:
    """Return a class name for each color.

    Args:
        root: the data set's directory, for messages.
        colors: the packed RGB colors in all masks, except the background.
        class_names: the names from `--classes` or labelmap.txt.
        palette_indices: the palette index of each packed color that has one.
        problems: receives a problem for each color without a name.
    """
    ignore_colors = _find_ignore_colors(colors, palette_indices)
    is_binary = len(colors - ignore_colors) == 1 and class_names.keys() <= {1}
    names_by_color = {}
    for color in sorted(colors):
        rgb = tuple(color.to_bytes(3))
        is_gray = len(set(rgb)) == 1
        name = class_names.get(rgb)
        if not name and (color in palette_indices or is_gray):
            name = class_names.get(palette_indices.get(color, rgb[0]))

        if name:
            names_by_color[color] = name
        elif color in ignore_colors:
            names_by_color[color] = IGNORE_CLASS
        elif is_binary:
            names_by_color[color] = class_names.get(1, DEFAULT_CLASS_NAME)
        else:
            value_text = str(rgb[0]) if is_gray else ",".join(map(str, rgb))
            names_by_color[color] = f"value_{value_text.replace(',', '_')}"
            add_problem = problems.add_error if class_names else problems.add_warning
            add_problem(root, f"the mask value {value_text} has no name; name it with --classes 'NAME={value_text}'")
    return names_by_color


def _find_ignore_colors(colors: set[int], palette_indices: dict[int, int]) -> set[int]:
    """White is the conventional ignore value next to the class ids 1, 2, ..., but a class next to other colors."""
    has_only_class_ids = all(color <= _MAX_CLASS_ID_COLOR for color in colors - {_VOC_BORDER_COLOR, WHITE})
    if len(colors) > 1 and WHITE not in palette_indices and has_only_class_ids:
        return {_VOC_BORDER_COLOR, WHITE}
    return {_VOC_BORDER_COLOR}
