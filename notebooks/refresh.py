"""Run notebooks in place, and store outputs that are small and need no kernel to show."""

import base64
import io
import os
import sys
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from PIL import Image

WIDGET = "application/vnd.jupyter.widget-view+json"


def lasting(outputs):
    """Without progress bars, which are gone when a cell ends, and without logs."""

    def passes(output):
        data = output.get("data", {})
        is_bar = WIDGET in data and "controls" not in data.get("text/plain", "")
        return is_bar or output.get("name") == "stderr"

    return [output for output in outputs if not passes(output)]


def with_palette(png):
    image, smaller = Image.open(io.BytesIO(base64.b64decode(png))), io.BytesIO()
    palette = image.convert("RGB").quantize(method=Image.Quantize.MAXCOVERAGE)
    palette.save(smaller, "png", optimize=True)
    return base64.b64encode(smaller.getvalue()).decode()


def refresh(path):
    notebook = nbformat.read(path, 4)
    with tempfile.TemporaryDirectory() as home:  # so that every timing is new
        client = NotebookClient(
            notebook, record_timing=False, store_widget_state=False, coalesce_streams=True
        )
        client.execute(cwd=path.parent, env=os.environ | {"TOOLKIT_HOME": home})
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = lasting(cell.outputs)
            for data in (output.get("data", {}) for output in cell.outputs):
                data.pop(WIDGET, None)  # it would show as an error until the cell is run
                if "image/png" in data:
                    data["image/png"] = with_palette(data["image/png"])
    notebook.metadata.language_info = {"name": "python"}
    nbformat.write(notebook, path)


if __name__ == "__main__":
    for name in sys.argv[1:] or sorted(Path(__file__).parent.glob("*.ipynb")):
        print(name, flush=True)
        refresh(Path(name))
