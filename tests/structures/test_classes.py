import unicodedata

import pytest

from coal_d2.structures.classes import get_material, is_class_selected


@pytest.mark.parametrize("name", ["Coal ", "煤", "Уголь", "Węgiel", "Kohle", "batu_bara", "KÖMÜR", "कोयला"])
def test_usual_names_of_coal(name):
    assert get_material(name) == "coal"


@pytest.mark.parametrize("name", ["GANGUE", "矸石", "煤矸石", "coal-gangue", "Порода", "skała_płonna", "Berge"])
def test_usual_names_of_gangue(name):
    assert get_material(name) == "gangue"


def test_decomposed_accents_are_recognized():
    assert get_material(unicodedata.normalize("NFD", "carbón")) == "coal"


@pytest.mark.parametrize("name", ["lump", "rock", "charcoal", ""])
def test_other_names_have_no_material(name):
    assert get_material(name) is None


def test_material_selects_its_class_in_any_language():
    assert is_class_selected("矸石", "Gangue")


def test_class_name_does_not_select_its_synonym():
    assert not is_class_selected("矸石", "refuse")
