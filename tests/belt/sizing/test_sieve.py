import openpyxl
import pytest

from coal_d2 import CoalError
from coal_d2.belt.sizing.sieve import read_sieve_analysis

EXPECTED_PASSING = [0.04, 0.18, 0.52, 0.91]
TABLE_LAYOUTS = {
    "tare": "Sieve (mm),Tare (g),Gross (g)\n50.8,520,700\n25.4,505,1285\n12.7,480,1160\n6.35,455,735\npan,370,450",
    "tare and net": "Size mm,Mass of sieve,Sieve + coal,Mass retained\n50.8,5,23,18\n25.4,5,83,78\n12.7,5,73,68\n"
    "6.35,5,33,28\nPan,5,13,8",
    "running total": "Sieve (mm),Cumulative weight (g)\n50.8,180\n25.4,960\n12.7,1640\n6.35,1920\npan,2000",
    "running total and a total": "mm;Cum. retained (kg)\n50,8;1,8\n25,4;9,6\n12,7;16,4\n6,35;19,2\nTotal;20",
    "every column": "Sieve (mm),Retained (g),% retained,Cum % retained,% passing,Spec min passing\n50.8,180,9,9,91,80\n"
    "25.4,780,39,48,52,30\n12.7,680,34,82,18,10\n6.35,280,14,96,4,0\nPan,80,4,100,0,\nTotal,2000,100,,,",
    "inches": "Sieve,Opening (in.),Passing (%)\na,2,91\nb,1,52\nc,0.5,18\nd,0.25,4",
    "fractions": 'Sieve,Passing (%)\n2 in.,91\n"1""",52\n1/2 in.,18\n¼ in,4',
    "a row of units": "Sieve size,Passing\ncm,%\n5.08,91\n2.54,52\n1.27,18\n0.635,4",
    "sizes last": "Mass (g),Size (mm)\n18,50.8\n78,25.4\n68,12.7\n28,6.35\n200,Total",
    "size in mm": "Size in mm,Passing in %\n50.8,91\n25.4,52\n12.7,18\n6.35,4",
    "ranges": "Size fraction (mm),Mass (%)\n+50.8,9\n-50.8+25.4,39\n12.7-25.4,34\n12.7 x 6.35,14\n-6.35,4",
}


@pytest.mark.parametrize(
    "text",
    [
        "size_mm,passing\n6.3,10\n12.5,45.5\n25,100\n",
        "\ufeffLab report, May\r\n\r\nSieve (mm);Passing (%);\r\n25;100 %;\r\n12,5;45,5 %;\r\n;;\r\n6,3;10 %;\r\n",
        'Sieve no.,Opening (µm),Mass retained (g)\n1,25000,0\n2,12500,"109,0"\n3,6300,71\n,Pan,20\n,Total,200\n',
        "Aperture\tCumulative retained\n25\t0\n12.5\t0.545\n6.3\t0.9\n",
    ],
)
def test_csv_dialects(text, tmp_path):
    (tmp_path / "lab.csv").write_text(text, encoding="utf-8")
    analysis = read_sieve_analysis(tmp_path / "lab.csv")
    assert analysis.sizes == pytest.approx([6.3, 12.5, 25])
    assert analysis.passing == pytest.approx([0.1, 0.455, 1])


@pytest.mark.parametrize("layout", TABLE_LAYOUTS)
def test_table_layouts(layout, tmp_path):
    (tmp_path / "lab.csv").write_text(TABLE_LAYOUTS[layout], encoding="utf-8-sig", newline="\r\n")
    analysis = read_sieve_analysis(tmp_path / "lab.csv")
    assert analysis.sizes == pytest.approx([6.35, 12.7, 25.4, 50.8])
    assert analysis.passing == pytest.approx(EXPECTED_PASSING)


