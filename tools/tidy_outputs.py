"""Take progress bars and warnings, which hold local paths, out of the notebooks' saved outputs.

It fails if a notebook has shown a warning that is not a library's.
"""

import re
import sys
from pathlib import Path

import nbformat

NOISE = re.compile(r"\s*█?\s*$|.*\|[█-]+\||Launching training on|Epoch \d+/\d+ :")
OUR_WARNING = re.compile(r"(?m)^(?!.*-packages/).*Warning: .*")

warned = []
for path in Path("nbs").rglob("*.ipynb"):
    notebook = nbformat.read(path, as_version=4)
    for cell in notebook.cells:
        for output in list(cell.get("outputs", [])):
            if output.output_type == "stream":
                output.text = "".join(f"{line}\n" for line in output.text.splitlines() if not NOISE.match(line))
            if output.get("name") == "stderr":
                warned += [f"{path}: {line}" for line in OUR_WARNING.findall(output.text)]
            if output.get("name") == "stderr" or output.get("text") == "" or "show_doc(" in cell.source:
                cell.outputs.remove(output)
    nbformat.write(notebook, path)
if warned:
    sys.exit("\n".join(warned))
