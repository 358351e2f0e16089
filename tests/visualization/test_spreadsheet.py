import openpyxl

from coal_d2.visualization.spreadsheet import write_workbook


def test_workbook_stores_formulas_and_links_as_text(tmp_path):
    texts = ["=1+1", "{=A1}", "mailto:a", "007"]
    write_workbook(tmp_path / "a.xlsx", {"Lumps": {"class": texts}})
    cells = openpyxl.load_workbook(tmp_path / "a.xlsx")["Lumps"]["A"][1:]
    assert [(cell.value, cell.data_type, cell.hyperlink) for cell in cells] == [(text, "s", None) for text in texts]


def test_workbook_stores_numbers_empty_cells_and_invalid_file_names(tmp_path):
    write_workbook(tmp_path / "a.xlsx", {"Lumps": {"value": [1 / 3, None, 2, "caf\udce9"]}})
    cells = openpyxl.load_workbook(tmp_path / "a.xlsx")["Lumps"]["A"]
    assert [cell.value for cell in cells] == ["value", 0.333333, None, 2, "caf\\udce9"]
