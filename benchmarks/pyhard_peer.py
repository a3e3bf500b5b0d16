"""PyHard's 19 measures, in an environment of its own: `python pyhard_peer.py in.npz out.json [ccp_alpha]`.

pip install "numpy~=1.23.0" "pandas~=1.5.0" "scikit-learn~=1.5.0" && pip install --no-deps pyhard==2.2.4
"""

import json
import os
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd

sys.modules["pyhard.base"] = SimpleNamespace(Measures=object)  # it imports the libraries of a web app
os.environ["PYHARD_SEED"] = "0"

from pyhard.measures import ClassificationMeasures  # noqa: E402

data = np.load(sys.argv[1])
table = pd.DataFrame(data["features"].astype(float)).rename(columns=str).assign(label=data["labels"])
start = time.perf_counter()
measures = ClassificationMeasures(table, "label", *map(float, sys.argv[3:]))
values = {name: getattr(measures, method)().round(6).tolist() for name, method in measures._measures_dict.items()}
Path(sys.argv[2]).write_text(json.dumps({"seconds": time.perf_counter() - start, "values": values}))
