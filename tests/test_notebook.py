import os

import pytest


@pytest.mark.installs
def test_notebook_trains_plots_its_log_and_displays_the_tables(tmp_path):
    import nbclient
    import nbformat

    notebook = nbformat.read("notebooks/evaluate.ipynb", as_version=4)
    client = nbclient.NotebookClient(
        notebook, timeout=900, resources={"metadata": {"path": tmp_path}}
    )
    client.execute(env=os.environ | {"UFC_JAX_QUICK": "1"})
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    displays = [output.get("data", {}) for output in outputs]
    tables = "".join(data.get("text/markdown", "") for data in displays)
    assert "Stage one" in tables and "PNAG (B=10)" in tables
    assert sum("image/png" in data for data in displays) >= 6
    assert any("<Figure" in data.get("text/plain", "") for data in displays)
    progress_bars = [
        x["text/plain"] for x in displays if "application/vnd.jupyter.widget-view+json" in x
    ]
    assert any(bar.startswith("ufc_bert") for bar in progress_bars)
