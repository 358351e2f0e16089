"""Class names, and the material that a name denotes."""

import unicodedata
from functools import lru_cache

DEFAULT_CLASS_NAME = "lump"  # the only class of a class-agnostic model
COAL = "coal"
GANGUE = "gangue"

# The names of coal and of gangue, by language. "Rock" and "stone" are absent, because a quarry's product has them too.
_NAMES_BY_LANGUAGE = {
    "English": ("coal", "gangue, coal gangue, waste rock, refuse, reject, rejects, discard"),
    "Chinese": ("煤, 煤炭, 煤块, 煤塊, 块煤, 塊煤, 原煤, 精煤", "矸, 矸石, 煤矸石, 废石, 廢石"),
    "Pinyin": ("mei, meitan, meikuai", "gan, ganshi, gangshi, meiganshi"),
    "Russian": ("уголь", "порода, пустая порода"),
    "Ukrainian": ("вугілля", "пуста порода, порожня порода"),
    "Kazakh": ("көмір", "бос жыныс"),  # noqa: RUF001
    "Mongolian": ("нүүрс", "хоосон чулуулаг"),
    "Polish": ("węgiel, wegiel", "skała płonna, skala plonna, kamień, kamien"),
    "Czech": ("uhlí, uhli", "hlušina, hlusina"),
    "Serbian": ("ugalj, угаљ", "jalovina, јаловина"),
    "German": ("kohle, steinkohle, braunkohle", "berge, gangart, taubes gestein"),
    "French": ("charbon, houille", "stérile, sterile"),
    "Spanish": ("carbón, carbon", "ganga, estéril, esteril"),
    "Portuguese": ("carvão, carvao", "rejeito"),
    "Turkish": ("kömür, komur", "gang, pasa, yantaş, yan taş"),
    "Indonesian": ("batubara, batu bara", "pengotor, batuan pengotor"),
    "Vietnamese": ("than, than đá", "đá thải, xít, đá xít"),
    "Hindi": ("कोयला", "गैंग, आधात्री"),
    "Persian": ("زغال, زغال سنگ", "باطله"),
    "Japanese": ("石炭", "ボタ, ぼた, ズリ, ずり, 脈石"),
    "Korean": ("석탄", "경석, 폐석, 맥석"),
}


def normalize_class_name(name: str) -> str:
    """Return the key by which class names are compared, which ignores case and surrounding whitespace."""
    return name.strip().casefold()


@lru_cache(maxsize=1024)
def get_material(class_name: str) -> str | None:
    """Return COAL or GANGUE if `class_name` is a usual name of that material in any listed language, or else None."""
    name = unicodedata.normalize("NFKC", normalize_class_name(class_name)).replace("_", " ").replace("-", " ")
    for coal_names, gangue_names in _NAMES_BY_LANGUAGE.values():
        if name in coal_names.split(", "):
            return COAL
        if name in gangue_names.split(", "):
            return GANGUE
    return None


def is_class_selected(class_name: str, requested_name: str) -> bool:
    """Return whether a name from an option selects a class. "coal" and "gangue" select theirs in any language."""
    return normalize_class_name(requested_name) in (normalize_class_name(class_name), get_material(class_name))