@pytest.mark.parametrize(
    ("header", "sieves"),
    [("Sieve No.", "4 8 16 30"), ("Sieve", "#4 #8 #16 #30"), ("Tyler mesh", "4 8 14 28"), ("µm", "4750 2360 1180 600")],
)
def test_mesh_numbers_are_converted_to_apertures(header, sieves, tmp_path):
    rows = [f"{size},{mass}" for size, mass in zip([*sieves.split(), "pan"], (45, 195, 170, 70, 20))]
    (tmp_path / "lab.csv").write_text("\n".join([f"{header} size,Retained (g)", *rows]), encoding="utf-8")
    analysis = read_sieve_analysis(tmp_path / "lab.csv")
    assert analysis.sizes == pytest.approx([0.6, 1.18, 2.36, 4.75])
    assert analysis.passing == pytest.approx(EXPECTED_PASSING)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("size,passing\n6,10\n13,n/a\n25,100\n", "line 3"),
        ("size,passing\n6,50\n13,30\n25,20\n", "cumulative"),
        ("size,passing\n6,3,10\n13,30\n25,100\n", "decimal commas"),
        ("size,passing\n#REF!,5\n6,10\n13,30\n25,100\n", "line 2"),
        ("size,mass\n6,50\n13,300\n25,20\n", "pan"),
    ],
)
def test_malformed_table_is_rejected(text, message, tmp_path):
    (tmp_path / "lab.csv").write_text(text)
    with pytest.raises(CoalError, match=message):
        read_sieve_analysis(tmp_path / "lab.csv")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Sieve,Retained (g)\n4,45\n8,195\n16,170\npan,20", "mesh numbers or lengths"),
        ("Sieve no.,Passing\n1,90\n2,50\n3,10", "not a standard mesh"),
        ("mm,Cumulative mass (g)\n50,18\n25,60\n13,90", "pan"),
        ("mm,Passing A,Passing B\n50,90,80\n25,50,30\n13,20,10", "disagree"),
        ("mm,Retained %\n50,9\n25,48\n13,82\npan,100", "cumulative"),
    ],
)
def test_ambiguous_table_is_rejected(text, message, tmp_path):
    (tmp_path / "lab.csv").write_text(text)
    with pytest.raises(CoalError, match=message):
        read_sieve_analysis(tmp_path / "lab.csv")


def write_workbook(path, *sheets, number_format="General"):
    workbook = openpyxl.Workbook()  # its first sheet stays empty
    for rows in sheets:
        sheet = workbook.create_sheet()
        for row in rows:
            sheet.append(row)
        for cell in sheet["B"]:
            cell.number_format = number_format
    workbook.save(path)
    return path


@pytest.mark.parametrize(
    "title",
    [
        "Screen test 14,Total mass 8.2 kg,\n,,",
        "Screen test; total mass 8.2 kg",
        "Screen no.,Sample mass (kg)\n14,8.2",
    ],
)
def test_title_with_the_words_of_a_header_is_skipped(title, tmp_path):
    (tmp_path / "lab.csv").write_text(f"{title}\n{TABLE_LAYOUTS['size in mm']}")
    assert read_sieve_analysis(tmp_path / "lab.csv").passing == pytest.approx(EXPECTED_PASSING)


@pytest.mark.parametrize("encoding", ["gbk", "utf-16"])
def test_csv_encodings(encoding, tmp_path):
    text = "粒级/mm,产率/%\n+100,9\n100-50,39\n50-25,34\n25-13,14\n-13,4\n合计,100\n"
    (tmp_path / "lab.csv").write_text(text, encoding=encoding)
    assert read_sieve_analysis(tmp_path / "lab.csv").passing == pytest.approx(EXPECTED_PASSING)


@pytest.mark.parametrize(("number_format", "divisor"), [("General", 1), ("0.0%", 100), ('0.0"%"', 1)])
def test_workbook_percentages_are_read_as_displayed(number_format, divisor, tmp_path):
    rows = [(size, percentage / divisor) for size, percentage in [(50, 9), (25, 39), (13, 34), (6, 14)]]
    path = write_workbook(tmp_path / "lab.xlsx", [("Sieve (mm)", "Retained (%)"), *rows], number_format=number_format)
    assert read_sieve_analysis(path).passing == pytest.approx(EXPECTED_PASSING)


def test_workbook_with_two_analyses_is_rejected(tmp_path):
    rows = [("mm", "Passing"), (50, 90), (25, 50), (13, 20)]
    with pytest.raises(CoalError, match="Sheet1, Sheet2"):
        read_sieve_analysis(write_workbook(tmp_path / "lab.xlsx", rows, rows))


def test_workbook_error_names_the_sheet_and_row(tmp_path):
    rows = [("mm", "Passing"), (50, 90), (25, "n/a"), (13, 20)]
    with pytest.raises(CoalError, match="sheet Sheet1, row 3"):
        read_sieve_analysis(write_workbook(tmp_path / "lab.xlsx", rows))


@pytest.mark.parametrize(("name", "message"), [("lab.xlsx", "not a readable workbook"), ("lab.xls", "not supported")])
def test_unreadable_workbook_is_rejected(name, message, tmp_path):
    (tmp_path / name).write_bytes(b"\xd0\xcf\x11\xe0")
    with pytest.raises(CoalError, match=message):
        read_sieve_analysis(tmp_path / name)
