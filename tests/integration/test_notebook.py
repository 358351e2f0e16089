import nbformat
from helpers import ROOT
from nbclient import NotebookClient


def test_quickstart_notebook_runs_and_displays_its_images(tmp_path):
    notebook = nbformat.read(ROOT / "examples" / "quickstart.ipynb", as_version=4)
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    _, training, evaluation, overlay, sizes = [
        [output["data"] for output in cell.outputs if "data" in output]
        for cell in notebook.cells
        if cell.cell_type == "code"
    ]
    assert training[-1]["text/html"].count("<img") == 3
    assert "'AP50'" in evaluation[-1]["text/plain"]
    assert "image/png" in overlay[-1]
    assert "image/png" in sizes[-1]
