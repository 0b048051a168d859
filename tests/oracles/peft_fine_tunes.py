"""Has the peft on the path fine-tune tiny models: python peft_fine_tunes.py FOLDER KINDS

KINDS is JSON, with the fields of a `Kind` by name. FOLDER/NAME/run.pt gets each one's `Run`.
"""

import json
import sys
from pathlib import Path

import torch

from tests.support.peft_runs import Kind, fine_tune

for name, fields in json.loads(sys.argv[2]).items():
    folder = Path(sys.argv[1]) / name
    torch.save(fine_tune(folder, Kind(*fields), ["whole"]), folder / "run.pt")
